"""Why onnxruntime builds so many engines, and the provider options that stop it."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from buildprof.schema.findings import Finding
from buildprof.schema.logs import LoggedBuild, ProviderSession
from buildprof.util.units import counted, format_seconds

_KEEP_ENGINES = "trt_engine_cache_enable=True and trt_engine_cache_path=DIR"
KEEP_TIMINGS = "trt_timing_cache_enable=True and trt_timing_cache_path=DIR"
PROFILE_OPTIONS = "trt_profile_min_shapes, trt_profile_opt_shapes and trt_profile_max_shapes"
_MOST_INPUTS = 8


def provider_findings(builds: Sequence[LoggedBuild], sessions: Sequence[ProviderSession]) -> Iterator[Finding]:
    ours = [build for build in builds if build.session]
    by_session = collections.defaultdict(list)
    for build in builds:
        if build.session:
            by_session[build.session].append(build)
    if any(session.subgraphs == 0 for session in sessions):
        message = "TensorRT took no part of the model, so it runs on the next provider. The parser's errors say why."
        yield Finding("provider_unused", message)
    named = (len({it.stated.subgraph for it in found} - {""}) for found in by_session.values())
    engines = max([session.subgraphs or 0 for session in sessions], default=0) or max(named, default=0)
    if engines > 1:
        message = (
            f"onnxruntime cut the model into {engines} subgraphs for TensorRT, around the nodes that TensorRT does not "
            "take, and builds an engine for each. Replace those nodes (the parser's errors name them), or raise "
            "trt_min_subgraph_size to leave the small subgraphs to CUDA. A subgraph with a dynamic input is built "
            f"again for each new shape, unless {PROFILE_OPTIONS} name it."
        )
        yield Finding("many_engines", message)
    again = [build for session, found in by_session.items() for build in _rebuilt(session, found)]
    unnamed = [it for it in ours if it.session and it.session.subgraphs is None and not it.stated.subgraph]
    if again:
        seconds = sum(build.seconds or 0 for build in again)
        cost = f", which took {format_seconds(seconds)}" if seconds else ""
        message = (
            f"onnxruntime built an engine again {counted(len(again), 'time')}{cost}. It does so whenever an input's "
            f"shape is outside the range that it has seen. {_give_shapes(ours)}"
        )
        yield Finding("rebuilt_for_shapes", message)
    elif any(build.during_inference for build in ours):
        message = (
            "onnxruntime built an engine during inference, because its shapes are dynamic. It will build again "
            f"whenever a shape is outside the range that it has seen. {_give_shapes(ours)}"
        )
        yield Finding("rebuilt_for_shapes", message, "note")
    elif len(unnamed) > 1:
        message = (
            f"onnxruntime built {len(unnamed)} engines, and the log does not say whether they are different parts of "
            "the model, or one part again for each new shape: onnxruntime.set_default_logger_severity(0) and "
            f"trt_detailed_build_log show which. If shapes change: {_give_shapes(ours)}"
        )
        yield Finding("many_engines", message)
    yield from _caches(ours, sessions, wasteful=bool(again or engines > 1 or len(ours) > 1))


def _rebuilt(session: ProviderSession, builds: list[LoggedBuild]) -> list[LoggedBuild]:
    """The builds that were not their subgraph's first."""
    if any(build.stated.subgraph for build in builds):
        firsts = {build.stated.subgraph: build for build in reversed(builds)}
        return [build for build in builds if build.stated.subgraph and firsts[build.stated.subgraph] is not build]
    return builds[session.subgraphs :] if session.subgraphs else []


def _give_shapes(builds: list[LoggedBuild]) -> str:
    dynamic = {
        binding.name: "x".join("?" if size < 0 else str(size) for size in binding.shape)
        for build in builds
        for binding in build.stated.bindings.values()
        if binding.direction == "input" and binding.shape and min(binding.shape) < 0
    }
    shapes = ",".join(f"{name}:{shape}" for name, shape in list(dynamic.items())[:_MOST_INPUTS])
    form = f"'{shapes}' with a size for each ?" if shapes else "'NAME:1x3x224x224,NAME:...'"
    return f"Give the whole range once, for every dynamic input, in {PROFILE_OPTIONS}, each as {form}."


def _caches(builds: list[LoggedBuild], sessions: Sequence[ProviderSession], *, wasteful: bool) -> Iterator[Finding]:
    if any(it.stores_engines or it.options.get("trt_engine_cache_enable") == "1" for it in sessions):
        starts = collections.Counter(name for name, _ in {(it.stated.subgraph, it.session) for it in builds} if name)
        if max(starts.values(), default=0) > 1:
            message = (
                "The engine cache is on, and a later session built the same engine again. A cached engine serves only "
                "the same trt_profile_*_shapes, precision and kind of GPU, and trt_engine_cache_path has to outlive "
                "the process or container."
            )
            yield Finding("engine_cache_missed", message)
    elif wasteful or any(build.finished for build in builds):
        known = any(it.options.get("trt_engine_cache_enable") == "0" for it in sessions)
        state = "The engine cache is off" if known else "The log shows no engine cache, and it is off by default"
        remedy = f"Set {_KEEP_ENGINES}; and {KEEP_TIMINGS} for quicker rebuilds."
        yield Finding("no_engine_cache", f"{state}, so every session builds again. {remedy}", "note")
