"""The lines of TensorRT's log that say where time goes, from 8.6 to 11 and in TensorRT-RTX."""

from __future__ import annotations

import re

from buildprof.records.timeline import Work

# Each alternative is one kind of line; its group's name says which.
LINE = re.compile(
    r"-+ Timing Runner: (?P<runner>.*)"
    r"|=+ Computing costs for(?P<costs>.*)"
    r"|(?P<reformats>=+ Computing reformatting costs)"
    r"|(?P<formats>\*+ Autotuning )"
    r"|(?P<chosen>>+ Chose Runner Type)"
    r"|(?P<graph_built>Graph construction completed)"
    r"|(?P<profile>Constructing optimization profile)"
    r"|(?P<tactics_done>Formats and tactics selection completed)"
    r"|(?P<compiling>Number of target compute capabilities|Compiler backend is used during engine build)"
    r"|(?P<compiled>Subgraph compilation completed)"
    r"|(?P<engine_done>Engine generation completed)"
    r"|Loaded (?P<cache_loaded>\d+) timing cache entries"
    r"|Serialized (?P<cache_saved>\d+) timing cache entries"
    r"|Deleting timing cache: \d+ entries, (?:served )?(?P<cache_hits>\d+) hits",
    re.DOTALL,
)
RUNNER_DONE = ") profiling completed in "
CACHE_HIT = " got cached result: "
_RUNNER = re.compile(r"(.*) \((\w*)(?:\[\w+\])?\)\s*", re.DOTALL)


def split_runner(text: str) -> tuple[str, str]:
    """`NAME (Kind[0x8000])` as NAME and Kind. Names hold brackets too, so only the last group counts."""
    match = _RUNNER.fullmatch(text)
    return (match[1], match[2]) if match else (text.strip(), "")


def is_foreign(layer: str) -> bool:
    return layer.startswith("{ForeignNode[")


def work_of(layer: str, runner_kind: str) -> Work:
    if is_foreign(layer):
        return "compiler"
    if layer.startswith("Optimizer Reformat"):
        return "reformat"
    if "onvolution" in runner_kind:
        return "convolution"
    return "pointwise" if runner_kind.startswith("PointWise") else "other_tactics"
