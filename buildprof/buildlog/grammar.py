"""The lines of TensorRT's log that say where time goes, from 7 to 11 and in TensorRT-RTX."""

from __future__ import annotations

import functools
import re

from buildprof.schema.timeline import Work


def any_of(**kinds: str) -> re.Pattern[str]:
    """A pattern whose `lastgroup` is the kind that matched. The group comes last, which makes a miss much faster."""
    return re.compile("|".join(f"(?:{pattern})(?P<{kind}>)" for kind, pattern in kinds.items()), re.ASCII | re.DOTALL)


# What a line says follows the match.
LINE = any_of(
    node=r"Parsing node: ",
    costs=r"==+ Computing costs for",
    reformats=r"==+ Computing reformatting costs",
    members=r"ForeignNode (?=.* metadata:)",
    graph_built=r"Graph construction completed|Original: \d+ layers",
    layer_count=r"After (?:concat removal|Myelin optimization): (?=\d{1,9} layers)",
    copy=r"Running: CastToCopyTransform|Generating copy for",
    profile=r"Constructing optimization profile",
    memory=r"\[MemUsage(?:Change|Snapshot)\](?! TensorRT-managed)",
    tactics_done=r"Formats and tactics selection completed",
    compiling=r"Number of target compute capabilities|Compiler backend is used during engine build",
    compiled=r"Subgraph compilation completed",
    generating=r"Detected \d+ inputs and \d+ output",
    untimed=r"(?=\{ForeignNode\[.*: Loop has insufficient context)",
    generated=r"Layer: \{ForeignNode|Total Host Persistent Memory",
    engine_done=r"Engine generation completed",
    cache_loaded=r"Loaded (?=\d{1,9} timing cache entries)",
    cache_saved=r"Serialized (?=\d{1,9} timing cache entries)",
    cache_kernels_loaded=r"Loaded (?=\d{1,12} bytes of compilation cache)",
    cache_kernels_saved=r"Serialized (?=\d{1,12} bytes of compilation cache)",
    tuned=r" ?\(foreignNode\) Autotuning op [^\[]*(?=\[ONNX Layer: )",
    cache_hits=r"Deleting timing cache: \d+ entries, (?:served )?(?=\d{1,12} hits)",
)
# These four make up most of a verbose log.
RUNNER = "--------------- Timing Runner: "
FORMATS = "*************** Autotuning "
CHOSEN = ">>>>>>>>>>>>>>> Chose Runner Type"
TACTIC = ("Tactic: ", "Tactic Name: ", "Fast skip Tactic")
FIRST_TACTIC_TAKEN = "Rest of the tactics are skipped."
RUNNER_DONE = ") profiling completed in "
ONNX_LAYER = re.compile(r"\[ONNX Layer: ([^\]]{1,1000})\]")
PROFILE_CONFLICT = "values are not self-consistent"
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


@functools.lru_cache(maxsize=64)
def timed_layer(line: str) -> tuple[str, Work]:
    name, runner_kind = split_runner(line.removeprefix(RUNNER))
    if is_foreign(name):
        return name, "compiler"
    if name.startswith("Optimizer Reformat") or runner_kind.endswith("Reformat"):
        return name, "reformat"
    if "onvolution" in runner_kind:
        return name, "convolution"
    return name, "pointwise" if runner_kind.startswith("PointWise") else "other_tactics"


def layer_name(text: str) -> str:
    """A layer is the same layer in every optimization profile."""
    name = text.strip()[:_LONGEST_NAME]
    return _IN_PROFILE.sub("", name) if name.endswith("]") else name


def is_foreign(layer: str) -> bool:
    return layer.startswith("{ForeignNode[")


def precision_of(formats: str) -> str:
    """The narrowest type in a combination of formats, such as `Int32(1) -> Half(768,1)`."""
    for word, name in _PRECISIONS.items():
        if word in formats:
            return name
    return "fp32"


def profiles_after(text: str) -> int:
    """How many optimization profiles follow the one that `number 0 [1/3].` announces."""
    match = _PROFILE.search(text)
    return max(0, int(match[2]) - int(match[1])) if match else 0


def memory_in(text: str) -> tuple[int, int] | None:
    """Host and GPU bytes in use."""
    match = _MEMORY.search(text)
    return (int(match[1]) << 20, int(match[2]) << 20) if match else None
