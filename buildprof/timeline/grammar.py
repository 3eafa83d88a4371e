"""The lines of TensorRT's log that say where time goes, from 7 to 11 and in TensorRT-RTX."""

from __future__ import annotations

import re

from buildprof.records.timeline import Work

# Each alternative is one kind of line; its group's name says which.
LINE = re.compile(
    r"-+ Timing Runner: (?P<runner>.*)"
    r"|=+ Computing costs for(?P<costs>.*)"
    r"|=+ Computing reformatting costs(?P<reformats>:?)"
    r"|\*+ Autotuning (?P<formats>.*)"
    r"|(?P<chosen>>+ Chose Runner Type)"
    r"|Parsing node: (?P<node>.*)"
    r"|Registering (?:layer|tensor): (?P<registered>.*)"
    r"|ForeignNode (?P<members>.* metadata:.*)"
    r"|(?P<graph_built>Graph construction completed|Original: \d+ layers)"
    r"|After (?:concat removal|Myelin optimization): (?P<layer_count>\d{1,9}) layers"
    r"|(?P<copy>Running: CastToCopyTransform|Generating copy for)"
    r"|Constructing optimization profile(?P<profile>.*)"
    r"|\[MemUsage(?:Change|Snapshot)\](?! TensorRT-managed)(?P<memory>.*)"
    r"|(?P<tactics_done>Formats and tactics selection completed)"
    r"|(?P<compiling>Number of target compute capabilities|Compiler backend is used during engine build)"
    r"|(?P<compiled>Subgraph compilation completed)"
    r"|(?P<engine_done>Engine generation completed)"
    r"|Loaded (?P<cache_loaded>\d{1,9}) timing cache entries"
    r"|Serialized (?P<cache_saved>\d{1,9}) timing cache entries"
    r"|Deleting timing cache: \d+ entries, (?:served )?(?P<cache_hits>\d{1,12}) hits",
    re.DOTALL,
)
TACTIC = ("Tactic: ", "Tactic Name: ", "Fast skip Tactic")
FIRST_TACTIC_TAKEN = "Rest of the tactics are skipped."
RUNNER_DONE = ") profiling completed in "
CACHE_HIT = " got cached result: "
_RUNNER = re.compile(r"(.*) \((\w*)(?:\[\w+\])?\)\s*", re.DOTALL)
_IN_PROFILE = re.compile(r" ?\[profile \d+\]$")
_LONGEST_NAME = 4000
_PROFILE = re.compile(r"\[(\d{1,4})/(\d{1,4})\]")
_MEMORY = re.compile(r"CPU (\d{1,9})(?: MiB)?, GPU (\d{1,9}) \(?MiB")
_PRECISIONS = {"Int8(": "int8", "FP8(": "fp8", "BFloat16(": "bf16", "Half(": "fp16"}


def split_runner(text: str) -> tuple[str, str]:
    """`NAME (Kind[0x8000])` as NAME and Kind. Names hold brackets too, so only the last group counts."""
    match = _RUNNER.fullmatch(text)
    return (layer_name(match[1]), match[2]) if match else (layer_name(text), "")


def layer_name(text: str) -> str:
    """A layer is the same layer in every optimization profile."""
    name = text.strip()[:_LONGEST_NAME]
    return _IN_PROFILE.sub("", name) if name.endswith("]") else name


def is_foreign(layer: str) -> bool:
    return layer.startswith("{ForeignNode[")


def work_of(layer: str, runner_kind: str) -> Work:
    if is_foreign(layer):
        return "compiler"
    if layer.startswith("Optimizer Reformat") or runner_kind.endswith("Reformat"):
        return "reformat"
    if "onvolution" in runner_kind:
        return "convolution"
    return "pointwise" if runner_kind.startswith("PointWise") else "other_tactics"


def precision_of(formats: str) -> str:
    """The narrowest type in a combination of formats, such as `Int32(1) -> Half(768,1)`."""
    return next((name for word, name in _PRECISIONS.items() if word in formats), "fp32")


def profiles_after(text: str) -> int:
    """How many optimization profiles follow the one that `number 0 [1/3].` announces."""
    match = _PROFILE.search(text)
    return max(0, int(match[2]) - int(match[1])) if match else 0


def memory_in(text: str) -> tuple[int, int] | None:
    """Host and GPU bytes in use."""
    match = _MEMORY.search(text)
    return (int(match[1]) << 20, int(match[2]) << 20) if match else None
