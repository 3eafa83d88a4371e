from __future__ import annotations

from typing import Any

from .channel import Message
from .stamped_log import StampedLog


def inspect_engine(trt: Any, logger: Any, log: StampedLog, request: Message) -> Message:
    raise NotImplementedError
