"""What a saved log means for its owner: why a build failed or is slow, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from buildprof.records.findings import Finding
from buildprof.records.logs import LoggedBuild
from buildprof.records.units import counted, format_bytes, format_seconds

_SLOW_SECONDS = 60
_TINY_WORKSPACE = 1 << 20
_NODE = re.compile(r"node number -?\d+ \[(\w+) -> \"(.*)\"\]")
_LAYER = re.compile(r"implementation for node (.*?)\.?\)?$")
_MORE_DETAIL = {
    "trtexec": "Add --verbose to the trtexec command",
    "polygraphy": "Give Polygraphy -vv, since its --verbose leaves out TensorRT's verbose lines",
    "onnxruntime": "Set log_severity_level to 0, and the provider's trt_detailed_build_log",
    "python": "Build with trt.Logger(trt.Logger.VERBOSE)",
}
_STAMPS = "trtexec and trt.Logger (8.2 and later) stamp every line, and `buildprof diagnose` times every layer"
# Warnings that TensorRT prints in passing, and what each one means.
_WARNINGS = {
    "shapes_overridden": "A dynamic input was given no shapes, so the engine takes only one that was picked for it. "
    "Give minimum, optimum and maximum shapes.",
    "unused_input": "An input is not read by any layer, so the engine may lack its binding. "
    "Check that the export did not freeze it into a constant.",
    "no_calibrator": "INT8 was allowed with no calibrator. Unless the model has Q/DQ nodes or ranges were set, "
    "the engine is good for timing, and its outputs are not to be trusted.",
}


def findings_in(builds: Sequence[LoggedBuild], first_number: int = 1) -> list[Finding]:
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
    more = ", ..." * (len(numbers) > 8)
    return f"Build{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"


def findings_of(build: LoggedBuild) -> Iterator[Finding]:
    if not build.finished:
        yield _unfinished(build) if build.status == "stopped" else failure(build)
    yield from _workspace(build)
    yield from _slowness(build)
    signs = build.stated.signs
    for code, meaning in _WARNINGS.items():
        if code in signs:
            yield Finding(code, f"{meaning} The log says: {signs[code]}")
    if build.finished and "mismatch" in signs:
        message = "The engine was built, and then its outputs differed from the reference. Compare again in FP32."
        yield Finding("outputs_differ", message)
    elif build.finished and build.stated.errors:
        yield Finding("errors_logged", f"The engine was built, but the log has errors. The first: {_error(build)}.")
    if build.timeline.cache.rejected:
        message = (
            "The timing cache was rejected, so every tactic was timed again. It must come from this GPU and version."
        )
        yield Finding("timing_cache_rejected", message)
    yield from _gaps(build)


def _error(build: LoggedBuild) -> str:
    errors = [error for error in build.stated.errors if "--- Begin node" not in error and "--- End node" not in error]
    return (next((it for it in errors if "ERROR" in it or "Error" in it), None) or [*errors, "no reason"][0]).rstrip(
        "."
    )


def failure(build: LoggedBuild) -> Finding:
    signs, skipped = build.stated.signs, build.stated.skipped
    where = f" in {build.stuck_in[:200]}" if build.stuck_in else ""
    node = _NODE.search(signs.get("parsing_node", ""))
    op = f"the {node[1]} node that gives '{node[2]}'" if node else "a node"
    if "unknown_op" in signs:
        code, message = "parse_failed", (
            f"TensorRT does not know the op of {op}, and found no plugin for it. Load a plugin library whose name, "
            "version and namespace match the op's, or replace the op and export the model again."
        )  # fmt: skip
    elif "parsing_node" in signs or any("parse" in error.lower() for error in build.stated.errors[:3]):
        what = op if "parsing_node" in signs else "the model"
        code, message = "parse_failed", (
            f"TensorRT's parser rejects {what}: {_error(build)}. Check the file, fold its constants, "
            "or replace the op and export it again."
        )  # fmt: skip
    elif "killed" in signs or "host_memory" in signs:
        code, message = "out_of_memory", (
            f"The build {'was killed' if 'killed' in signs else 'ended'}{where}, most likely for want of host memory. "
            "Give it more memory or swap, use smaller maximum shapes, or build the model in pieces."
        )  # fmt: skip
    elif build.status == "out_of_memory":
        code, message = "out_of_memory", (
            f"The GPU ran out of memory{where}. Stop other work on it, or use smaller maximum shapes."
        )  # fmt: skip
    elif build.status == "crashed":
        code, message = "builder_crashed", (
            f"TensorRT crashed{where}: {signs['crash'].rstrip('.')}. "
            "Try a later version or fewer precisions, and send NVIDIA this log."
        )  # fmt: skip
    elif layer := _LAYER.search(signs.get("no_implementation", "")):
        if skipped.for_memory and not skipped.for_errors:
            why = "Its tactics needed more workspace than they had. Raise the workspace, or use smaller shapes."
        elif skipped.for_errors:
            why = f"Its last tactic was refused: {skipped.reason.rstrip('.')}. Change that op, or its precision."
        else:
            why = "The log gives no reason. Try a larger workspace, no precision constraints, or a later version."
        code, message = "no_implementation", f"TensorRT has no way to run {layer[1]}. {why}"
    elif "no_profile" in signs:
        code, message = "missing_profile", "The model has dynamic inputs and no shapes were given. Add a profile."
    else:
        code, message = "build_failed", f"The build failed{where}: {_error(build)}."
    return Finding(code, message, "error")


def _unfinished(build: LoggedBuild) -> Finding:
    timeline = build.timeline
    place = build.stuck_in[:200] if build.stuck_in else f"the phase '{build.phase}'" if build.phase else ""
    sentences = [f"The log ends {f'in {place}' if place else 'before the engine was built'}."]
    layer = next((it for it in timeline.layers if it.name == build.stuck_in), None)
    if layer and layer.seconds >= 1:
        sentences.append(f"That layer has taken {format_seconds(layer.seconds)} so far.")
    if build.layers_done:
        sentences.append("{:,} of {:,} layers are done.".format(*build.layers_done))
    if forecast := timeline.forecast:
        sentences.append(f"The build is about {forecast.done:.0%} of the way to {format_seconds(forecast.seconds)}.")
    if (layer and layer.work == "compiler") or (build.stuck_in or "").startswith("{ForeignNode"):
        sentences.append("A ForeignNode compiles in silence, so the log cannot tell a long compile from a kill.")
    else:
        sentences.append("It was either stopped there or is still running; --follow watches a running build.")
    return Finding("unfinished", " ".join(sentences))


def _workspace(build: LoggedBuild) -> Iterator[Finding]:
    stated = build.stated
    limit, need = stated.settings.get("workspace_bytes"), stated.skipped.largest_need_bytes
    if isinstance(limit, int) and limit < _TINY_WORKSPACE:
        trap = " trtexec 10 and later read 1024MiB as 1024 bytes: write 1024M." * (stated.tool == "trtexec")
        yield Finding("tiny_workspace", f"The workspace is only {limit:,} bytes, which rules out many tactics.{trap}")
    if stated.skipped.for_memory or "small_workspace" in stated.signs:
        count = counted(stated.skipped.for_memory, "tactic") if stated.skipped.for_memory else "Some tactics"
        largest = f" (the largest needed {format_bytes(need)})" if need else ""
        message = f"{count} did not fit the workspace{largest}. A larger one may give a faster engine."
        yield Finding("tactics_skipped", message, "note")


def _slowness(build: LoggedBuild) -> Iterator[Finding]:
    timeline, stated = build.timeline, build.stated
    if (build.seconds or 0) < _SLOW_SECONDS:
        return
    if timeline.share("compiler") >= 0.5:
        message = (
            f"{timeline.share('compiler'):.0%} of the time went into compiling ForeignNodes, which no tactic setting "
            "shortens. Fixed shapes, a simplified graph or a split do; `buildprof diagnose` finds the ops to blame."
        )
        yield Finding("foreign_node", message, "note")
    if stated.cache_mode in ("local", "disabled") and timeline.share("compiler") < 0.5:
        how = "Give trtexec --timingCacheFile=FILE" if stated.tool == "trtexec" else "Keep one in a file"
        yield Finding(
            "no_timing_cache", f"No timing cache was saved. {how}, and later builds reuse its timings.", "note"
        )
    if len(stated.generation_seconds) > 1 and stated.settings.get("optimization_level") in (4, 5):
        message = f"At this optimization level TensorRT built {len(stated.generation_seconds)} engines and kept one."
        yield Finding("several_strategies", f"{message} Level 3 builds one.", "note")


def _gaps(build: LoggedBuild) -> Iterator[Finding]:
    if not build.verbose and "parsing_node" not in build.stated.signs:
        message = f"The log is not verbose, so it names no layers. {_MORE_DETAIL[build.stated.tool]}."
        yield Finding("not_verbose", message, "note")
    if not build.stamped:
        yield Finding(
            "no_timestamps", f"The log has no timestamps, so it gives only the times it states. {_STAMPS}.", "note"
        )
