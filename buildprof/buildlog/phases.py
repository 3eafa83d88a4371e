"""Nested phases, from their starts and finishes."""

from __future__ import annotations

from dataclasses import dataclass

from buildprof.schema.timeline import Phase

_MOST_PHASES = 2000


@dataclass
class _Span:
    name: str
    depth: int
    start: float
    end: float | None = None
    starts: int = 1

    def as_phase(self, now: float) -> Phase:
        seconds = max(0.0, (now if self.end is None else self.end) - self.start)
        return Phase(self.name, self.depth, self.start, round(seconds, 3), finished=self.end is not None)


class PhaseStack:
    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._open: list[_Span] = []

    @property
    def current(self) -> str:
        return self._open[-1].name if self._open else ""

    def start(self, name: str, at: float) -> None:
        last = self._spans[-1] if self._spans else None
        if self.current == name:  # the worker and the progress monitor both announce the build
            self._open[-1].starts += 1
        elif last and last.name == name and last.depth == len(self._open):
            # The monitor repeats some phases once per tensor: a run of them is one.
            last.end, last.starts = None, 1
            self._open.append(last)
        else:
            self._open.append(_Span(name, len(self._open), at))
            if len(self._spans) < _MOST_PHASES:
                self._spans.append(self._open[-1])

    def finish(self, name: str, at: float) -> None:
        """Finish a phase and all inside it. One that is not open is ignored."""
        span = next((span for span in reversed(self._open) if span.name == name), None)
        if span:
            span.starts -= 1
            self.finish_below(span.depth + 1 if span.starts else span.depth, at)

    def finish_below(self, depth: int, at: float) -> None:
        while len(self._open) > depth:
            self._open.pop().end = at

    def phases(self, now: float) -> tuple[Phase, ...]:
        return tuple(span.as_phase(now) for span in self._spans)
