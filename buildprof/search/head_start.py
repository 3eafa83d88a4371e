"""Using free jobs for the builds that will be needed if the first one misses."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from buildprof.graph.variant import Variant
from buildprof.records.timeline import Forecast, main_work_in
from buildprof.records.trials import TrialResult

from .context import Context, probably_past
from .forms import Forms, same_graph
from .strategy import Step

_HEAD_START = 0.4  # of the budget: after this, a free job starts the next build
_FORECAST_TO_WARM_UP = 0.5  # of the budget: early forecasts are low, and a builder is slow to start


class Start(Protocol):
    def __call__(self, step: Step, variant: Variant, *, early: bool = False) -> Future[TrialResult]: ...


class HeadStart:
    def __init__(self, context: Context, forms: Forms, start: Start) -> None:
        self._context, self._forms, self._start = context, forms, start
        self.builds: dict[str, Future[TrialResult]] = {}  # by the step's name
        self._forecast: Forecast | None = None

    def hear(self, forecast: Forecast) -> None:
        self._forecast = forecast

    def run_beside(self, first: Future[TrialResult], steps: Sequence[Step]) -> None:
        """`steps` are those that could follow. It returns once they are started, or the first build has ended."""
        context, forms = self._context, self._forms
        if context.gate.jobs < 2 or not steps:
            return
        head_start = context.clock() + _HEAD_START * context.budget
        # On a GPU, the gate holds this back until the build beside it has gone quiet in the compiler.
        following = steps[0] if steps[0].only_simplifies or steps[0].action == "roll" else None
        while not first.done():
            if (pieces := self._pieces(steps)) and self._forecast_is_past(_FORECAST_TO_WARM_UP):
                context.gate.warm_up(pieces + 1)
            if forms.prepared.done() and self._miss_is_likely() and self._start_shortcuts(steps):
                return
            if forms.prepared.done() and following and context.clock() >= head_start:
                variant = forms.for_step(following, context)
                if variant.rewrites if following.action == "roll" else not same_graph(forms.original, variant):
                    self.builds[following.name] = self._start(following, variant, early=True)
                following = None
            context.gate.wait([first], 0.1)
        if first.result().doomed:  # a forecast can go from likely to sure between two looks
            self._start_shortcuts(steps)

    def _forecast_is_past(self, share_of_the_budget: float) -> bool:
        return self._forecast is not None and self._forecast.seconds > share_of_the_budget * self._context.budget

    def _miss_is_likely(self) -> bool:
        return self._forecast is not None and probably_past(self._forecast, self._context.budget)

    def _pieces(self, steps: Sequence[Step]) -> int:
        """How many will build at once when the first build has missed, if that will be quick."""
        if not self._forecast or main_work_in(self._forecast.work) != "compiler":
            return 0
        return next((it.pieces for it in steps if it.pieces and self._has_room_for(it)), 0)

    def _has_room_for(self, step: Step) -> bool:
        return step.pieces is not None and step.pieces < self._context.jobs_for(cpu_bound=True)

    def _start_shortcuts(self, steps: Sequence[Step]) -> bool:
        """Level 0 for some engine. For a good one, its near equal in build time, unless pieces will be quicker."""
        context = self._context
        builds = [(it, it.set.get("optimization_level")) for it in steps if it.action == "build"]
        untimed = [it for it, level in builds if level == 0]
        tuned = [it for it, level in builds if level == 1 and it.one_precision]
        shortcuts = untimed[:1] + ([] if context.first or self._pieces(steps) else tuned[:1])
        for step in shortcuts:
            self.builds[step.name] = self._start(step, self._forms.for_step(step, context))
        return bool(shortcuts)

    def overtakes(self, step: Step, later: Sequence[Step]) -> str | None:
        """A later step that is building already, and would be held up by this one."""
        if not step.optional or step.name in self.builds or self._has_room_for(step):
            return None
        return next((it.name for it in later if it.name in self.builds and it.set), None)

    def stop(self, name: str) -> None:
        if name in self.builds:
            self._context.gate.stop(self.builds.pop(name))

    def stop_all(self) -> None:
        for name in list(self.builds):
            self.stop(name)
