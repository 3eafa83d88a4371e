"""Telling a log's builds apart."""

from __future__ import annotations

import collections
import re

from buildprof.records.logs import LoggedBuild

from .. import grammar
from .builds import OpenBuild
from .prefixes import UNMARKED, split_line

MOST_BUILDS = 1000
_MILESTONE = re.compile(
    r"(?P<launched>&&&& RUNNING |RUNNING \| Command: )"
    r"|(?P<exited>&&&& (?:PASSED|FAILED) |(?:PASSED|FAILED) \| Runtime: )"
    r"|(?P<builder>\[MemUsageChange\] Init builder kernel|\[MemUsageSnapshot\] Begin constructing builder)"
    r"|(?P<parsing>Start parsing network model|Input filename: |Adding network input: |start Parsing the model)"
    r"|(?P<parsed>Finish(?:ed)? parsing network model)"
    r"|(?P<graph>Original: \d+ layers|Graph optimization time|\[MemUsageSnapshot\] Builder begin)"
    r"|(?P<configured>Building engine with configuration)"
    r"|(?P<search>(?:Local|Global) timing cache in use|Timing cache disabled|-+ Layers [Rr]unning on GPU)"
    r"|(?P<timing>-+ Timing Runner: |Constructing optimization profile|=+ Computing costs)"
    r"|(?P<calibrating>Starting Calibration)"
    r"|(?P<detected>Detected \d+ inputs and)"
    r"|(?P<generated>Engine generation completed)"
    r"|(?P<measured>\[MemUsageStats\] Peak memory usage of TRT)"
    r"|(?P<total>Engine built in |Finished engine building in |TensorRT engine build for )"
    r"|(?P<in_use>Loaded engine size|Starting inference|Serialized \d+ timing cache entries"
    r"|\[MemUsageSnapshot\] Builder end"
    r"|\[MemUsageChange\] TensorRT-managed allocation in building engine)"
)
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

    def read(self, lines: list[str], *, cut_off: bool = False) -> None:
        build = self.current
        for line in lines:
            if not line:
                continue
            stamp, severity, message = split_line(line)
            if message.startswith(("Tactic Name: ", "Tactic: ")) and " Time: " in message and not build.closed:
                if stamp:  # most of a verbose log, so it takes the shortest way
                    build.clock.read(stamp)
                build.tracker.feed(build.clock.now, severity, message)
                continue
            match = _MILESTONE.match(message)
            milestone = (match.lastgroup or "") if match else ""
            if severity in "EF-" and _FATAL.search(message) and (severity != UNMARKED or "Error" in message):
                milestone = "fatal"
            if cut_off and milestone == "timing" and not grammar.split_runner(message)[1]:
                message = ""  # half a layer's name
            if (milestone and build.is_over_at(milestone) and not (milestone == "fatal" and build.ending)) or (
                severity == "E" and build.closed and build.finished and "Skipping tactic" in message
            ):
                build = self._next(same_process=milestone != "launched")
            if build.stated.tool == "python" and severity != "V" and ":onnxruntime:" in line[:200]:
                build.stated.tool = "onnxruntime"
            build.feed(stamp, severity, message, milestone)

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
