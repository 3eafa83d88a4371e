"""A child's end of the line to buildprof: JSON requests on stdin, JSON replies on stdout.

The child ends when buildprof does, however that happens.
"""

from __future__ import annotations

import ctypes
import json
import os
import queue
import signal
import sys
import threading
import traceback
from typing import Any, Callable, Dict, Literal

Message = Dict[str, Any]
Obstacle = Literal["not_installed", "too_old", "no_gpu", "other"]
_PR_SET_PDEATHSIG = 1


class Refusal(Exception):
    """A request that cannot be met, for a reason that the user can read."""

    def __init__(self, reason: str, obstacle: Obstacle = "other") -> None:
        super().__init__(reason)
        self.obstacle = obstacle


class Channel:
    def __init__(self) -> None:
        if sys.platform == "linux":
            # Works even while native code holds the interpreter lock, which the thread below needs.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        # Libraries print to stdout, and on Windows loading one can block on a stdin that is being read.
        self._replies = os.fdopen(os.dup(1), "wb")
        self._incoming = os.fdopen(os.dup(0), "rb")
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._requests: queue.Queue[Message] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            for line in self._incoming:
                self._requests.put(json.loads(line))
        finally:
            os._exit(0)

    def serve(self, handle: Callable[[Message], Any]) -> None:
        while True:
            request = self._requests.get()
            try:
                reply = {"value": handle(request)}
            except Refusal as error:
                reply = {"error": str(error), "obstacle": error.obstacle}
            except Exception as error:
                traceback.print_exc()
                reply = {"error": f"{type(error).__name__}: {error}", "out_of_memory": isinstance(error, MemoryError)}
                reply["errno"] = error.errno if isinstance(error, OSError) else None
            self._replies.write(json.dumps(reply).encode() + b"\n")
            self._replies.flush()
