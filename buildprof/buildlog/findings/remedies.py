"""What to do about a failed build, whether it was one of buildprof's trials or is known only from its log."""

from __future__ import annotations

from buildprof.schema.trials import OomKind, TrialResult

AFTER_A_CRASH = "Try another TensorRT version or fewer precisions, and send NVIDIA the build's log."
FREE_THE_GPU = "Stop other work on the GPU"
_MEMORY_NAMES: dict[OomKind, str] = {"host": "host memory", "gpu": "GPU memory", "workspace": "workspace"}
# Each in any tool's words, and with buildprof's flag for it.
_SMALLER_SHAPES = ("use smaller maximum shapes", "--max-shapes")
_MORE_PIECES = ("build the model in more pieces", "--max-pieces")
_FOR_MEMORY: dict[OomKind, tuple[tuple[str, str], ...]] = {
    "host": (("Give it more memory", "--memory"), _SMALLER_SHAPES, _MORE_PIECES),
    "gpu": (
        (FREE_THE_GPU, ""),
        ("lower the workspace", "--workspace"),
        _SMALLER_SHAPES,
        ("use FP16", "--fp16"),
        _MORE_PIECES,
    ),
    "workspace": (("Raise the workspace", "--workspace"), _SMALLER_SHAPES),
}


def what_ran_out(result: TrialResult) -> str:
    return _MEMORY_NAMES[result.short_of or "host"]


def for_lack_of(memory: OomKind, *, with_flags: bool = False) -> str:
    *others, last = (f"{words} ({flag})" if with_flags and flag else words for words, flag in _FOR_MEMORY[memory])
    return f"{', '.join(others)}, or {last}."


def for_a_refused_op(*, with_flags: bool = False) -> str:
    library = "a plugin library (--plugin)" if with_flags else "a plugin library"
    return (
        f"Replace what it refuses and export the model again, or load {library} whose name, version and namespace "
        "match the op's."
    )
