"""Failures that no change to the model would cure: the GPU, its driver, or a file that cannot be read."""

from __future__ import annotations

import re

from buildprof.schema.findings import Finding
from buildprof.schema.logs import Stated

_SM = re.compile(r"SM:? (?:0x(?P<major>[0-9a-fA-F]{1,2})0(?P<minor>\d)\b|(?P<number>\d{2,3})\b)")
# From TensorRT's release notes.
_SUPPORTED_BY = (
    (range(30, 60), "Install TensorRT 8.5, the last that supports Kepler and Maxwell GPUs"),
    (range(60, 70), "Install TensorRT 8.6, or use a newer GPU: TensorRT 10 dropped Pascal GPUs"),
    (range(70, 75), "Install TensorRT 10.4, the last that supports Volta GPUs"),
    (range(75, 91), "Install TensorRT 8.5 or later, built for CUDA 11.8 or later"),
    ((100, 120), "Install TensorRT 10.8 or later, built for CUDA 12.8 or later"),
    (range(101, 130), "Blackwell GPUs need TensorRT 10.8 or later, and this one came later: install the latest"),
)
_PATH = re.compile(r"(?:regular file|open file|from file|external file):? ?(.+?)[.!]?$")


def fault_outside_the_model(stated: Stated) -> Finding | None:
    signs = stated.signs
    if sign := signs.get("unsupported_gpu"):
        return Finding("gpu_unsupported", _unsupported_gpu(stated, sign), "error")
    if sign := signs.get("no_cuda"):
        message = (
            f"TensorRT cannot use the GPU: {sign.rstrip('.')}. The model is not at fault. Check that nvidia-smi shows "
            "the GPU (in Docker, give --gpus all), and a CUDA version no older than the one this TensorRT is built for."
        )
        return Finding("gpu_unavailable", message, "error")
    if stated.tool != "onnxruntime" and (message := _unreadable_file(stated)):
        return Finding("model_unreadable", message, "error")
    return None


def _unsupported_gpu(stated: Stated, sign: str) -> str:
    found = _SM.search(sign)
    sm = int(found["number"] or f"{int(found['major'], 16)}{found['minor']}") if found else stated.sm
    known = (advice for numbers, advice in _SUPPORTED_BY if sm in numbers)
    advice = next(known, "Install a version whose support matrix lists it: for a new GPU, the latest")
    if stated.rtx:
        advice = f"TensorRT-RTX is for RTX GPUs, so update it, or use classic TensorRT. {advice}"
    product = "TensorRT-RTX" if stated.rtx else "TensorRT"
    builder = f"{product} {stated.version}" if stated.version else "This TensorRT"
    return f"{builder} does not support this GPU{f' (SM {sm})' if sm else ''}. The model is not at fault. {advice}."


def _unreadable_file(stated: Stated) -> str:
    def file_in(sign: str) -> str:
        path = _PATH.search(stated.signs[sign])
        return path[1] if path else stated.model or "that it was given"

    if "missing_weights" in stated.signs:
        return (
            f"TensorRT cannot read the model's weights from {file_in('missing_weights')}. Keep that file beside the "
            ".onnx file. In Python, call parser.parse_from_file(PATH): parser.parse(BYTES) looks in the current folder."
        )
    if "missing_model" in stated.signs:
        return (
            f"TensorRT cannot find or open the file {file_in('missing_model')}. Check the path: a relative one starts "
            "at the folder in which the build ran, and a container sees only what is mounted."
        )
    if "damaged_model" in stated.signs:
        return (
            f"TensorRT cannot read the file {file_in('damaged_model')} as ONNX. Check its path and its size: it may "
            "be cut short, a Git LFS pointer or another format. Download or export it again."
        )
    return ""
