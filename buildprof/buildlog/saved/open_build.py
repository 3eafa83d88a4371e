"""Following one build in a saved log from its start to its end."""

from __future__ import annotations

import dataclasses
import re

from buildprof.schema.logs import LoggedBuild, ProviderSession
from buildprof.schema.trials import Status

from .. import grammar
from ..time_ledger import FURTHER_LAYERS
from ..tracker import PARSING
from . import milestones
from .durations import build_time_in, duration_in, unnamed_build_time_in
from .error_lines import ErrorLines
from .logged_build import BuildState, logged_build
from .prefixes import UNMARKED
from .provider import engine_named_in
from .statements import quotable, read_statement

_ERRORS_KEPT = 10
_SECONDS = r"(\d{1,9}(?:\.\d+)?(?:e-\d+)?) sec"
_PROFILED = re.compile(rf"\) profiling completed in {_SECONDS}", re.ASCII)
_COMPILED = re.compile(rf"Subgraph compilation completed in {_SECONDS}", re.ASCII)
_GAP_SECONDS = 10  # after which a line may be a rerun's
_STRAY_LAYERS = 3
# Exit statuses, as Python, a shell and Windows give each ending.
_INTERRUPTED = (-1, -2, -15, 129, 130, 143, 0xC000013A)
_KILLED = (-9, 137)
_CRASHED = (132, 134, 135, 136, 139)
_SIGNS_OF_NO_BUILD = {"builder", "library", "launched", "exited", "in_use", "watched"}
_PROGRESS = ("search", "timing", "calibrating", "detected", "planned", "generated", "refused")


class OpenBuild(BuildState):
    def __init__(self, number: int, session: ProviderSession) -> None:
        super().__init__(session)
        self.number = number
        self.error_lines = ErrorLines(self.stated)
        self.recognised = False  # some line is TensorRT's; a program's earlier lines are no part of the build
        self.is_8_or_later = False
        self.errs_at_run_time = False
        self.under_way = False
        self._last_strategy = False
        self._last_milestone = ""
        self._total_line = ""
        self._block_start = self._compile_start = 0.0
        self._stray_layers = 0
        self._before_gap: tuple[float, LoggedBuild] | None = None  # the gap's length, and the build as it was then

    @property
    def begun(self) -> bool:
        return bool(self.seen - _SIGNS_OF_NO_BUILD) or self.finished or self.ending not in (None, "stopped")

    @property
    def after_a_gap(self) -> bool:
        return self._before_gap is not None

    @property
    def is_searching(self) -> bool:
        unsettled = not (self.closed or self._in_error or "detected" in self.seen)
        return unsettled and self.stated.cache_mode is not None and "dla" not in self.stated.command.lower()

    @property
    def interleaved(self) -> str:
        return "layers finish that are not the one being timed" if self._stray_layers >= _STRAY_LAYERS else ""

    def is_over_at(self, milestone: str, message: str) -> bool:
        """Whether a line with this milestone belongs to the next build."""
        if milestone == "launched":
            return self.begun or "launched" in self.seen
        if milestone == "parsing":
            return self.closed or self.tracker.progress is not None or bool(self.seen & {"graph", "timing"})
        if milestone in ("configured", "exited", "stored"):  # Polygraphy's own lines can land after all of TensorRT's
            return milestone in self.seen
        if milestone == "total":  # some programs log each line twice
            return "stored" in self.seen or self._total_line not in ("", message)
        afresh = milestone in ("builder", "graph") or (milestone == "search" and self._last_strategy)
        if afresh and self.finished and not self.stated.command:  # no tool will state a total
            return True
        if milestone in ("fatal", "refused"):  # one failure logs several errors
            return self.closed and self.finished
        if self.after_a_gap and self.seen & {"search", "timing"} and not message.startswith("Graph optimization"):
            is_second_builder = milestone == "builder" and (milestone in self.seen or "parsing" not in self.seen)
            return milestone == "graph" or is_second_builder
        return self.closed and milestone in ("builder", "graph", "search", "timing", "detected")

    def feed_routine(self, stamp: str, severity: str, message: str) -> None:
        """All that a line needs if it states no fact and is no milestone."""
        clock = self.clock
        if stamp != clock.stamp and stamp:
            self._read_stamp(stamp, message)
        if grammar.RUNNER_DONE in message:
            self._on_layer_timed(message)
        elif message[:1] == "-":
            self._block_start, self._before_gap = clock.now, None
        elif message[:1] == "S" and (compiled := _COMPILED.match(message)):
            clock.refine(max(self._block_start, self._compile_start) + float(compiled[1]))
            self._compile_start = clock.now
        self.tracker.feed(clock.now, severity, message)

    def _read_stamp(self, stamp: str, message: str) -> None:
        before = self.clock.elapsed
        self.clock.read(stamp)
        gap = self.clock.elapsed - before
        if message.startswith(milestones.AT_WORK) or "actic" in message:
            self._before_gap = None
        elif gap >= (self._before_gap[0] if self._before_gap else _GAP_SECONDS) and not self.ended:
            self._before_gap = gap, logged_build(self, before, 0.0)

    def _on_layer_timed(self, message: str) -> None:
        profiled = _PROFILED.search(message)
        if not profiled:
            return
        runner, tracker = message[: profiled.start() + 1], self.tracker
        if "timing" not in self.seen:  # the log starts after this layer did
            tracker.feed(tracker.now, "V", grammar.RUNNER + runner)
            self.clock.reach(self._block_start + float(profiled[1]))
            self.seen.add("timing")
        elif not message.startswith(tracker.searching[:200]) and not tracker.searching.startswith(FURTHER_LAYERS):
            self._stray_layers += 1
        self.clock.refine(self._block_start + float(profiled[1]))

    def feed(self, stamp: str, severity: str, message: str, milestone: str, *, ours: bool) -> None:
        """`ours`: the line shows that it is TensorRT's."""
        clock, tracker = self.clock, self.tracker
        at_work = bool(message.startswith(milestones.AT_WORK) or milestones.TACTIC_TIMED.match(message))
        at_work = at_work or grammar.RUNNER_DONE in message
        self.recognised |= at_work or milestone not in ("", "watched")
        if stamp != clock.stamp and stamp and self.recognised:
            self._read_stamp(stamp, message)
        if milestone in ("builder", "library") and self._was_loading(message):
            tracker.load_libraries(clock.now)
        if self.under_way or ((at_work or milestone == "timing") and not self.ended):
            self.feed_routine("", severity, message)
        elif not self.closed:
            # A program that states no total may do anything once it has its engine.
            idle = self.finished and not self.stated.command and milestone != "timing"
            tracker.feed(tracker.now if idle else clock.now, severity, message)
        elif "timing cache" in message or "compilation cache" in message:
            tracker.feed(tracker.now, severity, message)
        tracker.verbose |= at_work and not message.startswith("Subgraph")
        read_statement(self.stated, message, troubled=severity not in "VI")
        if not self.closed and (at_work or milestone in _PROGRESS or "Skipping tactic" in message):
            self._in_error, self._before_gap = False, None
            if milestone != "refused" and "Skipping tactic" not in message:
                self.stated.remarks.clear()  # the builder went on, so they explain no later failure
        if severity not in "VIW":
            self._on_trouble(severity, message, ours and milestone != "refused", milestone == "fatal")
        if milestone:
            self._on_milestone(milestone, message)
        elif self.ended and not clock.stamped and self.stated.total_seconds is None:
            self.stated.total_seconds = unnamed_build_time_in(message)
        self._last_milestone = milestone
        self.under_way = not (self.ended or self._in_error) and not self.seen.isdisjoint(("parsing", "timing"))

    def _was_loading(self, message: str) -> bool:
        """Whether the time before this line, which says that a library is loaded, went into nothing else."""
        if self.ended or self.tracker.layer:
            return False
        if "Init CUDA" in message:  # a script may have done anything before it
            return self.stated.tool == "trtexec" and not self.tracker.phase
        return self.tracker.verbose or not self.tracker.phase or self._last_milestone in ("library", "graph")

    def _on_trouble(self, severity: str, message: str, ours: bool, fatal: bool) -> None:
        stated = self.stated
        raised = severity == UNMARKED and not self.finished and milestones.EXCEPTION.match(message)
        if severity == "P" and message == "done":
            self._finish(close=True)
        elif (severity in "EF" or raised or fatal) and not milestones.ABOUT_A_TACTIC.search(message):
            if len(stated.errors) < _ERRORS_KEPT and (self.recognised or severity != UNMARKED):
                stated.errors.append(quotable(message))
            if milestones.AT_RUN_TIME.search(message) and not fatal:
                self.errs_at_run_time |= ours
            elif (ours or fatal or (raised and self.recognised)) and not (self._in_error or self.closed):
                self._in_error, stated.cause = True, quotable(message)
        if self.closed or not self.recognised or severity != UNMARKED:
            return
        if milestones.CRASH.search(message):
            stated.signs.setdefault("crash", quotable(message))
            self._fail("crashed")
        elif milestones.KILLED.search(message):
            stated.signs.setdefault("killed", quotable(message))
            self._fail("out_of_memory")

    def _on_milestone(self, milestone: str, message: str) -> None:
        if milestone in ("fatal", "rejected"):
            self._fail("failed")
        elif milestone == "empty":  # trtexec 10 goes on to say "Engine built in" all the same
            self.closed = self.ending is not None
            self._fail("failed")
        elif milestone == "exited":
            self._on_exit(passed="PASSED" in message[:12])
        elif milestone == "watched":
            self._on_exit_status(message)
        elif milestone in ("total", "reported", "stored"):
            self._on_total(milestone, message)
        elif milestone == "in_use" and (self.finished or "detected" in self.seen or "building engine" in message):
            # Up to 8.6, the engine that is built for INT8 calibration ends with the same lines as the real one.
            if self.finished or not self._in_error:
                self._finish(close="building engine" not in message and "Builder end" not in message)
                self._last_strategy = True
        elif milestone == "configured":
            self.stated.tool = "polygraphy"
        elif not self.closed:
            self._on_step(milestone, message)
        self.seen.add(milestone)

    def _on_step(self, milestone: str, message: str) -> None:
        tracker = self.tracker
        if milestone == "parsing" and milestone not in self.seen and not tracker.phase:
            tracker.feed(tracker.now, "P", f"start {PARSING}")
        elif milestone == "parsed":
            tracker.feed(tracker.now, "P", f"finish {PARSING}")
        elif milestone in ("search", "timing", "calibrating"):
            # The engine so far was for calibration, or from another backend strategy.
            self.finished = self._last_strategy = False
            self.during_inference = self.session.ready
            if milestone == "search" and not tracker.verbose:
                tracker.mark("profile")
        elif milestone == "detected":
            tracker.mark("tactics_done")
            if not (self.stated.command or self.stated.cache_mode or tracker.verbose or self.is_8_or_later):
                self._finish(close=False)  # TensorRT 7 says no more
        elif milestone == "generated":
            self._finish(close=False)
        elif milestone == "measured" and (self.finished or self.seen.isdisjoint(_PROGRESS)) and not self._in_error:
            # Up to 8.6 it comes before the end of each backend strategy, where it says nothing.
            self._finish(close=False)
            self._last_strategy = True

    def _on_total(self, milestone: str, message: str) -> None:
        stated = self.stated
        if milestone == "total":
            self._total_line = message
            stated.total_seconds = duration_in(re.split(r": | in ", message)[-1])
        elif milestone == "reported" and stated.total_seconds is None:
            stated.total_seconds = build_time_in(message)
        if message.startswith(("TensorRT engine build for", "[TensorRT EP]")):
            stated.subgraph, stated.tool = stated.subgraph or engine_named_in(message), "onnxruntime"
            self.during_inference = self.session.ready
            self.session.stores_engines |= milestone == "stored"
        # A program may time the call to the builder, and print that before it looks at what came back.
        if self._in_error and not self._has_engine and not stated.subgraph:
            self._fail("failed")
        else:
            self._in_error = False
            self._finish(close=milestone != "reported" or self.finished)

    def _on_exit(self, *, passed: bool) -> None:
        loads = "--loadEngine" in self.stated.command
        builds = self.begun or (not loads and ("launched" in self.seen or bool(self.stated.command)))
        if passed and "launched" in self.seen and not self.begun:  # such as --help
            return
        if self.finished or (builds and (passed or "in_use" in self.seen)):
            self._in_error = False
            self._finish(close=True)
        elif not passed:
            self._fail("failed")

    def _on_exit_status(self, message: str) -> None:
        number = message.rpartition(" ")[2]
        if self.stated.exit_status is None and not self.closed:
            self.stated.exit_status = None if number == "interrupted" else int(number)
        status = self.stated.exit_status
        if self.ended or not self.recognised:
            return
        if status is None or status in _INTERRUPTED:
            self._fail("stopped")
        elif status in _KILLED:
            self.stated.signs.setdefault("killed", "it was killed")
            self._fail("out_of_memory")
        elif status < 0 or status in _CRASHED or status >= 0xC0000000:
            self.stated.signs.setdefault("crash", f"signal {-status}" if status < 0 else f"exit status {status}")
            self._fail("crashed")
        else:
            self._fail("failed" if status or self._in_error else "stopped")

    def _finish(self, *, close: bool) -> None:
        if self.closed and self.ending:
            return
        if not self.finished:
            self.span = self.clock.elapsed
        self.finished, self.closed = True, self.closed or close

    def _fail(self, status: Status) -> None:
        if not self.closed:
            self.finished, self.closed, self.ending, self.span = False, True, status, self.clock.elapsed

    def result(self, silence: float = 0.0) -> LoggedBuild:
        """The build as it stands, `silence` seconds after the log's last line."""
        return logged_build(self, self.clock.elapsed, silence)

    def result_before_the_next(self) -> LoggedBuild:
        """A build that was killed ended before the gap that leads to the next one's first lines."""
        if self.ended:
            return self.result()
        return dataclasses.replace(self._before_gap[1] if self._before_gap else self.result(), known_stopped=True)
