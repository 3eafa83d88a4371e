"""Adding findings to a run's record."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from buildprof.util.errors import is_disk_full

from .events import Emit, Found
from .findings import Finding


@dataclass(frozen=True)
class Reporter:
    emit: Emit

    def report(self, code: str, message: str, severity: Literal["note", "warning", "error"] = "warning") -> None:
        self.emit(Found(Finding(code, message, severity)))

    @contextmanager
    def surviving_errors(self, work: str, unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """A graph that trips up an aid must not cost the user their engine."""
        try:
            yield
        except Exception as error:
            if is_disk_full(error) or isinstance(error, unless):
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(place.filename).name}:{place.lineno}"
            message = f"{work} stopped on {error!r} at {where}, and the run went on. Please report this."
            self.report("internal_error", message)
