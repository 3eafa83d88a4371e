"""One line on a build that is running."""

from __future__ import annotations

from buildprof.buildlog.saved.open_build import OpenBuild
from buildprof.util.units import format_bytes, format_range, format_seconds

STATUS_SECONDS = 1.0
_SILENCE_TO_MENTION = 5.0
_SILENCE_OF_A_HANG = 30.0
_IDLE_CORES = 0.02


def status_of(build: OpenBuild, quiet: float, usage: tuple[float, int] | None) -> str:
    """`quiet` is the seconds since the last line, and `usage` the program's cores and bytes."""
    tracker, ended = build.tracker, build.finished or build.closed
    parts = []
    if ended or not build.recognised:
        parts.append("The build has ended" if ended else "No line from TensorRT yet")
    else:
        now = tracker.now + quiet
        parts += [format_seconds(max(1, round(now)))] if build.clock.stamped else []
        parts.append(tracker.phase or "Starting")
        if (progress := tracker.progress) and progress.layers_done < progress.layers:
            parts.append(f"layer {progress.layers_done + 1} of {progress.layers}")
        if build.clock.stamped and tracker.verbose and (forecast := tracker.forecast(now)):
            parts.append(
                f"{format_range(*(max(1, round(it - now)) for it in (forecast.at_least, forecast.at_most)))} left"
            )
    if quiet >= _SILENCE_TO_MENTION:
        parts.append(f"silent for {format_seconds(round(quiet))}")
    if usage:
        hung = usage[0] < _IDLE_CORES and quiet >= _SILENCE_OF_A_HANG and not ended
        parts += [f"CPU {usage[0]:.0%}{' (idle: it may be hung)' * hung}", format_bytes(usage[1])]
    layer = "" if ended else tracker.searching or tracker.layer
    return ", ".join(parts) + f": {layer[:200]}" * bool(layer)
