"""What differs between builders and versions. The search asks this, and never a builder's kind or version."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .trials import BuilderInfo

COPIES_OF_THE_WEIGHTS = 3  # in host memory: the parser's, the builder's and the plan's


@dataclass(frozen=True)
class BuilderTraits:
    times_tactics: bool  # on the GPU, so that builds which share one spoil each other's choices
    seconds_for_a_block: float  # the most that one healthy transformer block takes
    least_seconds: float = 0.0  # for any build that is worth beginning
    head_start: float = 0.0  # of the user's build: most that take less end before any cure could
    # A ForeignNode times tactics too, in silence. Tactic settings shorten it, and even a small one takes seconds.
    tactics_in_compiler: bool = False
    strongly_typed: bool = False  # always, so that each layer has one precision already
    scans_dynamic_shapes: bool = True
    miscompiles_loops: bool = False  # some, without a word: only a run shows that a Scan or Loop is right
    needs_entry_casts: bool = False  # without one, a piece from the middle of a transformer may be built op by op
    misreads_new_opsets: bool = False  # it ignores a reduction's axes input, and a Shape's start and end
    binds_int64: bool = True
    runs_engines: bool = False
    can_refit: bool = False
    sets_binding_types: bool = False

    @property
    def seconds_for_a_cure(self) -> float:
        """The most that it takes to compile one block of each kind, and what lies around them."""
        return max(10.0, self.seconds_for_a_block)


# 8.6.0 gives wrong outputs for a Scan over a DiT's blocks, in FP32 too. Later versions are not trusted more.
_CLASSIC = BuilderTraits(
    times_tactics=True, seconds_for_a_block=60, least_seconds=10, needs_entry_casts=True, miscompiles_loops=True
)
# Verbose logs of 10.16 and 11.0 list timed tactics inside ForeignNodes, all at the end of each; in those of 10.16, one
# of two MatMuls takes 6 to 8 s. NvInfer.h (11.1, setBuilderOptimizationLevel): levels 1 and 2 time only the best few.
_TEN = replace(_CLASSIC, tactics_in_compiler=True)
# By kind, and the first major version that each row holds for. What a builder can be set to is not here: its worker
# finds that by name (`BuilderInfo.lacks`), since it changes within a major version, and with the GPU.
_TABLE = {
    # Measured on 8.6.0.
    ("tensorrt", 8): replace(_CLASSIC, scans_dynamic_shapes=False, binds_int64=False),
    # NvInferRuntimeBase.h (9.1) has DataType::kINT64. Entry casts are assumed to be as on 8.6.
    ("tensorrt", 9): _CLASSIC,
    ("tensorrt", 10): _TEN,
    # The bindings (11.1, pyCore.cpp) have no precision flags, and NvInfer.h says that every network is strongly typed.
    ("tensorrt", 11): replace(_TEN, strongly_typed=True),
    # Measured on 1.7.
    ("rtx", 0): BuilderTraits(times_tactics=False, seconds_for_a_block=3, head_start=1, strongly_typed=True),
}


def traits_of(builder: BuilderInfo) -> BuilderTraits:
    """A version's row, with what its worker found when it started."""
    major = int(builder.version.split(".")[0])
    row = _TABLE[max(key for key in _TABLE if key[0] == builder.kind and key[1] <= major)]
    return replace(
        row,
        misreads_new_opsets=builder.kind == "tensorrt" and builder.version.startswith("8.6.0"),
        runs_engines=not builder.cannot_run,
        can_refit=not builder.cannot_run and "refit" not in builder.lacks,  # a refit loads the engine
        sets_binding_types="fp16" not in builder.lacks and "input_formats" not in builder.lacks,
    )
