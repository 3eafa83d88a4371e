"""Telling apart the builds that one program logged, one after another."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from buildprof.schema.logs import LoggedBuild

from . import milestones
from .durations import build_time_in
from .open_build import OpenBuild
from .prefixes import UNMARKED
from .provider import PROVIDER_LINE, ProviderSessions

_REACH = 600
_VERBOSE = re.compile(r"\[V\] \[TRT\]|\[TRT\] \[V\]|\[TensorRT\] VERBOSE")  # Polygraphy's own [V] is not
# Most lines of a verbose log with no prefixes, which need not be searched for errors.
_ROUTINE = re.compile(
    "|".join(map(re.escape, (*milestones.PLAIN, *milestones.AT_WORK, "Layer(")))
    + r"|Tactic: |\S* \[\w+\] (?:in|out)puts: |\w+Fusion: Fusing "
)
_OF_TRTEXEC = ("Error[", "Engine set up failed", "Engine built in", "Created engine with size", "Unknown option: ")


class BuildSequence:
    def __init__(self, keep: Callable[[int, LoggedBuild], None], numbers: Iterator[int]) -> None:
        self._keep, self._numbers = keep, numbers
        self.sessions = ProviderSessions()
        self.current = OpenBuild(next(self._numbers), self.sessions.current)
        self.source = ""
        self.loads_engine = False
        self.interleaved = ""  # why the lines seem to come from two builds at once
        self._has_builds = False
        self._cut_off = False  # the build before this one was unfinished when this one began

    def read(self, line: str, stamp: str, severity: str, message: str) -> OpenBuild:
        """A line that may state something. Returns the build that the next line belongs to."""
        build = self.current
        ours = bool(milestones.FROM_TENSORRT.search(line, 0, _REACH))
        in_onnxruntime = ":onnxruntime:" in line[:_REACH] or "TensorRT EP" in line[:_REACH]
        routine = severity == UNMARKED and _ROUTINE.match(message) and not milestones.CRASH.search(message)
        own_severity = "V" if routine else severity
        if own_severity in (UNMARKED, "E", "F") and milestones.BARE_ERROR.search(message, 0, _REACH):
            severity, ours = "E", True
        elif routine or (severity == UNMARKED and not milestones.ALARM.search(message)):
            severity = "V" if build.tracker.network.node else "I"
        elif severity == UNMARKED and ours and "rror" in message and not milestones.CRASH.match(message):
            severity = "E"
        match = milestones.MILESTONE.match(message)
        milestone = (match.lastgroup or "") if match else ""
        if severity not in "VIW" and milestone != "empty":
            falls_back = in_onnxruntime or build.stated.tool == "onnxruntime"
            milestone = _trouble_in(message, severity, ours or build.recognised, falls_back) or milestone
        if not milestone and severity != "V" and build_time_in(message) is not None:
            milestone = "reported" if ours or build.recognised or "tensorrt" in message.lower() else ""
        if milestone:
            self._check_for_a_second_writer(milestone, message)
            if build.is_over_at(milestone, message):
                build = self._next(milestone)
        if provider := PROVIDER_LINE.match(message):
            self.sessions.read(provider.lastgroup or "", message[provider.end() :])
            if not build.begun:
                build.session = self.sessions.current
            ours = ours or provider.lastgroup != "ready"
        if build.stated.tool == "python":
            if in_onnxruntime:
                build.stated.tool = "onnxruntime"
            elif ours and message.startswith(_OF_TRTEXEC):
                build.stated.tool = "trtexec"
        build.recognised |= ours or bool(milestones.UNMISTAKABLE.match(message))
        build.tracker.verbose |= severity == "V" and bool(_VERBOSE.search(line, 0, _REACH))
        build.is_8_or_later |= "] [TRT] [" in line[:_REACH] or message.startswith(("[MemUsage", "[GraphReduction"))
        build.error_lines.read(own_severity, message, failed=build.closed)
        build.feed(stamp, severity, message, milestone, ours=ours)
        return build

    def _check_for_a_second_writer(self, milestone: str, message: str) -> None:
        build = self.current
        if milestone == "exited" and message.startswith("&&&&") and self._cut_off:
            command = message.partition(" # ")[2]
            is_another_command = command not in ("", build.stated.command) and "***" not in build.stated.command
            if "exited" in build.seen or is_another_command:
                self.interleaved = "one ends after the next has begun"
        elif milestone == "total" and self._cut_off and "total" in build.seen:
            self.interleaved = "one ends after the next has begun"
        elif milestone == "search" and "timing cache" in message and build.is_searching and not build.after_a_gap:
            self.interleaved = "a second search for tactics begins before the first has ended"

    def _next(self, milestone: str) -> OpenBuild:
        last = self.current
        self.current = OpenBuild(next(self._numbers), self.sessions.current)
        self._cut_off = not last.ended
        self.interleaved = self.interleaved or last.interleaved
        if self._is_build(last):
            self._keep(last.number, last.result_before_the_next())
            self._has_builds = True
        stated = self.current.stated
        if milestone != "launched" and last.stated.tool != "trtexec":  # the same process
            stated.version = last.stated.version
            if last.stated.tool == "onnxruntime":
                stated.tool = "onnxruntime"
        return self.current

    def _is_build(self, build: OpenBuild) -> bool:
        loads = "--loadEngine" in build.stated.command
        runs = "in_use" in build.seen or build.errs_at_run_time
        self.loads_engine |= loads or runs
        if loads and not build.seen & {"parsing", "search", "detected"}:
            return False
        if build.begun or ("launched" in build.seen and "exited" not in build.seen):
            return True
        # A few lines of TensorRT's are worth explaining when they are all that there is.
        return not self._has_builds and bool(build.seen & {"builder", "launched"} or (build.recognised and not runs))

    def open_build(self, silence: float) -> list[tuple[int, LoggedBuild]]:
        return [(self.current.number, self.current.result(silence))] if self._is_build(self.current) else []


def _trouble_in(message: str, severity: str, in_a_build: bool, falls_back: bool) -> str:
    """onnxruntime `falls_back` to another provider for the nodes that the parser rejects."""
    if severity != UNMARKED and milestones.REJECTED.match(message):
        return "rejected" if in_a_build or message.startswith("Unrecognized") else ""
    if milestones.UNPARSED.search(message):
        named = in_a_build or "onnx" in message.lower()
        return "refused" if falls_back else "fatal" if named and (severity != UNMARKED or "rror" in message) else ""
    if milestones.FATAL.search(message) and (in_a_build or "TensorRT" in message or "Invalid Engine" in message):
        return "fatal"
    return "refused" if severity == "E" and milestones.ABOUT_A_TACTIC.search(message) else ""
