"""What a build log says of the engine that came out of it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from buildprof.records.bindings import Binding
from buildprof.records.errors import InputError
from buildprof.records.files import read_text
from buildprof.records.findings import Finding
from buildprof.records.shapes import Profile, ShapeRange

from .layer_info import EngineLayer, dtype_in

_LINES = re.compile(
    r"TensorRT version: (?P<version>\d+(?:\.\d+)+)"
    r"|Adding network input: (?P<input>.+) with dtype: (?P<dtype>\w+), dimensions: \((?P<declared>[-\d, ]*)\)"
    r"|Marking .+ as output: (?P<output>.+\n)"
    r"|Detected (?P<inputs>\d+) inputs and (?P<outputs>\d+) output network tensors"
    r"|(?P<table>Engine Layer Information:)"
    r"|Layer\((?P<kind>\w+)\): (?P<layer>.*?), Tactic: [^,\n]*, .*?-> (?P<results>.*)"
    r"|Total Weights Memory: (?P<weights>\d+)(?: bytes|\s*\n)"
    r"|Created engine with size: (?P<plan>\d+(?:\.\d+)?) MiB"
    r"|Loaded engine size: (?P<loaded>\d+) Mi?B"
    r"|(?P<mode>Created (?:in|out)put|Input|Output) binding for (?P<name>.+?) "
    r"(?:with dimensions (?P<dims>[-\dx]*)(?: and type (?P<type>\w+))?(?=\s)|is dynamic)"
)
_RESULT_TYPE = re.compile(r"[\[(](\w+)[\[(][-\d,:]*[\])]")  # [Float(1,3)] before 8.5, then (Float[1,3])


@dataclass
class LoggedEngine:
    version: str | None = None
    layers: tuple[EngineLayer, ...] = ()
    bindings: tuple[Binding, ...] | None = None
    run_at: Profile = field(default_factory=dict)
    plan_bytes: int | None = None
    weight_bytes: int | None = None
    findings: list[Finding] = field(default_factory=list)


@dataclass
class _Build:
    declared: dict[str, Binding] = field(default_factory=dict)  # by the parser
    bound: dict[str, Binding] = field(default_factory=dict)  # by trtexec, to run the engine
    counts: tuple[int, int] | None = None  # of inputs and outputs, once the builder has got that far
    layers: list[EngineLayer] = field(default_factory=list)
    plan_bytes: int | None = None
    weight_bytes: int | None = None

    def read(self, line: re.Match[str]) -> None:
        if line["input"]:
            self.declared[line["input"]] = Binding(line["input"], "input", line["dtype"], _dims(line["declared"]))
        elif name := (line["output"] or "").strip():
            self.declared.setdefault(name, Binding(name, "output"))
        elif line["inputs"]:
            self.counts = int(line["inputs"]), int(line["outputs"])
        elif line["table"]:
            self.layers = []
        elif line["kind"]:
            result = _RESULT_TYPE.search(line["results"])
            self.layers.append(EngineLayer(line["layer"], line["kind"], precision=result and dtype_in(result[1])))
        elif line["weights"]:
            self.weight_bytes = int(line["weights"])
        elif size := line["plan"] or line["loaded"]:
            self.plan_bytes = self.plan_bytes or int(float(size) * 2**20) or None
        elif line["mode"]:
            mode: Literal["input", "output"] = "input" if "nput" in line["mode"] else "output"
            shape = None if line["dims"] is None else _dims(line["dims"])
            self.bound[line["name"]] = Binding(line["name"], mode, dtype_in(line["type"]), shape)

    def bindings(self) -> tuple[Binding, ...] | None:
        """Only a whole list, since a binding that the log merely leaves out would be reported as missing."""
        bound = {
            name: Binding(name, it.mode, it.dtype, self.declared.get(name, it).shape or it.shape)
            for name, it in self.bound.items()
        }
        for found in (bound, self.declared):
            modes = [it.mode for it in found.values()]
            if "output" in modes and self.counts in (None, (modes.count("input"), modes.count("output"))):
                return tuple(found.values())
        return None


def read_build_log(path: Path) -> LoggedEngine:
    """Of the last engine that the log saw finished, or else of the last build."""
    builds, version = [_Build()], None
    for line in _LINES.finditer(read_text(path, "log")):
        last = builds[-1]
        parses_again = line["input"] and (last.counts or line["input"] in last.declared)
        if parses_again or (line["inputs"] and (last.plan_bytes or last.bound)):
            builds.append(_Build())
        version = line["version"] or version
        builds[-1].read(line)
    build = next((it for it in reversed(builds) if it.counts or it.bound), builds[-1])
    if build == _Build():
        raise InputError(
            f"{path} says nothing of an engine's layers, weights or bindings. Give the log of a build that "
            "got past parsing, made with trtexec --verbose. `buildprof log` explains one that failed."
        )
    bindings = build.bindings()
    findings = []
    if len(builds) > 1:
        message = f"The log holds {len(builds)} builds, and this is number {builds.index(build) + 1}."
        findings.append(Finding("log_several_builds", message, "note"))
    if not (build.counts or build.bound):
        message = "The log ends before the engine was built, so it shows only the parsed network."
        findings.append(Finding("log_unfinished", message))
    elif lacks := [what for what, found in (("layers", build.layers), ("bindings", bindings)) if not found]:
        message = f"The log does not list the engine's {' or '.join(lacks)}. A whole log of trtexec --verbose does."
        findings.append(Finding("log_incomplete", message, "note"))
    shapes = {it.name: tuple(map(int, it.shape)) for it in build.bound.values() if it.shape}
    run_at = {name: ShapeRange(dims, dims, dims) for name, dims in shapes.items()}
    return LoggedEngine(version, tuple(build.layers), bindings, run_at, build.plan_bytes, build.weight_bytes, findings)


def _dims(text: str) -> tuple[int, ...]:
    return tuple(max(-1, int(dim)) for dim in re.findall(r"-?\d{1,18}", text))
