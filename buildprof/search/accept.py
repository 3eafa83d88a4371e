"""The only judge of engines: whether they may be delivered, and which of two is better."""

from __future__ import annotations

from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.plans import Plan, ShareBlocks
from buildprof.schema.traits import BuilderTraits
from buildprof.schema.trials import NOISE

from .attempts import Attempt, Outcome

_LEAST_GAIN = 0.97  # latencies nearer than this are equal


def accept(
    plan: Plan, check: EngineCheck, traits: BuilderTraits, *, compared: bool, waived: bool = False
) -> tuple[Outcome, str]:
    """`compared`: the plan's ONNX matched the user's in onnxruntime. `waived`: the user accepts any error."""
    if check.wrong:
        return "wrong", check.note
    if check.status == "matches" or waived:
        return "accepted", ""
    sharing = plan.transform(ShareBlocks)
    if "numerics" in plan.changes:
        return "unproven", f"It computes in a narrower precision than you asked for, so it must match. {check.note}"
    if sharing and sharing.weights == "refit":
        return "unproven", f"Only a run can show that each twin holds its own weights. {check.note}"
    if plan.adds_a_loop and (traits.miscompiles_loops or traits.runs_engines):
        return (
            "unproven",
            f"TensorRT miscompiles some loops, so only a run can show that this one is right. {check.note}",
        )
    if "graph" in plan.changes and not compared:
        return "unproven", f"Its graph was changed, and onnxruntime could not compare it with yours. {check.note}"
    return "accepted", ""


def is_better(new: Attempt, best: Attempt | None) -> bool:
    """Of two accepted attempts. Nothing beats the user's own build within the budget, nor by mere noise."""
    if best is None or new.fits != best.fits:
        return best is None or new.fits
    if not new.fits:
        allowance = NOISE if new.is_the_users else 1 / NOISE if best.is_the_users else 1
        return new.cold_seconds < allowance * best.cold_seconds
    if new.is_the_users or best.is_the_users:
        return (new.rank, len(new.pieces)) < (best.rank, len(best.pieces))
    if new.latency and best.latency:
        allowance = 1 / _LEAST_GAIN if len(new.pieces) < len(best.pieces) else _LEAST_GAIN
        return new.latency < allowance * best.latency
    if best.latency:  # an engine that was not run cannot take the place of one that was
        return False
    return bool(new.latency) or (new.rank, len(new.pieces)) < (best.rank, len(best.pieces))
