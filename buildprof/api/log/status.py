"""One line on a build that is running."""

from __future__ import annotations

from collections.abc import Iterator

from buildprof.buildlog.saved.open_build import OpenBuild
from buildprof.util.units import format_bytes, format_range, format_seconds

STATUS_SECONDS = 1.0
_SILENCE_TO_MENTION = 5.0
_SILENCE_OF_A_HANG = 30.0
_IDLE_CORES = 0.02


def status_of(build: OpenBuild, quiet: float, usage: tuple[float, int] | None) -> str:
    """`quiet` is the seconds since the last line, and `usage` the program's cores and bytes."""
    if build.ended:
        parts = ["The build has ended"]
    else:
        parts = list(_progress(build, quiet)) if build.recognised else ["No line from TensorRT yet"]
    if quiet >= _SILENCE_TO_MENTION:
        parts.append(f"silent for {format_seconds(round(quiet))}")
    if usage:
        cores, memory = usage
        hung = cores < _IDLE_CORES and quiet >= _SILENCE_OF_A_HANG and not build.ended
        parts += [f"CPU {cores:.0%}{' (idle: it may be hung)' if hung else ''}", format_bytes(memory)]
    layer = "" if build.ended else build.tracker.searching or build.tracker.layer
    return ", ".join(parts) + (f": {layer[:200]}" if layer else "")


def _progress(build: OpenBuild, quiet: float) -> Iterator[str]:
    tracker, now = build.tracker, build.tracker.now + quiet
    if build.clock.stamped:
        yield format_seconds(max(1, round(now)))
    yield tracker.phase or "Starting"
    if (progress := tracker.progress) and progress.layers_done < progress.layers:
        yield f"layer {progress.layers_done + 1} of {progress.layers}"
    if build.clock.stamped and tracker.verbose and (forecast := tracker.forecast(now)):
        least, most = (max(1, round(end - now)) for end in (forecast.at_least, forecast.at_most))
        yield f"{format_range(least, most)} left"
