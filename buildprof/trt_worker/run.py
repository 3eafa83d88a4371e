"""The job of running engines. Arrays come and go in .npz files, by position, since a name may hold any character."""

from __future__ import annotations

import os
import struct
import time
import zipfile
from contextlib import closing
from typing import Any

import numpy as np
import numpy.lib.format as npy

from ..runtime.buildprof_runtime import Chain, ChainError, Cuda, Unsupported
from .channel import Message, Refusal
from .stamped_log import StampedLog

_WARM_UP_SECONDS, _TIMING_SECONDS, _FEWEST_RUNS = 0.2, 0.5, 5
_LENGTHS_IN_A_ZIP_HEADER = 26  # of the name and the extra field, which end the header


def save_arrays(path: str, arrays: dict[str, Any]) -> None:
    """The types that other packages add to numpy, such as BF16, are saved as FP32."""
    plain = (it.astype(np.float32) if it.dtype.isbuiltin == 2 else it for it in map(np.asarray, arrays.values()))
    with open(path, "wb") as file:
        np.savez(file, *plain, names=np.array(list(arrays), str))


def load_arrays(path: str) -> dict[str, Any]:
    """What `save_arrays` wrote. Each array is read straight from its place, which is far quicker than np.load."""
    arrays = {}
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            file.seek(entry.header_offset + _LENGTHS_IN_A_ZIP_HEADER)
            file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
            arrays[entry.filename] = npy.read_array(file, allow_pickle=False)
    return {name: arrays[f"arr_{index}.npy"] for index, name in enumerate(arrays["names.npy"].tolist())}


def run_engines(trt: Any, logger: Any, log: StampedLog, request: Message) -> Message:
    """Each case is a file of inputs and a file for the outputs. The first one is timed."""
    log.errors.clear()
    try:
        chain = Chain(trt, logger, log, Cuda(), request["pieces"], request["outputs"], request["cuda_graph"])
        with closing(chain):
            return _run_cases(chain, request)
    except Unsupported as reason:
        return {"unsupported": str(reason)}
    except ChainError as reason:
        raise Refusal(str(reason)) from None


def _run_cases(chain: Chain, request: Message) -> Message:
    answer: Message = {}
    for inputs, outputs in request["cases"]:
        try:
            save_arrays(outputs, chain.infer(load_arrays(inputs)))
        except Unsupported:
            raise
        except ChainError as reason:
            return {"failed": str(reason)}
        if not answer:
            _repeat(chain, _WARM_UP_SECONDS, 1)
            iterations = request["iterations"]
            times = _repeat(chain, 0, iterations) if iterations else _repeat(chain, _TIMING_SECONDS, _FEWEST_RUNS)
            answer = {"milliseconds": times, "gpu_bytes": chain.gpu_bytes, "cuda_graph": chain.uses_graph}
    return answer


def _repeat(chain: Chain, seconds: float, fewest: int) -> list[float]:
    until = time.monotonic() + seconds
    times: list[float] = []
    while len(times) < fewest or time.monotonic() < until:
        times.append(chain.milliseconds())
    return times
