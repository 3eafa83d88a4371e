"""Trying a builder on all that a search asks of it, through the same executor: build, cancel, cache, run, share."""

from __future__ import annotations

import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx import ModelProto

from buildprof.examples.builder import GraphBuilder
from buildprof.examples.catalogue import EXAMPLES
from buildprof.examples.patterns import WIDTH, transformer
from buildprof.executor.worker_pool import Workers
from buildprof.graph.io.load import load_model
from buildprof.graph.model import Model
from buildprof.graph.reference.check_points import check_points
from buildprof.graph.shapes.profiles import complete_profiles
from buildprof.graph.variant import Variant
from buildprof.schema.doctor import SelftestStep
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.events import RunFinished
from buildprof.schema.options import Options
from buildprof.schema.settings import Settings
from buildprof.schema.traits import traits_of
from buildprof.schema.trials import NOISE, BuilderInfo, ChainPiece, Refit, Role, Trial, TrialResult
from buildprof.search.actions import Build
from buildprof.search.builds import builds_for
from buildprof.search.job import Job, end_of_building
from buildprof.transforms.base import Plan
from buildprof.transforms.share_blocks import ShareBlocks
from buildprof.trt_worker.timing_cache import SECONDS_BETWEEN_SNAPSHOTS
from buildprof.util.units import counted, format_seconds
from buildprof.validate.accuracy import applied_settings, tolerance_for
from buildprof.validate.engine_check import LatencyOptions, chain_piece, validate_engines

from ..lifecycle.active_run import ActiveRun, start_run
from ..lifecycle.capacity import memory_limit
from ..lifecycle.validator import Validator

_DEADLINE, _BUILD_LIMIT = 480.0, 60.0
_CANCEL_AFTER, _SECONDS_TO_STOP = 1.5, 5.0
_CANCEL_AFTER_A_SNAPSHOT = SECONDS_BETWEEN_SNAPSHOTS + 2  # no manual says that a cache may be saved in mid-build
_CHANNELS, _SLOW_CONVOLUTIONS = 8, 60
_DEPTHS = (1, 4, 16)
_SHARING_STEPS = ("share", "refit", "chain", "gain")


def run_selftest(workers: Workers, builder: BuilderInfo) -> tuple[SelftestStep, ...]:
    """In a temporary folder, with a timing cache of its own."""
    with tempfile.TemporaryDirectory(prefix="buildprof-selftest-", ignore_cleanup_errors=True) as scratch:
        model = _saved(_convolutions(1), Path(scratch, "small.onnx"))
        profiles, began = complete_profiles(model, [])[0], time.monotonic()
        until = end_of_building(began, _DEADLINE, model)
        options = Options(builder, traits_of(builder), Settings(), _BUILD_LIMIT, until)
        job = Job("build", model, profiles, options, _DEADLINE, began, memory_limit(None), cold=True)
        with start_run(job, workers, Path(scratch, "run"), progress=False, overwrite=False) as run:
            steps = tuple(_steps(run))
            run.journal.emit(RunFinished("built" if steps[0].status == "passed" else "failed"))
    return steps


def _steps(run: ActiveRun) -> Iterator[SelftestStep]:
    job, builder, validator = run.job, run.job.options.builder, Validator(run)
    first = _build(run, job.model, _BUILD_LIMIT)
    if not first.built:
        yield SelftestStep("build", "failed", f"A single convolution did not build: {_ending(first)}.")
        yield from _not_possible(("cancel", "cache", "run", *_SHARING_STEPS), "It needs a build.")
        return
    yield SelftestStep("build", "passed", f"A convolution with a dynamic batch built in {_took(first)}.")

    stopped = []
    if builder.cancels and "timing_cache" not in builder.lacks:  # asked to stop, so as to keep its timings
        many = _saved(_convolutions(_SLOW_CONVOLUTIONS), run.folder.work / "many.onnx")
        stopped.append(_build(run, many, _CANCEL_AFTER_A_SNAPSHOT))
    # A probe's worker is always killed, so the next build has only the file to take its cache from.
    stopped.append(_build(run, _saved(EXAMPLES["mesh"](), run.folder.work / "slow.onnx"), _CANCEL_AFTER, "probe"))
    again = _build(run, job.model, _BUILD_LIMIT)
    yield judge_cancel(stopped, again)
    yield judge_cache(builder, first, again, replaced=not stopped[-1].built)

    chain = [ChainPiece(str(run.folder.trial_engine(first.number)))]
    yield judge_run(validator.run_and_compare("selftest", chain, job.options.settings, job.profiles))
    yield from _sharing_steps(run)


def _sharing_steps(run: ActiveRun) -> Iterator[SelftestStep]:
    """As a search shares blocks, but with no other way to fall back on."""
    options, model = run.job.options, _blocks(run, _DEPTHS[-1], length=12)
    variant, sharing = _variant(run, model), ShareBlocks.best_for(options, 1)
    made = sharing.apply(variant, run.store(0))
    builds, engines = builds_for("twin", Plan((sharing,), options.settings), made, model, lambda kind: False)
    results: dict[Build, TrialResult] = {}
    for build in builds:  # the compiles come first
        piece, refit = build.piece, None
        if build.after and piece.twin:
            refit = Refit(results[build.after].number, piece.model.digest, piece.twin.weights)
        trial = Trial(build.label, piece.build_input, build.settings, _BUILD_LIMIT, "piece", repeat=True, refit=refit)
        result = results[build] = _finished(run, trial)
        if not result.built:
            break
    refitted = [it for build, it in results.items() if build.after]
    if not (result.built or refitted):
        yield SelftestStep("share", "failed", f"A shared block did not build: {_ending(result)}.")
        yield from _not_possible(_SHARING_STEPS[1:], "It needs a shared block.")
        return
    compiles = counted(len(results) - len(refitted), "compile")
    yield SelftestStep("share", "passed", f"{_DEPTHS[-1]} transformer blocks took {compiles}.")

    if not result.built:
        yield SelftestStep("refit", "failed", f"A twin did not get its weights: {_ending(result)}.")
        yield from _not_possible(_SHARING_STEPS[2:], "It needs the refitted twins.")
        return
    if refitted:
        seconds = format_seconds(sum(it.seconds for it in refitted))
        yield SelftestStep("refit", "passed", f"{counted(len(refitted), 'twin')} got their own weights in {seconds}.")
    else:
        yield SelftestStep("refit", "not_possible", "It needs a GPU. Without one, twins take their weights as inputs.")

    files = [run.folder.trial_engine(results[build].number) for build in engines]
    yield _run_chain(run, variant, list(map(chain_piece, made.pieces, files)))
    plain = [_build(run, _blocks(run, depth, length=16 + 4 * at), _BUILD_LIMIT) for at, depth in enumerate(_DEPTHS)]
    yield judge_gain(plain, sum(it.seconds for it in results.values()))


def _run_chain(run: ActiveRun, variant: Variant, chain: Sequence[ChainPiece]) -> SelftestStep:
    options, model = run.job.options, variant.model
    if options.builder.cannot_run:
        return SelftestStep("chain", "not_possible", f"Not run: {options.builder.cannot_run}.")
    inputs = variant.scratch.check_inputs(model, check_points(model, variant.profiles))
    tolerance = tolerance_for(applied_settings(options.settings, options.builder), model, None)
    timing = LatencyOptions(cuda_graph=True)
    check = validate_engines(run.executor.ask_alone, "chain", chain, model, inputs, tolerance, timing, options.until)
    step = judge_run(check, f"The chain of {len(chain)} engines")
    detail = f"{step.detail} {check.note}".strip() if check.status == "matches" else step.detail
    return SelftestStep("chain", step.status, detail)


def judge_gain(plain: Sequence[TrialResult], shared_seconds: float) -> SelftestStep:
    """A builder that gains nothing from sharing is not at fault."""
    if failure := next((it for it in plain if it.status not in ("built", "timeout")), None):
        return SelftestStep("gain", "failed", f"Plain transformer blocks did not build: {_ending(failure)}.")
    times = ", ".join(
        f"{depth} in {'' if it.built else 'over '}{_took(it)}" for depth, it in zip(_DEPTHS, plain, strict=True)
    )
    ratio = plain[-1].seconds / shared_seconds
    verdict = f"{'' if plain[-1].built else 'over '}{ratio:.1f} times as fast"
    if ratio < NOISE:
        verdict = "no gain at this size" if plain[-1].built else "a gain that is not known"
    detail = f"Blocks in one engine: {times}. {_DEPTHS[-1]} shared, in {format_seconds(shared_seconds)}: {verdict}."
    return SelftestStep("gain", "passed", detail)


def _not_possible(names: Sequence[str], reason: str) -> list[SelftestStep]:
    return [SelftestStep(name, "not_possible", reason) for name in names]


def judge_cancel(stopped: list[TrialResult], again: TrialResult) -> SelftestStep:
    """The last of those stopped is the probe."""
    for result in stopped:
        limit = _CANCEL_AFTER if result is stopped[-1] else _CANCEL_AFTER_A_SNAPSHOT
        if result.status not in ("timeout", "built") or result.seconds > limit + _SECONDS_TO_STOP:
            return SelftestStep("cancel", "failed", f"A build did not stop at {limit:g} s: {_ending(result)}.")
    if stopped[-1].built:
        return SelftestStep("cancel", "not_possible", "The slow model was built before it could be stopped.")
    if not again.built:
        return SelftestStep("cancel", "failed", f"No new worker took over from a stopped one: {_ending(again)}.")
    detail = f"A slow build was stopped after {_took(stopped[-1])}, and a new worker took over."
    return SelftestStep("cancel", "passed", detail)


def judge_cache(builder: BuilderInfo, cold: TrialResult, warm: TrialResult, *, replaced: bool) -> SelftestStep:
    if "timing_cache" in builder.lacks:
        return SelftestStep("cache", "not_possible", "This builder times no tactics, so it has no timing cache.")
    if not (warm.built and replaced):
        return SelftestStep("cache", "not_possible", "It needs a second build, in a new worker.")
    if warm.timeline.cache.rejected:
        return SelftestStep("cache", "failed", "A new worker rejected the timing cache that the first build saved.")
    if warm.cold_seconds is None:
        return SelftestStep("cache", "failed", "A new worker found nothing in the cache that the first build saved.")
    detail = f"A new worker accepted the saved timing cache, and built in {_took(warm)} in place of {_took(cold)}."
    return SelftestStep("cache", "passed", detail)


def judge_run(check: EngineCheck, what: str = "The engine") -> SelftestStep:
    if check.status == "matches":
        detail = f"{what} matches onnxruntime (error {check.error:.1g}), and runs in {check.latency_ms:.2g} ms."
        return SelftestStep("run", "passed", detail)
    return SelftestStep("run", "failed" if check.wrong else "not_possible", check.note)


def _build(run: ActiveRun, model: Model, limit: float, role: Role = "whole") -> TrialResult:
    build_input = _variant(run, model).whole().build_input
    return _finished(run, Trial(model.source.stem, build_input, run.job.options.settings, limit, role, repeat=True))


def _variant(run: ActiveRun, model: Model) -> Variant:
    return Variant(model, complete_profiles(model, [])[0], run.scratch())


def _finished(run: ActiveRun, trial: Trial) -> TrialResult:
    run.executor.wait([started := run.executor.start(trial)])
    return started.result()


def _blocks(run: ActiveRun, count: int, length: int) -> Model:
    """Each build gets a length of its own, so that none finds another's timings in the cache."""
    g = GraphBuilder()
    proto = g.model(transformer(g, "x", count), ["batch", length, WIDTH])
    return _saved(proto, run.folder.work / f"blocks-{length}.onnx")


def _convolutions(count: int) -> ModelProto:
    """No two are identical, so each has tactics of its own to time."""
    g, x = GraphBuilder(), "x"
    widths = [_CHANNELS, *(_CHANNELS * (2 + index) for index in range(count - 1)), _CHANNELS]
    for before, after in itertools.pairwise(widths):
        x = g("Relu", g("Conv", x, g.weight(after, before, 1, 3), pads=[0, 1, 0, 1]))
    return g.model(x, ["batch", _CHANNELS, 16, 16])


def _saved(proto: ModelProto, path: Path) -> Model:
    path.write_bytes(proto.SerializeToString())
    return load_model(path)


def _took(result: TrialResult) -> str:
    return format_seconds(result.seconds)


def _ending(result: TrialResult) -> str:
    error = " ".join(result.error.split()).rstrip(".")
    return f"{result.status.replace('_', ' ')} after {_took(result)}" + (f" ({error[:500]})" if error else "")
