"""Telling a log's builds apart."""

from __future__ import annotations

import collections
import re

from buildprof.records.logs import LoggedBuild

from .. import grammar
from .builds import OpenBuild
from .prefixes import LONGEST_MESSAGE, UNMARKED, split_line
from .statements import STATEMENT

MOST_BUILDS = 1000
_MILESTONE = grammar.any_of(
    launched=r"&&&& RUNNING |RUNNING \| Command: ",
    exited=r"&&&& (?:PASSED|FAILED) |PASSED \| Runtime: |FAILED \| Runtime: ",
    builder=r"\[MemUsage(?:Change\] Init|Snapshot\] Begin constructing) builder kernel",
    parsing=r"Start parsing network model|Input filename: |Adding network input: |start Parsing the model",
    parsed=r"Finish(?:ed)? parsing network model",
    graph=r"Original: \d+ layers|Graph optimization time|\[MemUsageSnapshot\] Builder begin",
    configured=r"Building engine with configuration",
    search=r"Local timing cache in|Global timing cache in|Timing cache disabled|--+ Layers [Rr]unning on GPU",
    timing=rf"{grammar.RUNNER}|Constructing optimization profile|==+ Computing costs",
    calibrating=r"Starting Calibration",
    detected=r"Detected \d+ inputs and",
    generated=r"Engine generation completed",
    measured=r"\[MemUsageStats\] Peak memory usage of TRT",
    total=r"Engine built in |Finished engine building in |TensorRT engine build for ",
    in_use=r"Loaded engine size|Starting inference|Serialized \d+ timing cache entries"
    r"|\[MemUsage(?:Snapshot\] Builder end|Change\] TensorRT-managed allocation in building engine)",
)
# Most of a verbose log is of use to the tracker alone, and takes the shortest way there.
_PLAIN = ("Tactic Name: ", grammar.FORMATS, "Searching ", "Registering ", "Parsing node", grammar.CHOSEN, "Running: ")
_ROUTINE = (grammar.RUNNER, "=============== Computing", *_PLAIN)
_NOTABLE = re.compile(f"{_MILESTONE.pattern}|{STATEMENT.pattern}|Skipping tactic|UNSUPPORTED|Some tactics", re.ASCII)
_ALARM = re.compile(r"rror|Killed|Assertion|fault|dumped|Aborted|terminate|bad_alloc|137|memory")
_FATAL = re.compile(
    r"buildSerializedNetwork|buildEngineWithConfig|Could not find any implementation|While parsing node"
    r"|Failed to parse|Could not parse ONNX|Engine (?:set up|creation) failed|Engine could not be created"
    r"|Invalid Engine|Network validation failed|(?:could not build|failed to create) engine"
)


class LogReader:
    def __init__(self) -> None:
        self.current = OpenBuild()
        self.count = 0  # of the builds before the current one, of which only the latest are kept
        self.loads_engine = False
        self._builds: collections.deque[LoggedBuild] = collections.deque(maxlen=MOST_BUILDS - 1)

    def read(self, lines: list[str]) -> None:
        build, prefix, stamp, severity = self.current, "", "", ""
        for line in lines:
            if prefix and line.startswith(prefix) and len(line) < LONGEST_MESSAGE:
                message = line[len(prefix) :].strip(" \t")
                if build.under_way and message.startswith(_PLAIN):  # the same prefix: the clock has not moved
                    build.tracker.feed(build.clock.now, severity, message)
                    continue
            elif line:
                stamp, severity, message, prefix = split_line(line)
                if severity != "V" or not (
                    stamp == "" or "[TRT]" in prefix
                ):  # trtexec's own prefix is part of TensorRT's
                    prefix = ""
            else:
                continue
            if severity == "V" and build.under_way and (message.startswith(_ROUTINE) or not _NOTABLE.match(message)):
                build.feed_routine(stamp, severity, message)
            else:
                build = self._read_notable(line, stamp, severity, message)

    def read_unfinished(self, line: str) -> None:
        """A last line with no line end may hold half a layer's name."""
        stamp, severity, message, _ = split_line(line)
        halved = message.startswith((grammar.RUNNER, "=====")) and not grammar.split_runner(message)[1]
        self._read_notable(line, stamp, severity, "" if halved else message)

    def _read_notable(self, line: str, stamp: str, severity: str, message: str) -> OpenBuild:
        build, match = self.current, _MILESTONE.match(message)
        milestone = (match.lastgroup or "") if match else ""
        if severity == UNMARKED and not _ALARM.search(message):
            severity = "I"
        if (severity in "EF" or (severity == UNMARKED and "Error" in message)) and _FATAL.search(message):
            milestone = "fatal"
        elif severity == "E" and "Skipping tactic" in message:
            milestone = "refused"
        if milestone and build.is_over_at(milestone):
            build = self._next(same_process=milestone != "launched")
        if build.stated.tool == "python" and ":onnxruntime:" in line[:200]:
            build.stated.tool = "onnxruntime"
        build.feed(stamp, severity, message, milestone)
        return build

    def _next(self, *, same_process: bool) -> OpenBuild:
        last, self.current = self.current, OpenBuild()
        if self._is_build(last):
            self._builds.append(last.result())
            self.count += 1
        if same_process and last.stated.tool != "trtexec":
            self.current.stated.version = last.stated.version
        return self.current

    def _is_build(self, build: OpenBuild) -> bool:
        loads = "--loadEngine" in build.stated.command
        self.loads_engine |= loads or "in_use" in build.seen
        if loads and not build.seen & {"parsing", "search", "detected"}:
            return False
        return (
            build.begun
            or (not self.count and bool(build.seen & {"builder", "launched"}))
            or ("launched" in build.seen and "exited" not in build.seen)
        )

    def builds(self, silence: float = 0.0) -> list[LoggedBuild]:
        return [*self._builds, *([self.current.result(silence)] if self._is_build(self.current) else [])]
