"""The job of giving a copy of an engine other weights."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from .channel import Message
from .locking import write_whole
from .network import member
from .stamped_log import StampedLog

_TYPE_NAMES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16", "float8_e4m3fn": "FP8"}


def read_weight(weight: Message) -> bytearray:
    data = bytearray(weight["bytes"])
    with open(weight["file"], "rb") as file:
        file.seek(weight["offset"])
        if file.readinto(data) != len(data):
            raise OSError(f"{weight['file']} is cut short")
    return data


class Refits:
    """The engine stays loaded for a next twin that sets the same weights, and so can inherit none from the last."""

    def __init__(self, trt: Any, logger: Any, log: StampedLog) -> None:
        self._trt, self._logger, self._log = trt, logger, log
        self._runtime: Any = None  # it must outlive its engine
        self._engine: Any = None
        self._loaded_for: object = None

    def refit(self, request: Message) -> Message:
        log = self._log
        with log.phase("Refitting"):
            self._load(request["base"], {weight["name"] for weight in request["weights"]})
            if self._engine is None:
                problem = "the engine does not load"
            elif not (problem := _refit(self._trt, self._logger, self._engine, request["weights"])):
                write_whole(request["engine"], self._engine.serialize())
        if problem:
            self.unload()
            return {"seconds": log.seconds(), "error": " ".join([f"Refitting failed: {problem}.", *log.errors[:2]])}
        return {"seconds": log.seconds()}

    def _load(self, path: str, weights: set[str]) -> None:
        if (wanted := (path, os.stat(path).st_mtime_ns, weights)) != self._loaded_for:
            self.unload()
            self._runtime = self._trt.Runtime(self._logger)
            with open(path, "rb") as file:
                self._engine = self._runtime.deserialize_cuda_engine(file.read())
            self._loaded_for = wanted

    def unload(self) -> None:
        self._engine = self._loaded_for = None


def _refit(trt: Any, logger: Any, engine: Any, weights: list[Message]) -> str:
    refitter, held = trt.Refitter(engine, logger), []
    refittable = set(refitter.get_all_weights())
    for weight in weights:
        if weight["name"] not in refittable:
            return f"TensorRT folded the weight '{weight['name']}' away"
        held.append(read_weight(weight))  # TensorRT keeps only a pointer
        if not refitter.set_named_weights(weight["name"], _as_weights(trt, weight, held[-1])):
            return f"TensorRT refused the weight '{weight['name']}'"
    if missing := refitter.get_missing_weights():
        return f"TensorRT also needs {', '.join(missing[:3])}"
    return "" if refitter.refit_cuda_engine() else "TensorRT refused the weights"


def _as_weights(trt: Any, weight: Message, data: bytearray) -> Any:
    import numpy as np

    if weight["dtype"] in ("float32", "float16", "int8"):
        return trt.Weights(np.frombuffer(data, weight["dtype"]))
    # Types that numpy lacks came with TensorRT 10, and so did this constructor.
    address = ctypes.addressof(ctypes.c_char.from_buffer(data))
    kind = member(trt, "DataType", _TYPE_NAMES.get(weight["dtype"]) or weight["dtype"])
    return trt.Weights(kind, address, int(np.prod(weight["shape"])))
