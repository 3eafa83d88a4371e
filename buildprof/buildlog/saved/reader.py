"""Reading a log's lines into builds, with those of different services or ranks kept apart."""

from __future__ import annotations

import collections
import itertools
import re

from buildprof.schema.logs import LoggedBuild, ProviderSession

from .. import grammar
from .milestones import MILESTONE, PLAIN, ROUTINE, WATCH_ENDED
from .open_build import OpenBuild
from .prefixes import LONGEST_MESSAGE, LineSplitter
from .provider import PROVIDER_LINE
from .sequence import BuildSequence
from .statements import STATEMENT

MOST_BUILDS = 1000
_MOST_SOURCES = 64
_LOOK_AHEAD = 20_000  # lines
_RENAMES_OF_A_COUNTER = 8
_NOTABLE = re.compile(
    f"{MILESTONE.pattern}|{STATEMENT.pattern}|{PROVIDER_LINE.pattern}|Skipping tactic|UNSUPPORTED|Some tactics",
    re.ASCII,
)
_NUMBERS = re.compile(r"\d+")


class LogReader:
    def __init__(self) -> None:
        self.count = 0  # of the builds that have ended, of which only the latest are kept
        self._builds: collections.deque[tuple[int, LoggedBuild]] = collections.deque(maxlen=MOST_BUILDS - 1)
        self._numbers = itertools.count()
        self._splitter = LineSplitter()
        self._active = BuildSequence(self._keep, self._numbers)
        self._sequences = [self._active]
        self._renames = 0

    @property
    def current(self) -> OpenBuild:
        """The build of the latest writer that has one."""
        return next((it for it in (self._active, *self._sequences) if it.current.recognised), self._active).current

    @property
    def watched(self) -> bool:
        return self._splitter.watched

    @property
    def has_sources(self) -> bool:
        """Then the lines are told apart best when they are read in large batches."""
        return bool(self._active.source)

    @property
    def loads_engine(self) -> bool:
        return any(it.loads_engine for it in self._sequences)

    @property
    def interleaved(self) -> str:
        """Why the lines seem to come from builds that ran at once and cannot be told apart; or nothing."""
        return next(filter(None, (it.interleaved or it.current.interleaved for it in self._sequences)), "")

    @property
    def sessions(self) -> list[ProviderSession]:
        return [session for it in self._sequences for session in (*it.sessions.ended, it.sessions.current)]

    def read(self, lines: list[str]) -> None:
        splitter, build, prefix, stamp, severity = self._splitter, self._active.current, "", "", ""
        for index, line in enumerate(lines):
            if prefix and line.startswith(prefix) and len(line) < LONGEST_MESSAGE:
                message = line[len(prefix) :].strip(" \t")
                if build.under_way and message.startswith(PLAIN):  # the same prefix: the clock has not moved
                    build.tracker.feed(build.clock.now, severity, message)
                    continue
            elif line:
                stamp, severity, message, prefix = splitter.split(line)
                if severity != "V" or not (stamp == "" or "[TRT]" in prefix):  # trtexec's prefix is part of TensorRT's
                    prefix = ""
                if splitter.source and splitter.source != self._active.source:
                    build = self._turn_to(splitter.source, lines, index).current
            else:
                continue
            if severity == "V" and build.under_way and (message.startswith(ROUTINE) or not _NOTABLE.match(message)):
                build.feed_routine(stamp, severity, message)
            elif message.startswith(WATCH_ENDED):
                for sequence in self._sequences:
                    sequence.read(line, stamp, severity, message)
            else:
                build = self._active.read(line, stamp, severity, message)

    def read_unfinished(self, line: str) -> None:
        """A last line with no line end may hold half a layer's name."""
        message = LineSplitter().split(line)[2]
        is_cut_short = message.startswith((grammar.RUNNER, "=====")) and not grammar.split_runner(message)[1]
        self.read([line[: line.rindex(message)] if is_cut_short else line])

    def _turn_to(self, source: str, lines: list[str], index: int) -> BuildSequence:
        """A new name in the frame is another writer if the old name comes back. Otherwise it may be a line number."""
        if known := next((it for it in self._sequences if it.source == source), None):
            self._active = known
        elif len(self._sequences) < _MOST_SOURCES and self._is_another(source, lines, index):
            self._active = BuildSequence(self._keep, self._numbers)
            self._active.source = source
            self._sequences.append(self._active)
        elif self._splitter.sure and len(self._sequences) == 1:
            self._active.source = source
            self._renames += 1
        return self._active

    def _is_another(self, source: str, lines: list[str], index: int) -> bool:
        old = self._active.source
        if not old or self._renames > _RENAMES_OF_A_COUNTER:
            return False
        if not self._splitter.sure:  # such as a database's line; or one with no frame, whose first words look like one
            return _NUMBERS.sub("", source) != _NUMBERS.sub("", old) and self._is_named_again(source, lines, index)
        return len(self._sequences) > 1 or self._is_named_again(old, lines, index)

    @staticmethod
    def _is_named_again(source: str, lines: list[str], index: int) -> bool:
        ahead = LineSplitter()
        for number, line in enumerate(lines[max(0, index - 1) : index + _LOOK_AHEAD], max(0, index - 1)):
            ahead.split(line)
            if number > index and ahead.source == source:
                return True
        return False

    def _keep(self, number: int, build: LoggedBuild) -> None:
        self._builds.append((number, build))
        self.count += 1

    def builds(self, silence: float = 0.0) -> list[LoggedBuild]:
        """In the order of their starts."""
        found = [*self._builds, *(build for it in self._sequences for build in it.open_build(silence))]
        return [build for _, build in sorted(found, key=lambda it: it[0])]
