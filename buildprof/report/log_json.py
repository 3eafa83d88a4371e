"""The JSON of `buildprof log`. Users script against it: add keys freely, and keep those that are here."""

from __future__ import annotations

from typing import Any

import msgspec

from buildprof.schema.logs import ExplainedBuild, LogAccount
from buildprof.util.secrets import masked

from .as_json import as_json_data
from .phrases import forecast_data
from .summary import by_importance

SCHEMA = 1


def log_data(account: LogAccount) -> dict[str, Any]:
    data = {
        "schema": SCHEMA,
        "builds": [_build(build) for build in account.builds],
        "findings": by_importance(account.findings),
        "next_command": account.next_command or None,
    }
    return dict(masked(as_json_data(data)))


def _build(explained: ExplainedBuild) -> dict[str, Any]:
    build, stated, timeline = explained.logged, explained.logged.stated, explained.logged.timeline
    layers = [msgspec.structs.asdict(layer) for layer in timeline.layers]
    is_lower_bound = build.partial or build.status == "stopped"
    return {
        "tensorrt_version": stated.version,
        "tool": stated.tool,
        "command": stated.command or None,
        "gpu": stated.gpu,
        "model": stated.model,
        "subgraph": stated.subgraph or None,
        "finished": build.finished,
        "status": build.status,
        "seconds": build.seconds,
        "basis": None if build.seconds is None else "lower_bound" if is_lower_bound else "measured",
        "generation_seconds": stated.generation_seconds,
        "settings": explained.settings,
        "profiles": explained.profiles,
        "phases": timeline.phases,
        "work": build.work,
        "layers": layers if build.layers_timed else [],
        "untimed_layers": [] if build.layers_timed else [{**layer, "seconds": None} for layer in layers],
        "ops": explained.bottleneck.ops,
        "mapped_share": explained.bottleneck.mapped_share,
        "silences": timeline.silences,
        "stuck_in": build.stuck_in,
        "layers_done": build.layers_done and {"done": build.layers_done[0], "of": build.layers_done[1]},
        "forecast": forecast_data(timeline.forecast),
        "timing_cache": {"mode": stated.cache_mode, **msgspec.structs.asdict(timeline.cache)},
        "memory": {
            "peak_host_bytes": build.peak_host_bytes or None,
            "peak_gpu_bytes": build.peak_gpu_bytes or None,
            **{f"{name}_bytes": stated.sizes.get(name) for name in ("weights", "engine", "activations", "scratch")},
        },
        "skipped_tactics": stated.skipped,
        "inputs": stated.counts and stated.counts[0],
        "outputs": stated.counts and stated.counts[1],
        "bindings": list(stated.bindings.values()),
        "errors": stated.errors,
    }
