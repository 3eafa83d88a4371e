"""Reading a command of DriveWorks' tensorRT_optimization."""

from __future__ import annotations

import os
from functools import partial

from ..arguments import arguments_of, required, unknown_flag
from ..command import FlagResult, Reading, choose, other_format, whole_number
from ..paths import locate
from . import configs

_SETTINGS = {"--half2": "fp16", "--int8": "int8", "--refitting": "refit"}
_DLA_SWITCHES = {"--useDLA": "DLA core 0, with GPU fallback", "--useSafeDLA": "DLA core 0 alone"}
_SWITCHES = (*_SETTINGS, *_DLA_SWITCHES, "--useGraph")
_CONFIGS = {
    "--precisionConfig": configs.read_precisions,
    "--dlaLayerConfig": configs.read_dla_layers,
    "--pluginConfig": configs.read_plugins,
}
_IRRELEVANT = {
    "--verbose": "only affects what is printed; buildprof always keeps the verbose log",
    "--help": "only affects what is printed",
    "--explicitBatch": "always on for an ONNX model",
    **dict.fromkeys(("--inputBlobs", "--inputDims", "--outputBlobs", "--outBlobs"), "ignored for an ONNX model"),
}
_OTHER_FORMATS = {"--uffFile": "UFF", "--prototxt": "Caffe", "--caffemodel": "Caffe"}
_KNOWN = {
    *(*_SWITCHES, *_CONFIGS, *_IRRELEVANT, *_OTHER_FORMATS, "--modelType", "--onnxFile", "--out", "--batchSize"),
    *("--calib", "--workspaceSize", "--cudaDevice", "--iterations", "--testFile", "--zeroWeight"),
}
_TRUTHS = {"1": True, "0": False, "true": True, "false": False}


def read_driveworks(reading: Reading) -> None:
    reading.engine, reading.test_run["iterations"] = "optimized.bin", 10
    on: set[str] = set()
    for flag, value in arguments_of(reading, _KNOWN, ()):
        reading.take(flag, value, partial(_read, reading, on, flag, value))
    _settle_dla(reading, on)
    message = (
        "The result is a plain TensorRT plan. dwDNN may need the tool's own file: for that, run tensorRT_optimization "
        "with DriveWorks' TensorRT, on the ONNX file that diagnose delivers."
    )
    reading.report("plain_plan", message, "note")
    configs.enable_layer_precisions(reading)


def _read(reading: Reading, on: set[str], flag: str, value: str | None) -> FlagResult:
    flag = "--onnxFile" if flag == "--onxxFile" else flag  # as NVIDIA's manual misspells it
    if flag not in _KNOWN:
        return unknown_flag(flag, "tensorRT_optimization", _KNOWN)
    if flag in _OTHER_FORMATS:
        raise other_format(_OTHER_FORMATS[flag])
    if flag in _IRRELEVANT:
        return "irrelevant", _IRRELEVANT[flag]
    if flag == "--zeroWeight":
        return "unsupported", "The engine keeps the model's weights, which refitting can replace."
    if flag not in _SWITCHES:
        return _valued(reading, flag, required(value))
    wanted = choose(value or "1", _TRUTHS)
    if flag == "--useGraph":
        reading.test_run["cuda_graph"] = wanted
        return "the test run uses a CUDA graph" if wanted else "the test run uses no CUDA graph"
    if flag in _DLA_SWITCHES:
        if not wanted:
            return "no DLA"
        on.add(flag)
        return _DLA_SWITCHES[flag]
    reading.set(**{_SETTINGS[flag]: wanted})
    return None


def _valued(reading: Reading, flag: str, value: str) -> str | None:
    if flag == "--modelType":
        kind = choose(value, {"onnx": "ONNX", "onxx": "ONNX", "uff": "UFF", "caffe": "Caffe"})
        if kind != "ONNX":
            raise other_format(kind)
        return "an ONNX model"
    if flag == "--onnxFile":
        reading.onnx = value
        return "the model"
    if flag == "--out":
        reading.engine = value
        return "where the engine goes"
    if flag == "--batchSize":
        reading.batch_size = whole_number(value, 1)
        return "the size of each input's first dimension, where that is dynamic"
    if flag == "--cudaDevice":
        reading.device = whole_number(value, 0)
        return f"GPU {value}"
    if flag == "--iterations":
        reading.test_run["iterations"] = whole_number(value, 0) or None
        return "the length of the test run"
    if flag == "--testFile":
        reading.test_run["test_file"] = value
        return "inputs and expected outputs for the test run"
    if flag == "--calib":
        reading.set(calibration_cache=value)
    elif flag == "--workspaceSize":
        reading.set_pool("WORKSPACE", whole_number(value, 0) << 20, f"{flag}={value}", "It is in MiB.")
    elif os.path.exists(path := locate(value, reading.folder)):
        return _CONFIGS[flag](reading, path)
    else:
        message = f"{flag}: {value} does not exist here, so its settings are left out. Check the path."
        reading.report("config_missing", message, "error")
        return "the file is missing"
    return None


def _settle_dla(reading: Reading, on: set[str]) -> None:
    safe = "--useSafeDLA" in on
    if safe or not on:
        reading.drop(["layer_devices"], "--dlaLayerConfig needs --useDLA, and no --useSafeDLA.")
    if not on:
        return
    reading.set(dla_core=0, gpu_fallback=not safe, dla_standalone=safe)
    if not (reading.values.get("fp16") or reading.values.get("int8")):
        reading.set(fp16=True)
        reading.report("implied", "A DLA computes in FP16 or INT8, so FP16 is turned on.", "note")
    if safe:
        native = "int8:chw32" if reading.values.get("int8") else "fp16:chw16"
        reading.set(input_formats=[("*", native)], output_formats=[("*", native)])
        reading.report("implied", f"A safe DLA engine cannot reformat, so its inputs and outputs are {native}.", "note")
