"""A chain of engines in which each kind of block is compiled once, and each twin gets its own weights."""

from __future__ import annotations

import dataclasses
import itertools

from msgspec.structs import replace

from buildprof.graph.fp16.kept_layers import nodes_a_builder_would_break
from buildprof.schema.settings import Settings
from buildprof.schema.trials import NOISE
from buildprof.transforms.base import Transforms
from buildprof.transforms.share_blocks import ShareBlocks

from ..attempts import Attempt, Proposal
from ..evidence import Answer, Evidence, Skip
from ..skip_reasons import blocks_are_slow, share_of_compiling_saved
from ..strategy import Step
from . import Facts

FACTS = Facts("compile each kind of block once, as a chain of engines", ShareBlocks, plans_from_the_graph=True)
_COST_OF_A_SECOND_BLOCK = 0.4  # of the first's time, most of which is the builder's fixed cost
_MOST_BLOCKS_IN_A_PIECE = 8
_MOST_OF_THE_FP32_WEIGHTS = 0.8


def propose(step: Step, seen: Evidence) -> Answer:
    if own := seen.attempts_of(step):
        return _follow_up(step, own[-1], seen) if own[-1].outcome else None
    if not blocks_are_slow(step, seen):
        return None
    if _names_layers(seen.options.settings):
        raise Skip("your settings name layers or tensors, and twins have no names of their own")
    budget = seen.options.budget
    if not (shared := [it for it in seen.current if it.plan.transform(ShareBlocks)]):
        most = max(seen.options.max_pieces, seen.layout.pieces(len(seen.layout.order)))
        blocks = next(it for it in itertools.count(1) if seen.layout.pieces(it) <= most)
        return _proposal(step, seen.base_for(step), ShareBlocks.best_for(seen.options, blocks), seen)
    last = shared[-1]  # it has found out what works
    if not (last.seconds > min(budget, seen.options.slow_seconds) and last.outcome in (None, "too_slow", "accepted")):
        raise Skip("time was not what stopped the shared blocks")
    proposal = _proposal(step, last.plan.transforms[:-1], last.plan.transform(ShareBlocks), seen)
    return dataclasses.replace(
        proposal, expected_seconds=shared[0].seconds * (1 - share_of_compiling_saved(step, seen))
    )


def _proposal(
    step: Step, base: Transforms, how: ShareBlocks | None, seen: Evidence, *, may_overrun: bool = True
) -> Proposal:
    assert how
    plan = seen.plan_for(step, (*base, how), narrows_numerics=how.fp16_between)
    if seen.original.scratch.has_fp16_flag and not seen.options.settings.layer_precisions:
        model = seen.variant(()).model
        delicate = seen.known((nodes_a_builder_would_break, model.digest), lambda: nodes_a_builder_would_break(model))
        plan = dataclasses.replace(plan, kept_in_fp32=tuple(dict.fromkeys([*delicate, *plan.kept_in_fp32])))
    label = f"{step.name}, {how.blocks_in_a_piece} in a piece" if how.blocks_in_a_piece > 1 else step.name
    return Proposal(plan, label, compiler_bound=True, may_overrun=may_overrun)


def _follow_up(step: Step, last: Attempt, seen: Evidence) -> Answer:
    base, how = last.plan.transforms[:-1], last.plan.transform(ShareBlocks)
    assert how
    if seen.best and seen.fits:
        return _faster(step, seen.best, last, seen) if seen.best.step is step and seen.best.latency else None
    # Folding does away with an If, and with differences in constants.
    if last.outcome == "transform_failed" and not base and (simplified := seen.simplified()):
        return _proposal(step, simplified, how, seen)
    if how.weights == "refit" and how.all_placeholders and _may_blame_a_lone_refit(last):
        return _proposal(step, base, replace(how, all_placeholders=False), seen)
    if how.fp16_between and (last.outcome == "wrong" or (last.outcome == "failed" and last.plan.kept_in_fp32)):
        return _proposal(step, base, replace(how, fp16_between=False), seen)
    if last.outcome in ("wrong", "failed", "unproven") and how.weights == "refit":
        fp16 = how.fp16_between and last.outcome != "unproven"
        return _proposal(step, base, replace(how, weights="inputs", fp16_between=fp16), seen)
    raise Skip(last.reason if last.outcome == "transform_failed" else "")


def _may_blame_a_lone_refit(chain: Attempt) -> bool:
    """A piece with no twin had placeholders only for the cache's sake, and that must not cost the user this cure."""
    lone = [it for it in chain.builds if it.piece.twin and it.piece.twin.gets_them_by == "refit"]
    lone = [it for it in lone if not it.piece.is_repeated]
    has_failed = any(it.result and it.result.status in ("failed", "crashed") for it in lone)
    return has_failed or (bool(lone) and chain.outcome == "wrong")


def _faster(step: Step, best: Attempt, last: Attempt, seen: Evidence) -> Answer:
    """Further tries at a chain that runs faster, for as long as each does."""
    if last is not best and (last.outcome != "wrong" or last.plan.settings == best.plan.settings):
        return None
    base, how = best.plan.transforms[:-1], best.plan.transform(ShareBlocks)
    larger = how and _with_larger_pieces(best, how, seen)
    narrow = replace(step, name=f"{step.name}, no mixed precision", no_mixed_precision=True)
    # Timing one small block, the builder may find FP32 as fast as 16 bits, which it is not for all of them.
    gpu_bytes = best.check and best.check.gpu_memory_bytes
    kept_fp32 = (gpu_bytes or 0) > _MOST_OF_THE_FP32_WEIGHTS * seen.original.model.weight_bytes
    if last is best and kept_fp32 and seen.plan_for(narrow, ()).settings != best.plan.settings:
        return _proposal(narrow, base, larger or how, seen, may_overrun=False)
    if larger is None:
        return None
    proposal = _proposal(step, base, larger, seen, may_overrun=False)
    return dataclasses.replace(proposal, plan=dataclasses.replace(best.plan, transforms=proposal.plan.transforms))


def _with_larger_pieces(chain: Attempt, how: ShareBlocks, seen: Evidence) -> ShareBlocks | None:
    """Fewer engines run faster. As many blocks in a piece as leave none over, and fit on a busier machine too."""
    if (block := next((build for build in chain.builds if build.piece.is_repeated), None)) is None:
        return None
    twins = sum(piece.build_input.digest == block.piece.build_input.digest for piece in chain.pieces)
    spare = min(seen.options.budget / NOISE, seen.seconds_left / 2) - chain.cold_seconds
    each = _COST_OF_A_SECOND_BLOCK * max(block.seconds, (block.result and block.result.cold_seconds) or 0.0)
    most = int(min(_MOST_BLOCKS_IN_A_PIECE // how.blocks_in_a_piece, 1 + spare / each))
    factor = next((it for it in range(most, 1, -1) if twins % it == 0 and twins > it), None)
    return replace(how, blocks_in_a_piece=how.blocks_in_a_piece * factor) if factor else None


def _names_layers(settings: Settings) -> bool:
    rules = (*settings.layer_precisions, *settings.layer_output_types, *settings.layer_devices, *settings.tensor_ranges)
    by_name = any(selector != "*" and not selector.startswith("type:") for selector, _ in rules)
    return by_name or bool(settings.calibration_cache) or settings.dla_core is not None
