"""Signs that a chain of shared blocks could run faster than it does."""

from __future__ import annotations

from msgspec.structs import replace

from buildprof.schema.plans import ShareBlocks
from buildprof.schema.trials import NOISE

from ..attempts import Attempt
from ..evidence import Evidence

_COST_OF_A_SECOND_BLOCK = 0.4  # of the first's time, most of which is the builder's fixed cost
_MOST_BLOCKS_IN_A_PIECE = 8
_MOST_OF_THE_FP32_WEIGHTS = 0.8


def kept_fp32(chain: Attempt, seen: Evidence) -> bool:
    """Timing one small block, the builder may find FP32 as fast as 16 bits, which it is not for all of them."""
    gpu_bytes = chain.check.gpu_memory_bytes if chain.check else None
    return (gpu_bytes or 0) > _MOST_OF_THE_FP32_WEIGHTS * seen.original.model.weight_bytes


def with_larger_pieces(chain: Attempt, how: ShareBlocks, seen: Evidence) -> ShareBlocks | None:
    """Fewer engines run faster. As many blocks in a piece as leave none over, and fit on a busier machine too."""
    block = next((build for build in chain.builds if build.piece.tensors), None)
    if block is None:
        return None
    twins = sum(piece.build_input is block.piece.build_input for piece in chain.pieces)
    spare = min(seen.options.budget / NOISE, seen.seconds_left / 2) - chain.cold_seconds
    most = min(
        _MOST_BLOCKS_IN_A_PIECE // how.blocks_in_a_piece, 1 + int(spare / (_COST_OF_A_SECOND_BLOCK * block.seconds))
    )
    factor = next((it for it in range(most, 1, -1) if twins % it == 0 and twins > it), None)
    return replace(how, blocks_in_a_piece=how.blocks_in_a_piece * factor) if factor else None
