"""Waiting in short steps, because on Windows a long wait does not hear Ctrl-C."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

_STEP_SECONDS = 0.05


def wait_for_any(
    futures: Collection[Future[Any]], seconds: float = math.inf, *, unless: Callable[[], bool] = lambda: False
) -> bool:
    """Whether one has ended. False after `seconds`, or as soon as `unless()` holds."""
    until = time.monotonic() + seconds
    while futures and not any(future.done() for future in futures):
        if (left := until - time.monotonic()) <= 0 or unless():
            return False
        wait(futures, min(left, _STEP_SECONDS), FIRST_COMPLETED)
    return bool(futures)
