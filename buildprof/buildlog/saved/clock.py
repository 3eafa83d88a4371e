"""Seconds into a build, from stamps that count whole seconds, in local time, on dates that may not exist."""

from __future__ import annotations

import datetime
import re

BORROWED = "~"  # before a stamp of Docker's or a CI system's, which serves only until TensorRT's own appear
_DAY = 86400
_LONGEST_SILENCE = 30 * _DAY  # a longer leap is a board that started in 1970 and has learnt the date
_OUT_OF_ORDER = 600  # stdout and stderr overtake each other; a larger step back is a clock that was set
_NUMBERS = re.compile(r"\d+")
Date = tuple[int, int, int]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self.stamped = False
        self.stamp = ""
        self._date: Date = (0, 0, 0)
        self._time = 0.0
        self.elapsed = 0.0  # by the stamps alone
        self._whole_seconds = True
        self._borrowed: bool | None = None

    def read(self, stamp: str) -> None:
        self.stamp = stamp
        borrowed = stamp.startswith(BORROWED)
        if borrowed and self._borrowed is False:
            return
        date, time = _parse(stamp)
        self._whole_seconds = "." not in stamp and "," not in stamp
        step = self._step_to(date, time) if borrowed == self._borrowed else 0.0
        if not -_OUT_OF_ORDER < step < 0:
            self._date, self._time, self._borrowed = date, time, borrowed
            self.stamped |= not borrowed or step > 0
            self.elapsed += step if 0 < step < _LONGEST_SILENCE else 0.0
            self.now = max(self.now, self.elapsed)

    def refine(self, at: float) -> None:
        """Take a time that follows from a duration which the log states, as far as the stamps allow it."""
        # A stamp that was added on a line's arrival is late if the line was held in a buffer.
        if not self.stamped or self._borrowed or ":" not in self.stamp:
            self.now = max(self.now, at)
        elif self._whole_seconds:
            self.now = max(self.now, min(at, self.elapsed + 0.999))

    def reach(self, at: float) -> None:
        """Add time that passed before the first stamp."""
        self.now = self.elapsed = max(self.elapsed, at)

    def _step_to(self, date: Date, time: float) -> float:
        step = time - self._time
        past_midnight = step < -_DAY / 2
        if date == self._date:
            return step + _DAY if past_midnight else step
        if date[2] == 1 and self._date[2] >= 28 and past_midnight:  # some loggers count months from 0
            return step + _DAY
        try:
            days = (datetime.date(*date) - datetime.date(*self._date)).days
        except ValueError:
            days = date[2] - self._date[2] if date[:2] == self._date[:2] else 1
        return step + _DAY * days


def _parse(stamp: str) -> tuple[Date, float]:
    if ":" not in stamp:  # the worker's own log
        return (0, 0, 0), float(stamp)
    numbers = _NUMBERS.findall(stamp)
    first, second, third, hours, minutes, seconds = map(int, numbers[:6])
    fraction = float(f"0.{numbers[6]}") if len(numbers) > 6 else 0.0
    date = (third, first, second) if "/" in stamp else (first, second, third)
    return date, hours * 3600 + minutes * 60 + seconds + fraction
