"""TensorRT's runtime API as 8.6 and 10 differ in it, over host memory. A plan is an ONNX file."""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import onnx

from tests.support import run_chain

LOW, HIGH = (1, 5), (4, 8)  # the first axis, in each of two profiles


def array_at(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class HostCuda:
    stream = 0
    current = staticmethod(contextlib.nullcontext)

    def __init__(self):
        self.blocks, self.downloads = {}, 0

    def allocate(self, size):
        block = np.empty(size, np.uint8)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        del self.blocks[address]

    def upload(self, device, host, size):
        ctypes.memmove(device, host, size)

    def download(self, host, device, size):
        self.downloads += 1
        ctypes.memmove(host, device, size)

    def wait(self):
        pass


class Engine:
    """Also its own context. Every dynamic first axis has the same length."""

    num_optimization_profiles, active_optimization_profile = 2, 0

    def __init__(self, plan, major):
        self._model = onnx.load_from_string(plan)
        self._inputs = [it.name for it in self._model.graph.input]
        self._types = {it.name: it.type.tensor_type for it in (*self._model.graph.input, *self._model.graph.output)}
        self._major, self._addresses, self._rows = major, {}, None
        self.num_io_tensors = len(self._types)
        setattr(self, "device_memory_size_v2" if major >= 10 else "device_memory_size", 1000)

    def create_execution_context(self):
        own = ("set_optimization_profile_async", "set_input_shape", "set_tensor_address", "execute_async_v3")
        self._context = SimpleNamespace(active_optimization_profile=0, **{it: getattr(self, it) for it in own})
        self._context.get_tensor_shape = self._shape
        return self._context

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_mode(self, name):
        return "in" if name in self._inputs else "out"

    def _dtype(self, name):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self._types[name].elem_type)
        return np.dtype(np.int32) if dtype == np.int64 and self._major < 10 else dtype

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=self._dtype(name).name.upper().replace("FLOAT32", "FLOAT"))

    def get_tensor_format(self, name):
        return "linear"

    def get_tensor_location(self, name):
        return "device"

    def is_shape_inference_io(self, name):
        return False

    def get_tensor_shape(self, name):
        return [dim.dim_value or -1 for dim in self._types[name].shape.dim]

    def get_tensor_profile_shape(self, name, profile):
        return [[rows, *self.get_tensor_shape(name)[1:]] for rows in (LOW[profile], LOW[profile], HIGH[profile])]

    def set_optimization_profile_async(self, profile, stream):
        self._context.active_optimization_profile = profile

    def set_input_shape(self, name, shape):
        profile, self._rows = self._context.active_optimization_profile, shape[0]
        return LOW[profile] <= shape[0] <= HIGH[profile]

    def _shape(self, name):
        return [self._rows if dim < 0 else dim for dim in self.get_tensor_shape(name)]

    def set_tensor_address(self, name, address):
        self._addresses[name] = address

    def execute_async_v3(self, stream):
        bound = {name: array_at(self._addresses[name], self._shape(name), self._dtype(name)) for name in self._types}
        widened = {it: bound[it].astype(np.int64) if bound[it].dtype == np.int32 else bound[it] for it in self._inputs}
        for name, array in run_chain([self._model], widened).items():
            bound[name][...] = array
        return True


def tensorrt(major):
    return SimpleNamespace(
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda plan: Engine(plan, major)),
        TensorIOMode=SimpleNamespace(INPUT="in"),
        TensorLocation=SimpleNamespace(HOST="host"),
        TensorFormat=SimpleNamespace(LINEAR="linear"),
    )
