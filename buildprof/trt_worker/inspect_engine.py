"""What a loaded engine, or a parsed network, says of itself."""

from __future__ import annotations

import os
from typing import Any

from .channel import Message, Refusal
from .stamped_log import StampedLog

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8e4m3fn",
    "FP4": "float4e2m1",
    "E8M0": "float8e8m0",
}


def inspect_engine(trt: Any, logger: Any, log: StampedLog, request: Message) -> Message:
    """Load the plan that starts at `offset` in the file `engine`. Host code in a plan is never allowed to run."""
    with open(request["engine"], "rb") as file:
        file.seek(request.get("offset", 0))
        plan = file.read()
    with log.writing_to(os.devnull):
        runtime = trt.Runtime(logger)
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise Refusal(" ".join(log.errors[:2]) or "TensorRT gave no reason")
        inspector = engine.create_engine_inspector()
        reply = {
            "bindings": engine_bindings(trt, engine),
            "layer_info": inspector.get_engine_information(trt.LayerInformationFormat.JSON),
            "weight_bytes": _weight_bytes(trt, engine),
        }
        del inspector, engine  # each must go before the object that made it
    return reply


def engine_bindings(trt: Any, engine: Any) -> list[Message]:
    """In the engine's order, in the form of `schema.bindings.Binding`."""
    bindings = []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        mode = "input" if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else "output"
        binding = _binding(name, mode, engine.get_tensor_dtype(name), engine.get_tensor_shape(name))
        if mode == "input" and -1 in (binding["shape"] or ()):
            profiles = (engine.get_tensor_profile_shape(name, it) for it in range(engine.num_optimization_profiles))
            ranges = (dict(zip(("min", "opt", "max"), map(_dims, points))) for points in profiles)
            binding["ranges"] = [it for it in ranges if len(it) == 3 and all(it.values())]
        bindings.append(binding)
    return bindings


def network_bindings(network: Any) -> list[Message]:
    """The bindings that an engine built from this network will have, for builders that cannot load one."""
    tensors = [
        *(("input", network.get_input(index)) for index in range(network.num_inputs)),
        *(("output", network.get_output(index)) for index in range(network.num_outputs)),
    ]
    return [_binding(tensor.name, mode, tensor.dtype, tensor.shape) for mode, tensor in tensors]


def _binding(name: str, mode: str, dtype: Any, dims: Any) -> Message:
    return {"name": name, "mode": mode, "dtype": _DTYPES.get(dtype.name, dtype.name.lower()), "shape": _dims(dims)}


def _dims(dims: Any) -> list[int] | None:
    try:
        return [max(-1, int(dims[axis])) for axis in range(len(dims))]
    except ValueError:  # an unknown rank is a length of -1
        return None


def _weight_bytes(trt: Any, engine: Any) -> int | None:
    if not hasattr(engine, "get_engine_stat"):  # before 10.14
        return None
    size = int(engine.get_engine_stat(trt.EngineStat.TOTAL_WEIGHTS_SIZE))
    return size if size >= 0 else None
