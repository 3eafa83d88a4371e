"""All that is known of one engine, from its file, its layer list and its build log."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from buildprof.schema.bindings import Binding
from buildprof.schema.findings import Finding
from buildprof.schema.shapes import Profile
from buildprof.util.errors import InputError
from buildprof.util.files import read_text
from buildprof.util.units import counted

from .build_log import read_build_log
from .deserialize import NotLoaded, deserialize
from .layer_info import EngineLayer, parse_layer_info
from .plan_header import PlanHeader


@dataclass
class EngineFacts:
    """Sources are added from the least reliable to the most, and each replaces what it knows better."""

    plan: PlanHeader | None = None
    builder: str | None = None
    version: str | None = None
    loaded: bool = False
    bindings: tuple[Binding, ...] | None = None
    layers: tuple[EngineLayer, ...] = ()
    plan_bytes: int | None = None
    weight_bytes: int | None = None
    run_at: Profile = field(default_factory=dict)  # shapes in `bindings` that may be one choice of many
    findings: list[Finding] = field(default_factory=list)

    def add_log(self, path: Path) -> None:
        found = read_build_log(path)
        self.version, self.builder = found.stated.version, "rtx" if found.stated.rtx else None
        self.layers, self.bindings, self.run_at = tuple(found.layers), found.bindings, found.run_at
        self.plan_bytes, self.weight_bytes = found.stated.sizes.get("engine") or None, found.stated.sizes.get("weights")
        self.findings.extend(found.findings)

    def add_layer_info(self, path: Path) -> None:
        try:
            self._add_layers(read_text(path, "layer list"), str(path))
        except ValueError as problem:
            raise InputError(
                f"{path} is not a layer list: it {problem}. Write one with trtexec --exportLayerInfo=FILE."
            ) from None

    def add_plan(self, plan: PlanHeader, python: str | None, plugins: tuple[str, ...]) -> None:
        self.plan, self.plan_bytes = plan, plan.length
        self.builder, self.version = plan.builder, plan.version or self.version
        self.bindings = self.bindings or plan.bindings
        if plan.wrapper:
            self.findings.append(Finding("engine_wrapped", _about_the_wrapper(plan), "note"))
        try:
            answers = deserialize(plan, python, plugins)
        except NotLoaded as reason:
            plan.require_whole()
            known = self.bindings is not None
            lost = "" if known else ", so its bindings are unknown and were not checked"
            message = f"The engine was not loaded{lost}: {reason}"
            self.findings.append(Finding("engine_not_loaded", message, "note" if known else "warning"))
            return
        try:
            self._add_layers(answers.layer_info or "", "The engine's layer list")
        except ValueError as problem:
            self.findings.append(Finding("layers_unreadable", f"The layer list that TensorRT gave {problem}."))
        self.loaded, self.bindings, self.run_at = True, answers.bindings, {}
        self.weight_bytes = self.weight_bytes if answers.weight_bytes is None else answers.weight_bytes

    def _add_layers(self, text: str, source: str) -> None:
        found = parse_layer_info(text)
        if _detail(found.layers) >= _detail(self.layers):
            self.layers = found.layers
        if found.bindings is not None:
            known = {it.name: it for it in self.bindings or ()}
            self.bindings = tuple(it if it.mode else known.get(it.name, it) for it in found.bindings)
            self.run_at = self.run_at if any(not it.mode for it in found.bindings) else {}
        if found.cut_short:
            message = (
                f"{source} is cut short or damaged after {counted(len(found.layers), 'layer')}. The later layers "
                "and the bindings are left out. Export it again."
            )
            self.findings.append(Finding("layer_info_cut_short", message))


def _detail(layers: tuple[EngineLayer, ...]) -> tuple[bool, bool]:
    return any(layer.weights is not None for layer in layers), bool(layers)


def _about_the_wrapper(plan: PlanHeader) -> str:
    if plan.wrapper == "torch2trt":
        count = plan.metadata["engines"]
        which = f" It holds {count} engines, and this is the first." if count > 1 else ""
        return f"The file is a torch2trt checkpoint, which trtexec cannot load: its `engine` entry is the plan.{which}"
    skip = f"Skip its first {plan.offset:,} bytes before giving it to trtexec or deserialize_cuda_engine."
    if plan.wrapper == "ultralytics":
        return f"The file has Ultralytics' metadata in front of the plan. {skip}"
    return f"The file has another tool's prefix in front of the plan, as DriveWorks' may. {skip}"
