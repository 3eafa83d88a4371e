"""Building an engine so that it can be given other weights, and the job of giving them to a copy of it."""

from __future__ import annotations

import ctypes
import math
import os
from typing import Any

from .channel import Message
from .locking import write_whole
from .network import member
from .stamped_log import StampedLog

_TYPE_NAMES = {"bfloat16": "BF16", "float8_e4m3fn": "FP8", "float4_e2m1fn": "FP4", "float8_e8m0fnu": "E8M0"}


def _read_weight(weight: Message, spare: bytearray | None) -> bytearray:
    """Into `spare`, if that has its size: fresh memory costs more than the reading does."""
    data = spare if spare is not None and len(spare) == weight["bytes"] else bytearray(weight["bytes"])
    with open(weight["file"], "rb") as file:
        file.seek(weight["offset"])
        if file.readinto(data) != len(data):
            raise OSError(f"{weight['file']} is cut short")
    return data


def mark_refittable(trt: Any, network: Any, config: Any, log: StampedLog, refittable: Message | None) -> str:
    """From 10.2 on, only the weights that will change, so that TensorRT may fold the rest. Gives any problem."""
    if not (refittable and refittable["weights"] and hasattr(network, "mark_weights_refittable")):
        return ""
    config.clear_flag(trt.BuilderFlag.REFIT)
    config.set_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)
    with log.held_back():  # each unknown name is logged as an error
        unknown = [name for name in refittable["weights"] if not network.mark_weights_refittable(name)]
    if unknown and refittable["placeholders"]:
        return f"It could not be refitted: TensorRT's parser folded the weight '{unknown[0]}' away."
    return ""


class Refits:
    """The engine stays loaded for a next twin that sets the same weights, and so can inherit none from the last."""

    def __init__(self, trt: Any, logger: Any, log: StampedLog) -> None:
        self._trt, self._logger, self._log = trt, logger, log
        self._runtime: Any = None  # it must outlive its engine
        self._engine: Any = None
        self._loaded_for: object = None
        self._buffers: dict[str, bytearray] = {}  # by weight

    def refit(self, request: Message) -> Message:
        log = self._log
        with log.phase("Refitting"):
            self._load(request["base"], {weight["name"] for weight in request["weights"]})
            if self._engine is None:
                problem = "the engine does not load"
            elif not (problem := _refit(self._trt, self._logger, self._engine, request, self._buffers)):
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
        self._buffers.clear()


def _refit(trt: Any, logger: Any, engine: Any, request: Message, buffers: dict[str, bytearray]) -> str:
    refitter, held = trt.Refitter(engine, logger), []
    refittable, weights = set(refitter.get_all_weights()), request["weights"]
    if folded := [weight["name"] for weight in weights if weight["name"] not in refittable]:
        return f"TensorRT folded the weight '{folded[0]}' away"
    constants = {constant["name"]: constant for constant in request["constants"]}
    while weights:
        for weight in weights:
            data = buffers[weight["name"]] = _read_weight(weight, buffers.get(weight["name"]))
            held.append(_as_parsed(trt, weight, data))  # TensorRT keeps only a pointer
            if not refitter.set_named_weights(weight["name"], _as_weights(trt, weight, held[-1])):
                return f"TensorRT refused the weight '{weight['name']}'"
        weights = [constants.pop(name) for name in refitter.get_missing_weights() if name in constants]
    if missing := refitter.get_missing_weights():
        return f"TensorRT also needs {', '.join(name or 'a weight that has no name' for name in missing[:3])}"
    return "" if refitter.refit_cuda_engine() else "TensorRT refused the weights"


def _as_parsed(trt: Any, weight: Message, data: bytearray) -> Any:
    """An array of the type that the parser made of it, or the bytes of a type that numpy lacks."""
    import numpy as np

    dtype = weight["dtype"]
    if dtype == "float64":
        return np.clip(np.frombuffer(data, dtype), np.finfo("float32").min, np.finfo("float32").max).astype("float32")
    if dtype == "int64" and not hasattr(trt.DataType, "INT64"):
        return np.clip(np.frombuffer(data, dtype), -(1 << 31), (1 << 31) - 1).astype("int32")
    return np.frombuffer(data, dtype) if dtype in ("float32", "float16", "int8", "int32", "int64", "bool") else data


def _as_weights(trt: Any, weight: Message, data: Any) -> Any:
    if not isinstance(data, bytearray):
        return trt.Weights(data)
    # Types that numpy lacks came with TensorRT 10, and so did this constructor.
    address = ctypes.addressof(ctypes.c_char.from_buffer(data))
    kind = member(trt, "DataType", _TYPE_NAMES.get(weight["dtype"]) or weight["dtype"])
    return trt.Weights(kind, address, math.prod(weight["shape"]))
