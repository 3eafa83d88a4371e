"""The findings of each build in a log."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from buildprof.schema.findings import Finding
from buildprof.schema.logs import LoggedBuild
from buildprof.schema.timeline import TACTIC_WORK, Timeline
from buildprof.util.units import counted, format_bytes, format_seconds

from ..saved.statements import quotable
from .failures import failure, first_error, unfinished
from .machine import fault_outside_the_model
from .provider import KEEP_TIMINGS
from .remedies import FREE_THE_GPU

HOW_TO_BE_VERBOSE = (
    "layers are named only in TensorRT's verbose log. Turn it on with trt.Logger(trt.Logger.VERBOSE); in onnxruntime, "
    "with set_default_logger_severity(0) and trt_detailed_build_log; in trtllm-build, with --log_level=verbose."
)
_SLOW_START = 10  # seconds
_SLOW_SECONDS = 60
_TINY_WORKSPACE = 1 << 20
_MORE_DETAIL = {
    "trtexec": "Add --verbose to the trtexec command",
    "polygraphy": "Give Polygraphy -vv, since its --verbose leaves out TensorRT's verbose lines",
    "onnxruntime": "Call onnxruntime.set_default_logger_severity(0), and set the provider's trt_detailed_build_log",
    "python": "Build with trt.Logger(trt.Logger.VERBOSE)",
}
_KEEP_A_CACHE = {"trtexec": "Give trtexec --timingCacheFile=FILE", "onnxruntime": f"Set {KEEP_TIMINGS}"}
_TACTICS_WORTH_A_CACHE = 0.2  # their share of the time
_STAMPS = "`buildprof watch -- COMMAND` stamps the lines of any program"
# Warnings that TensorRT prints in passing, and what each one means.
_WARNINGS = {
    "shapes_overridden": "A dynamic input was given no shapes, so the engine takes only one that was picked for it. "
    "Give minimum, optimum and maximum shapes.",
    "unused_input": "An input is not read by any layer, so the engine may lack its binding. "
    "Check that the export did not freeze it into a constant.",
    "no_calibrator": "INT8 was allowed with no calibrator. Unless the model has Q/DQ nodes or ranges were set, "
    "the engine is good for timing, and its outputs are not to be trusted.",
}


def findings_in(builds: Sequence[LoggedBuild], first_number: int) -> list[Finding]:
    """Each finding once, with the builds that it holds for."""
    numbers: dict[Finding, list[int]] = {}
    for number, build in enumerate(builds, first_number):
        for finding in findings_of(build):
            numbers.setdefault(finding, []).append(number)
    return [
        it if len(found) == len(builds) else Finding(it.code, f"{_name_builds(found)}: {it.message}", it.severity)
        for it, found in numbers.items()
    ]


def _name_builds(numbers: list[int]) -> str:
    more = ", ..." if len(numbers) > 8 else ""
    return f"{'Builds' if len(numbers) > 1 else 'Build'} {', '.join(map(str, numbers[:8]))}{more}"


def findings_of(build: LoggedBuild) -> Iterator[Finding]:
    if not build.finished:
        yield unfinished(build) if build.status == "stopped" else failure(build)
    yield from _workspace(build)
    yield from _slowness(build)
    yield from profile_findings(build.timeline)
    signs = build.stated.signs
    for code, meaning in _WARNINGS.items():
        if code in signs:
            yield Finding(code, f"{meaning} The log says: {signs[code]}")
    if build.finished and "mismatch" in signs:
        message = "The engine was built, and then its outputs differed from the reference. Compare again in FP32."
        yield Finding("outputs_differ", message)
    elif build.finished and build.stated.errors:
        message = f"The engine was built, but the log has errors. The first: {first_error(build.stated)}."
        yield Finding("errors_logged", message)
    if build.timeline.cache.rejected:
        rejected = "The timing cache was rejected, so every tactic was timed again."
        yield Finding("timing_cache_rejected", f"{rejected} It must come from this GPU and version.")
    yield from _what_the_log_lacks(build)


def profile_findings(timeline: Timeline) -> Iterator[Finding]:
    """TensorRT only warns of these shapes, and builds an engine that fails when it is given them."""
    if timeline.profile_conflict:
        message = (
            "The engine will not run at every shape of its profile. TensorRT says: "
            f"{quotable(timeline.profile_conflict).rstrip('.')}. Give only shapes that the model takes, "
            "or export it again with that size left dynamic."
        )
        yield Finding("profile_inconsistent", message)


def _workspace(build: LoggedBuild) -> Iterator[Finding]:
    stated = build.stated
    limit, need = stated.settings.get("workspace_bytes"), stated.skipped.largest_need_bytes
    if isinstance(limit, int) and limit < _TINY_WORKSPACE:
        trap = " trtexec 10 and later read 1024MiB as 1024 bytes: write 1024M." if stated.tool == "trtexec" else ""
        yield Finding("tiny_workspace", f"The workspace is only {limit:,} bytes, which rules out many tactics.{trap}")
    skipped = stated.skipped
    free = f", with {format_bytes(skipped.free_gpu_bytes)} free" if skipped.free_gpu_bytes else ""
    largest = f" (the largest needed {format_bytes(need)}{free})" if need else ""
    if skipped.for_gpu_memory:
        message = (
            f"TensorRT skipped {counted(skipped.for_gpu_memory, 'tactic')} because the GPU's free memory was short"
            f"{largest}. That may give a slower engine. {FREE_THE_GPU}, or use smaller shapes."
        )
        yield Finding("tactics_skipped", message, "note")
    elif skipped.for_memory or "small_workspace" in stated.signs:
        count = counted(skipped.for_memory, "tactic") if skipped.for_memory else "Some tactics"
        message = f"{count} did not fit the workspace{largest}. A larger one may give a faster engine."
        yield Finding("tactics_skipped", message, "note")


def slow_start(build: LoggedBuild) -> Finding | None:
    if build.library_seconds < max(_SLOW_START, (build.seconds or 0) / 4):
        return None
    message = (
        f"{format_seconds(build.library_seconds)} went into loading libraries, which any model would take. Keep "
        "TensorRT and CUDA on a local disk, and set CUDA_MODULE_LOADING=LAZY. Up to TensorRT 8.6, "
        "--tacticSources=-CUBLAS,-CUBLAS_LT,-CUDNN leaves those libraries out, if no plugin needs them."
    )
    return Finding("slow_start", message, "note")


def _slowness(build: LoggedBuild) -> Iterator[Finding]:
    timeline, stated = build.timeline, build.stated
    if start := slow_start(build):
        yield start
    if (build.seconds or 0) - build.library_seconds < _SLOW_SECONDS:
        return
    if timeline.share("compiler") >= 0.5:
        message = (
            f"{timeline.share('compiler'):.0%} of the time went into compiling ForeignNodes, which no tactic setting "
            "shortens. Fixed shapes, a simplified graph or a split do; `buildprof diagnose` finds the ops to blame."
        )
        yield Finding("foreign_node", message, "note")
    if stated.calibration_seconds >= (build.seconds or 0) / 4:
        message = (
            f"INT8 calibration took {format_seconds(stated.calibration_seconds)}. Keep the calibration cache, and "
            "later builds skip it; or calibrate on fewer batches."
        )
        yield Finding("slow_calibration", message, "note")
    timing_counts = not timeline.work or timeline.share(*TACTIC_WORK) >= _TACTICS_WORTH_A_CACHE
    if stated.cache_mode in ("local", "disabled") and timeline.share("compiler") < 0.5 and timing_counts:
        how = _KEEP_A_CACHE.get(stated.tool, "Keep one in a file")
        message = f"No timing cache was saved. {how}, and later builds reuse its timings."
        yield Finding("no_timing_cache", message, "note")
    if len(stated.generation_seconds) > 1 and stated.settings.get("optimization_level") in (4, 5):
        message = f"At this optimization level TensorRT built {len(stated.generation_seconds)} engines and kept one."
        yield Finding("several_strategies", f"{message} Level 3 builds one.", "note")


def _what_the_log_lacks(build: LoggedBuild) -> Iterator[Finding]:
    stated = build.stated
    is_explained = build.status not in ("built", "stopped") and (stated.refused or fault_outside_the_model(stated))
    if stated.rejected_flags or is_explained:  # a fuller log would add nothing
        return
    if not build.verbose:
        message = f"The log is not verbose, so it names no layers. {_MORE_DETAIL[stated.tool]}."
        if stated.tool == "trtexec" and "--verbose" in stated.command:
            message = "These lines name no layers. Give the whole log, with both streams."
        yield Finding("not_verbose", message, "note")
    if not build.stamped:
        message = f"The log has no timestamps, so it gives only the times it states. {_STAMPS}."
        yield Finding("no_timestamps", message, "note")
