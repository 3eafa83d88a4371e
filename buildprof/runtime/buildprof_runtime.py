"""Runs the engines that manifest.json describes, as if they were one. It needs Python 3.8, TensorRT and numpy.

    chain = buildprof_runtime.load("run")
    outputs = chain.infer({"x": array})

For GPU memory of your own, use the chain as an execution context: `set_input_shape`, `set_tensor_address`,
`get_tensor_shape` and `execute_async_v3`. buildprof's checks run this very file.
"""

from __future__ import annotations

import collections
import concurrent.futures as threads
import ctypes
import functools
import importlib
import json
import math
import os
import re
import sys
import zlib
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, Callable, Dict, Iterator, Mapping, Protocol, Sequence

import numpy as np

Json = Dict[str, Any]
_NEWEST_SCHEMA = 2
_LEAVES_ITS_FOLDER = re.compile(r"^([/\\]|\w:)|(^|[/\\])\.\.([/\\]|$)")
_NO_GPU_MEMORY = re.compile(r"out of memory|OutOfMemory|oom error|MemoryAllocation|could not be allocated", re.I)


class ChainError(Exception):
    """The message names the file or the tensor that is at fault."""


class Unsupported(ChainError):
    """The engine may be sound, but it cannot be run here."""


class OutOfGpuMemory(Unsupported):
    def __init__(self) -> None:
        super().__init__("there was not enough GPU memory")


class Log(Protocol):
    errors: list[str]  # those that TensorRT has logged


def load(
    folder: str | os.PathLike[str],
    *,
    cuda_graph: bool = True,
    device: int = 0,
    plugins: Sequence[str | os.PathLike[str]] = (),
    verify: bool = True,
) -> Chain:
    """`folder` holds manifest.json. Turn `verify` off for engines that you have built again yourself."""
    built_by, pieces, outputs, unused, stamps = _read_manifest(os.fspath(folder))
    if built_by.get("plugins") and not plugins:  # a manifest may come from anyone, so it never chooses code to load
        raise ChainError(f"these engines need plugins ({', '.join(built_by['plugins'])}): name each in `plugins`")
    weight_files = list(dict.fromkeys(weight["file"] for piece in pieces for weight in piece["weights"]))
    files = [*dict.fromkeys(piece["engine"] for piece in pieces), *weight_files]
    for file in files:
        if not os.path.isfile(file):
            raise ChainError(f"{file} is missing: copy it from the run folder")
    if verify:
        with threads.ThreadPoolExecutor(4) as readers:
            list(readers.map(_verify, files, map(stamps.get, files)))
    cuda = Cuda(device)
    try:
        trt, logger = _tensorrt("tensorrt_rtx" if built_by.get("kind") == "rtx" else "tensorrt")
        for plugin in plugins:
            ctypes.CDLL(os.fspath(plugin), mode=ctypes.RTLD_GLOBAL, winmode=0)
        logger.errors.clear()
        return Chain(trt, logger, logger, cuda, pieces, outputs, cuda_graph, unused)
    except BaseException:
        cuda.close()
        raise


def _read_manifest(folder: str) -> tuple[Json, list[Json], list[str], list[str], dict[str, Json]]:
    path = os.path.join(folder, "manifest.json")

    def inside(name: str) -> str:
        if _LEAVES_ITS_FOLDER.search(name):
            raise ChainError(f"{path} names '{name}', which is outside its folder")
        return os.path.join(folder, name)

    try:
        with open(path, "rb") as file:
            manifest = json.load(file)
        if manifest.get("schema", 1) > _NEWEST_SCHEMA:
            raise ChainError(f"{path} is newer than this runtime: use the one that came with it")
        pieces = [
            {
                "engine": inside(piece["engine"]),
                "tensors": {it["name"]: it.get("tensor") or it["name"] for it in piece["inputs"] + piece["outputs"]},
                "weights": [{**it, "file": inside(it["file"])} for it in piece.get("weights", ())],
                "data_sizes": piece.get("data_sizes", ()),
            }
            for piece in manifest["pieces"]
        ]
        if not pieces:
            raise ValueError("it has no pieces")
        stamps = {inside(name): stamp for name, stamp in manifest.get("files", {}).items()}
        outputs = [it["name"] for it in manifest["outputs"]]
        return dict(manifest["builder"]), pieces, outputs, manifest.get("unused_inputs", []), stamps
    except OSError as error:
        raise ChainError(f"{path} cannot be read ({error.strerror}): name the folder that holds it") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ChainError(f"{path} is damaged ({error!r}): copy it again") from None


def stamp_of(path: str | os.PathLike[str]) -> Json:
    """Twins have equal sizes and bindings, so only its content tells one from another."""
    crc, buffer = 0, memoryview(bytearray(1 << 20))
    with open(path, "rb") as file:
        while count := file.readinto(buffer):
            crc = zlib.crc32(buffer[:count], crc)
        return {"bytes": file.tell(), "crc32": crc}


def _verify(path: str, stamp: Json | None) -> None:
    if stamp is None or (found := stamp_of(path)) == stamp:
        return
    problem = "is not the file that manifest.json describes"
    if found["bytes"] < stamp["bytes"]:
        problem = f"is cut short, or is another file ({found['bytes']} bytes of {stamp['bytes']})"
    raise ChainError(f"{path} {problem}: copy it again, or turn `verify` off if you rebuilt it")


@functools.lru_cache(maxsize=None)  # TensorRT keeps the first logger that it is given for good
def _tensorrt(module: str) -> tuple[Any, Any]:
    try:
        trt = importlib.import_module(module)
    except ImportError as error:
        raise ChainError(f"these engines need {module}, which does not load in {sys.executable} ({error})") from None
    errors: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) < 2 and len(errors) < 20:  # INTERNAL_ERROR and ERROR
                errors.append(message)

    logger = Logger()
    logger.errors = errors
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")
    return trt, logger


class Chain:
    """One engine or several, one into the next. Like an execution context, it serves one thread at a time."""

    def __init__(
        self,
        trt: Any,
        logger: Any,
        log: Log,
        cuda: Cuda,
        pieces: Sequence[Json],
        outputs: Sequence[str],
        cuda_graph: bool = False,
        unused_inputs: Sequence[str] = (),
    ) -> None:
        """`outputs` are the model's; if there are none, they are the tensors that no later engine reads."""
        self._cuda, self._wants_graph = cuda, cuda_graph
        self._slots: dict[str, Slot] = collections.defaultdict(lambda: Slot(cuda))
        self._bound_for: object = None
        self.uses_graph = self._will_capture = False
        self._unused = set(unused_inputs)
        self._shapes: dict[str, tuple[int, ...]] = {}  # this and the next are as the caller set them
        self._addresses: dict[str, int] = {}
        self._changes = {"shapes": 0, "addresses": 0}
        self._shaped_for: object = None
        with cuda.current():
            self._runtime = trt.Runtime(logger)
            paths = list(dict.fromkeys(piece["engine"] for piece in pieces))
            engines = {path: self._loaded(plan) for path, plan in _contents(paths)}
            self._stages = [Stage(trt, engines[piece["engine"]], cuda, log, piece) for piece in pieces]
            # The pieces run one after another on one stream, so one scratch buffer serves them all.
            scratch_bytes = max(1, *(stage.scratch_bytes for stage in self._stages))
            scratch = cuda.allocate(scratch_bytes)
            for stage in self._stages:
                stage.use_scratch(scratch, scratch_bytes)
        weight_bytes = sum(map(os.path.getsize, engines)) + sum(stage.weight_bytes for stage in self._stages)
        self._fixed_bytes = weight_bytes + scratch_bytes
        self.inputs: dict[str, Any] = {}  # with their types
        written: dict[str, None] = {}
        for stage in self._stages:
            self.inputs.update((name, stage.dtypes[name]) for name in stage.inputs if name not in written)
            written.update(dict.fromkeys(stage.outputs))
        read = {name for stage in self._stages for name in stage.inputs}
        self.outputs = list(outputs) or [name for name in written if name not in read]
        for name in self.outputs:
            if name not in written and name not in self.inputs:
                raise ChainError(f"no engine gives the output '{name}'")
        self._dtypes = {name: dtype for stage in self._stages for name, dtype in stage.dtypes.items()}
        self._as_shapes = {name for stage in self._stages for name in stage.shape_inputs}
        self._reads = {(it, it in stage.on_host) for stage in self._stages for it in stage.inputs if it in self.inputs}
        self._host_inputs = [it for it in self.inputs if (it, True) in self._reads]
        self._host_outputs = [
            it for stage in self._stages for it in stage.outputs if it in stage.on_host and it in self.outputs
        ]
        for stage in self._stages:
            fixed = ((name, stage.declared_shape(name)) for name in stage.inputs if name in self.inputs)
            self._shapes.update((name, shape) for name, shape in fixed if -1 not in shape)

    def _loaded(self, plan: memoryview) -> Any:
        engine = self._runtime.deserialize_cuda_engine(plan)
        # With no budget, an engine that was built to stream its weights loads them all.
        if hasattr(engine, "weight_streaming_budget_v2") and engine.streamable_weights_size > 0:
            budget = max(0, engine.get_weight_streaming_automatic_budget())  # the bindings cut it to 32 bits
            engine.weight_streaming_budget_v2 = budget
            self._wants_graph &= budget >= engine.streamable_weights_size  # streaming cannot be captured
        return engine

    @property
    def gpu_bytes(self) -> int:
        """Weights, activations and bindings."""
        return self._fixed_bytes + sum(slot.capacity for slot in self._slots.values())

    def infer(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """From numpy arrays to numpy arrays, by name."""
        arrays = {name: _as_input(name, feeds, dtype) for name, dtype in self.inputs.items()}
        shapes = [(it.shape, it.tobytes() if name in self._as_shapes else None) for name, it in arrays.items()]
        with self._on_own_stream():
            for name, array in arrays.items():
                self._slots[name].put(array)
            self._shaped_for = None
            self._run(shapes)
            self._cuda.wait()
            return {name: self._slots[name].get() for name in self.outputs}

    def get_tensor_dtype(self, name: str) -> Any:
        """As numpy has it. TensorRT 8.6 binds INT64 as INT32."""
        return self._dtypes[self._known(name)]

    def is_on_host(self, name: str) -> bool:
        """Whether its address is one in host memory, as a shape tensor's is."""
        return self._known(name) in (*self._host_inputs, *self._host_outputs)

    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        if name not in self.inputs and name not in self._unused:
            raise ChainError(f"there is no input '{name}'")
        if self._shapes.get(name) != (sizes := tuple(map(int, shape))):
            self._shapes[name] = sizes
            self._changes["shapes"] += 1
        return True

    def set_tensor_address(self, name: str, address: int | None) -> bool:
        """An empty tensor needs none. An output that has none lies in the chain's own memory until the next run."""
        if name not in self._unused and self._addresses.get(self._known(name), 0) != int(address or 0):
            self._addresses[name] = int(address or 0)
            self._changes["addresses"] += 1
        return True

    def get_tensor_address(self, name: str) -> int:
        """The one that was set, or else where the last run left that output."""
        return self._addresses.get(self._known(name)) or self._slots[name].address

    def get_tensor_shape(self, name: str) -> tuple[int, ...]:
        """For the input shapes that are set. A size that depends on the data is -1 until the chain has run."""
        if self._known(name) in self.inputs:
            return self._shape_of(name)
        if self._shaped_for != (shapes := self._shapes_now()):
            self._bound_for = self._shaped_for = None
            with self._on_own_stream():
                self._infer_shapes()
            self._shaped_for = shapes
        return self._slots[name].shape

    def execute_async_v3(self, stream: int) -> bool:
        """With new shapes or addresses it may wait for the stream, as sizes pass from one engine to the next."""
        self._check_open()
        shapes = self._shapes_now()
        with self._cuda.current(), self._cuda.on_stream(int(stream)):
            if (wanted := (shapes, self._changes["addresses"])) != self._bound_for:
                self._bound_for = self._shaped_for = None
                self._borrow_memory()
            self._run(wanted)
            self._shaped_for = shapes
            for name in filter(self._addresses.get, self._host_outputs):
                self._cuda.wait()
                data = self._slots[name].get().tobytes()
                ctypes.memmove(self._addresses[name], data, len(data))
        return True

    def _known(self, name: str) -> str:
        if name not in self.inputs and name not in self.outputs:
            raise ChainError(f"there is no input or output '{name}'")
        return name

    def _check_open(self) -> None:
        if not self._stages:
            raise ChainError("this chain is closed: load it again")

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """And in the chain's own memory."""
        self._check_open()
        with self._cuda.current():
            self._cuda.wait_for_other_streams()
            for slot in self._slots.values():
                if slot.borrowed:
                    slot.borrowed, self._bound_for = 0, None
            yield

    def _shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._shapes:
            raise ChainError(f"the input '{name}' has no shape: call set_input_shape")
        return self._shapes[name]

    def _address_of(self, name: str) -> int:
        if math.prod(self._shape_of(name)) and not self._addresses.get(name):
            raise ChainError(f"the input '{name}' has no address: call set_tensor_address")
        return self._addresses.get(name, 0)

    def _host_values(self, name: str) -> Any:
        shape, dtype = self._shape_of(name), self.inputs[name]
        data = ctypes.string_at(self._address_of(name), math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)

    def _shapes_now(self) -> object:
        return self._changes["shapes"], [self._host_values(name).tobytes() for name in self._host_inputs]

    def _borrow_memory(self) -> None:
        own = {self._slots[name].own: name for name in self.outputs if self._slots[name].own}
        for name in self.outputs:
            self._slots[name].borrowed = 0 if name in self._host_outputs else self._addresses.get(name, 0)
        for name, dtype in self.inputs.items():
            if name in self._host_inputs:
                self._slots[name].put(self._host_values(name))
                continue
            if (address := self._address_of(name)) in own:
                raise ChainError(f"'{name}' lies where '{own[address]}' is written next: give that output an address")
            self._slots[name].borrowed = address
            self._slots[name].to_be_written(self._shape_of(name), dtype, on_host=False)

    def _infer_shapes(self) -> None:
        """An engine that hands sizes on as values has to run for them. It runs on zeros."""
        givers = [at for at, stage in enumerate(self._stages) if self._as_shapes.intersection(stage.outputs)]
        to_run = self._stages[: max(givers, default=-1) + 1]
        for name, dtype in self.inputs.items():
            if name in self._host_inputs:
                self._slots[name].put(self._host_values(name))
            elif any(name in stage.inputs for stage in to_run):
                self._slots[name].put(np.zeros(self._shape_of(name), dtype))
            else:
                self._slots[name].shape, self._slots[name].dtype = self._shape_of(name), dtype
        known = True
        for stage in self._stages:
            if not (known := known and not stage.takes_data_sizes):
                for name in stage.outputs:
                    self._slots[name].shape = stage.declared_shape(name)
                continue
            known = stage.set_shapes(self._slots)
            if known and stage in to_run:
                stage.set_addresses(self._slots)
                stage.enqueue()
                self._cuda.wait()
        self._cuda.wait()

    def _run(self, wanted: object) -> None:
        if wanted == self._bound_for and self._repeatable:
            self._run_as_bound()
            return
        self._bound_for, self.uses_graph = None, False  # in case this fails half way
        self._bind_and_run()
        self._bound_for, self._will_capture = wanted, self._wants_graph and self._repeatable

    @property
    def _repeatable(self) -> bool:
        """Whether equal input shapes mean equal shapes throughout."""
        return not any(stage.allocators or stage.takes_data_sizes for stage in self._stages)

    def _bind_and_run(self) -> None:
        for stage in self._stages:
            stage.set_shapes(self._slots)
            stage.set_addresses(self._slots)
            stage.enqueue()
            if stage.allocators or stage.on_host.intersection(stage.outputs):
                self._cuda.wait()

    def _run_as_bound(self) -> None:
        for name, on_host in self._reads:
            self._slots[name].to_be_read(on_host=on_host)
        self._again()
        for name in self.outputs:
            if name not in self._host_outputs and name not in self.inputs:
                self._slots[name].rewritten_on_device()

    def _enqueue_all(self) -> None:
        for stage in self._stages:
            stage.enqueue()

    def _capture(self) -> None:
        """Not before shapes come a second time: those of a growing KV cache never do."""
        if self._will_capture:
            self._will_capture, self.uses_graph = False, self._cuda.capture(self._enqueue_all)

    def _again(self) -> None:
        self._capture()
        if self.uses_graph:
            self._cuda.launch()
        elif self._repeatable:
            self._enqueue_all()
        else:
            self._bind_and_run()

    def milliseconds(self) -> float:
        """The GPU time of one more run on the last inputs, without the copies to and from the host."""
        if self._bound_for is None:
            raise ChainError("there is no run to repeat: call infer first")
        with self._cuda.current():
            self._cuda.wait_for_other_streams()
            self._capture()
            return self._cuda.milliseconds(self._again)

    def close(self) -> None:
        if not self._stages:
            return
        with self._on_own_stream():
            while self._stages:
                self._stages.pop().close()
        self._bound_for = self._shaped_for = None
        self._cuda.close()

    def __enter__(self) -> Chain:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _contents(paths: Sequence[str]) -> Iterator[tuple[str, memoryview]]:
    """Each is valid until the next is asked for. Two buffers take turns, so that reading goes on during loading."""
    buffers = [np.empty(max(map(os.path.getsize, paths[first::2]), default=0), np.uint8) for first in range(2)]

    def read(number: int) -> memoryview:
        buffer = buffers[number % 2].data
        with open(paths[number], "rb") as file:
            return buffer[: file.readinto(buffer)]

    with threads.ThreadPoolExecutor(1) as reader:
        reading = reader.submit(read, 0)
        for number, path in enumerate(paths, 1):
            content = reading.result()
            if number < len(paths):
                reading = reader.submit(read, number)
            yield path, content


def _as_input(name: str, feeds: Mapping[str, Any], dtype: Any) -> Any:
    """In the binding's type, which may be narrower than the model's: TensorRT 8.6 binds INT64 as INT32."""
    if name not in feeds:
        raise ChainError(f"the input '{name}' is missing")
    given = np.asarray(feeds[name])
    if given.dtype.kind not in "biuf":
        raise ChainError(f"the input '{name}' holds {given.dtype}, not numbers")
    if is_narrow(dtype):
        return encoded(given, dtype)
    array = given.astype(dtype, copy=False)
    if dtype.kind != "f" and given.dtype != dtype and not np.array_equal(array, given):
        raise ChainError(f"the input '{name}' has values that its binding's type, {dtype}, cannot hold")
    return array


class Stage:
    """One piece of a chain: an engine, with its bindings joined to the chain's tensors."""

    def __init__(self, trt: Any, engine: Any, cuda: Cuda, log: Log, piece: Json) -> None:
        """`piece` has the `engine`'s path, `tensors` by binding where the names differ, and `weights` to bind."""
        self._trt, self._engine, self._cuda, self._log = trt, engine, cuda, log
        self._name = os.path.basename(piece["engine"])
        self._context: Any = None if engine is None else _context_without_scratch(trt, engine)
        if self._context is None:
            raise self._refusal(f"does not load in TensorRT {trt.__version__} on this GPU")
        newer = hasattr(engine, "device_memory_size_v2")
        self.scratch_bytes: int = engine.device_memory_size_v2 if newer else engine.device_memory_size
        self._weights = {weight["name"]: self._uploaded(weight) for weight in piece["weights"]}
        self.weight_bytes = sum(weight["bytes"] for weight in piece["weights"])
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        # The attributes below speak of tensors.
        self._bindings = {piece["tensors"].get(name, name): name for name in names if name not in self._weights}
        bindings = self._bindings.items()
        self.inputs = [it for it, name in bindings if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [it for it in self._bindings if it not in self.inputs]
        self.dtypes = {it: self._dtype(name) for it, name in bindings}
        self.on_host = {it for it, name in bindings if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self.shape_inputs = {it for it in self.inputs if engine.is_shape_inference_io(self._bindings[it])}
        self._written_over: dict[str, str] = {}  # outputs that have to lie in an input's memory, such as a KV cache
        for tensor in self.outputs if hasattr(engine, "get_aliased_input_tensor") else ():
            if name := engine.get_aliased_input_tensor(self._bindings[tensor]):
                self._written_over[tensor] = piece["tensors"].get(name, name)
        self.allocators: dict[str, Any] = {}
        self.takes_data_sizes = bool(piece.get("data_sizes"))

    def _uploaded(self, weight: Json) -> int:
        data = np.fromfile(weight["file"], np.uint8, weight["bytes"], offset=weight["offset"])
        if data.size != weight["bytes"]:
            raise ChainError(f"{weight['file']} is cut short")
        address = self._cuda.allocate(max(1, data.size))
        self._cuda.upload(address, data.ctypes.data, data.size)
        return address

    def use_scratch(self, address: int, size: int) -> None:
        if hasattr(self._context, "set_device_memory"):
            self._context.set_device_memory(address, size)
        else:
            self._context.device_memory = address

    def _refusal(self, problem: str) -> ChainError:
        errors = list(self._log.errors)
        self._log.errors.clear()
        if any(map(_NO_GPU_MEMORY.search, errors)):  # in 10.13 the first names only the allocator
            return OutOfGpuMemory()
        reason = f" ({errors[0][:500]})" if errors else ""
        return ChainError(f"{self._name} {problem}{reason}")

    def _dtype(self, name: str) -> Any:
        kind = self._engine.get_tensor_dtype(name).name
        numpy_name = {"FLOAT": "float32", "HALF": "float16"}.get(kind, kind.lower())
        if kind not in DTYPES and numpy_name not in ("float32", "float16", "int8", "uint8", "int32", "int64", "bool"):
            raise Unsupported(f"the binding '{name}' is {kind}, which numpy does not have")
        if self._engine.get_tensor_format(name) != self._trt.TensorFormat.LINEAR:
            raise Unsupported(f"the binding '{name}' has a vectorized format")
        return DTYPES[kind] if kind in DTYPES else np.dtype(numpy_name)

    def declared_shape(self, tensor: str) -> tuple[int, ...]:
        return tuple(self._engine.get_tensor_shape(self._bindings[tensor]))

    def set_shapes(self, slots: Mapping[str, Slot]) -> bool:
        """Of the inputs as they are now, and so of the outputs. False if one of those depends on the data."""
        context = self._context
        profile = self._profile_for(slots)
        if profile != context.active_optimization_profile:
            context.set_optimization_profile_async(profile, self._cuda.stream)
        for tensor in self.inputs:
            slot, name = slots[tensor], self._bindings[tensor]
            if slot.dtype != self.dtypes[tensor]:
                raise self._refusal(f"takes '{tensor}' as {self.dtypes[tensor]}, but is handed {slot.dtype}")
            if -1 in self.declared_shape(tensor) and not context.set_input_shape(name, slot.shape):
                raise self._refusal(f"does not take '{tensor}' as {_text(slot.shape)}")
            if tensor in self.on_host or tensor in self.shape_inputs:
                context.set_tensor_address(name, slot.to_be_read(on_host=tensor in self.on_host))
        for tensor in self.outputs:
            if tensor in self._written_over:
                shape = slots[self._written_over[tensor]].shape
            else:
                dims = context.get_tensor_shape(self._bindings[tensor])
                if dims.__len__() < 0:  # how TensorRT says that it could not infer them
                    raise self._refusal("cannot run on these shapes together")
                shape = tuple(dims)
            slots[tensor].shape, slots[tensor].dtype = shape, self.dtypes[tensor]
        return not any(-1 in slots[tensor].shape for tensor in self.outputs)

    def set_addresses(self, slots: Mapping[str, Slot]) -> None:
        """Give the engine its inputs, and room for its outputs."""
        context = self._context
        for name, address in self._weights.items():
            context.set_tensor_address(name, address)
        for tensor in self.inputs:
            self._set_address(tensor, slots[tensor], slots[tensor].to_be_read(on_host=tensor in self.on_host))
        for tensor in self.outputs:
            slot, name = slots[tensor], self._bindings[tensor]
            if cache := self._written_over.get(tensor):
                address = slot.to_be_written_over(slots[cache])
                if slot.borrowed not in (0, address):
                    raise ChainError(f"'{tensor}' updates '{cache}' in place: give it that address, or none")
                context.set_tensor_address(name, address)
                continue
            if -1 in slot.shape and name not in self.allocators:
                self.allocators[name] = allocator_for(self._trt, slot)
                context.set_output_allocator(name, self.allocators[name])
            if name in self.allocators and slot.borrowed:
                raise ChainError(f"the size of '{tensor}' depends on the data: ask for its address, and set none")
            address = slot.to_be_written(
                tuple(max(size, 0) for size in slot.shape), self.dtypes[tensor], on_host=tensor in self.on_host
            )
            if name not in self.allocators:
                self._set_address(tensor, slot, address)

    def _set_address(self, tensor: str, slot: Slot, address: int) -> None:
        if self._context.set_tensor_address(self._bindings[tensor], address) is False and slot.borrowed:
            raise self._refusal(f"does not take the address of '{tensor}'")  # or it would go on using the last one

    def _profile_for(self, slots: Mapping[str, Slot]) -> int:
        misfits = []
        for profile in range(self._engine.num_optimization_profiles):
            misfit = next(filter(None, (self._misfit(name, slots[name], profile) for name in self.inputs)), None)
            if misfit is None:
                return profile
            misfits.append(misfit)
        raise ChainError(f"{self._name} takes {'; or '.join(misfits)}")

    def _misfit(self, tensor: str, slot: Slot, profile: int) -> str | None:
        name = self._bindings[tensor]
        low = high = tuple(self._engine.get_tensor_shape(name))
        given = slot.shape
        if tensor in self.shape_inputs:
            # 8.6 has no way to ask for these by name; there, TensorRT's own check refuses a bad value.
            if not hasattr(self._engine, "get_tensor_profile_values"):
                return None
            low, _, high = self._engine.get_tensor_profile_values(profile, name)
            given = tuple(slot.get().reshape(-1).tolist())
        elif -1 in low:
            low, _, high = map(tuple, self._engine.get_tensor_profile_shape(name, profile))
        if len(given) == len(low) and all(a <= size <= b for a, size, b in zip(low, given, high)):
            return None
        allowed = f"as {_text(low)}" if low == high else f"from {_text(low)} to {_text(high)}"
        return f"'{tensor}' {allowed}, not {_text(given)}"

    def enqueue(self) -> None:
        if not self._context.execute_async_v3(self._cuda.stream):
            raise self._refusal("failed to run")

    def close(self) -> None:
        del self._context, self._engine  # in this order, which TensorRT requires


def _context_without_scratch(trt: Any, engine: Any) -> Any:
    if hasattr(trt, "ExecutionContextAllocationStrategy"):
        return engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    return engine.create_execution_context_without_device_memory()


def _text(shape: Any) -> str:
    return "x".join(map(str, shape)) or "a scalar"


class Slot:
    """One named tensor. It is copied between GPU and host only when someone reads it on the other side."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self.shape: tuple[int, ...] = ()
        self.dtype: np.dtype[Any] = np.dtype(np.float32)
        self.own = self.capacity = 0  # in GPU memory
        self.borrowed = 0  # the caller's GPU memory, which is used in place of that
        self._device = 0
        self._host = np.empty(0, np.uint8)
        self._valid_on_host = self._valid_on_device = self._written_on_host = False

    def to_be_written(self, shape: tuple[int, ...], dtype: Any, *, on_host: bool) -> int:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._valid_on_host, self._valid_on_device, self._written_on_host = on_host, not on_host, on_host
        return self._host_address() if on_host else self.reserve(self._bytes)

    def to_be_written_over(self, other: Slot) -> int:
        """In the GPU memory of `other`, which stays its owner."""
        self.shape, self.dtype, self._device = other.shape, other.dtype, other.to_be_read(on_host=False)
        self._valid_on_host, self._valid_on_device = False, True
        return self._device

    def to_be_read(self, *, on_host: bool) -> int:
        if on_host and not self._valid_on_host:
            self._cuda.download(self._host_address(), self._device, self._bytes)
            self._valid_on_host = True
        if not on_host and not self._valid_on_device:
            self._cuda.upload(self.reserve(self._bytes), self._host_address(), self._bytes)
            self._valid_on_device = True
        return self._host_address() if on_host else self._device

    def put(self, array: Any) -> None:
        self.to_be_written(array.shape, array.dtype, on_host=True)
        self._host[: self._bytes] = as_bytes(array)

    def get(self) -> Any:
        self.to_be_read(on_host=True)
        array = from_bytes(self._host[: self._bytes], self.shape, self.dtype)
        return decoded(array) if is_narrow(self.dtype) else array.copy()

    def rewritten_on_device(self) -> None:
        self._valid_on_host = False

    def reserve(self, size: int) -> int:
        size = max(size, 1)  # TensorRT wants an address even for an empty tensor
        if size > self.capacity and not self.borrowed:
            if self.own:
                self._cuda.free(self.own)
                self.own = self.capacity = 0
            self.own, self.capacity = self._cuda.allocate(size), size
        self._device = self.borrowed or self.own
        return self._device

    @property
    def address(self) -> int:
        return self._host_address() if self._written_on_host else self._device

    @property
    def _bytes(self) -> int:
        count = math.prod(self.shape)
        return (count + 1) // 2 if is_packed(self.dtype) else count * self.dtype.itemsize

    def _host_address(self) -> int:
        if self._host.size < max(self._bytes, 1):
            self._host = np.empty(max(self._bytes, 1), np.uint8)
        return int(self._host.ctypes.data)


def allocator_for(trt: Any, slot: Slot) -> Any:
    """For an output whose size depends on the data, such as NonZero's."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
            return slot.reserve(size)

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            return slot.reserve(size)

        def notify_shape(self, name: str, shape: Any) -> None:
            slot.shape = tuple(shape)

    return Allocator()


_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_OUT_OF_MEMORY = 2
_CAPTURE_THREAD_LOCAL = 1  # other threads of the caller's process may go on using the GPU


def driver() -> ctypes.CDLL | None:
    """Unlike the CUDA runtime, every GPU machine has it."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return None if library.cuInit(0) else library


class Cuda:
    """One stream in the context that TensorRT uses. `close` frees all that was allocated."""

    def __init__(self, device: int = 0) -> None:
        library = driver()
        if library is None:
            raise ChainError("running an engine needs an NVIDIA GPU, and CUDA finds none")
        self._library = library
        self._device, self._context, self._stream = c_int(), c_void_p(), c_void_p()
        self._allocations: set[int] = set()
        self._graph: c_void_p | None = None
        self._call("cuDeviceGet", byref(self._device), device)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        with self.current():
            self._call("cuStreamCreate", byref(self._stream), _NON_BLOCKING)
        self._own_stream = self._stream
        self._left_other_stream = c_void_p()  # an event, since the caller may destroy that stream

    def _call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._library, function)(*arguments):
            if code == _OUT_OF_MEMORY:
                raise OutOfGpuMemory
            text = c_char_p()
            self._library.cuGetErrorString(code, byref(text))
            raise ChainError(f"CUDA's {function} failed: {(text.value or b'unknown error').decode()}")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Every call belongs inside this, which leaves the thread's own choice of GPU as it was."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    @property
    def stream(self) -> int:
        return self._stream.value or 0

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        if not self._left_other_stream:
            self._call("cuEventCreate", byref(self._left_other_stream), _DISABLE_TIMING)
        self._stream = c_void_p(stream)
        try:
            yield
        finally:
            self._stream = self._own_stream
            self._call("cuEventRecord", self._left_other_stream, c_void_p(stream))

    def wait_for_other_streams(self) -> None:
        if self._left_other_stream:
            self._call("cuEventSynchronize", self._left_other_stream)

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        self._allocations.add(address.value)
        return address.value

    def free(self, address: int) -> None:
        self._allocations.remove(address)
        self._call("cuMemFree_v2", c_uint64(address))

    def upload(self, device: int, host: int, size: int) -> None:
        if size:
            self._call("cuMemcpyHtoDAsync_v2", c_uint64(device), c_void_p(host), c_size_t(size), self._stream)
        self.wait()

    def download(self, host: int, device: int, size: int) -> None:
        if size:
            self._call("cuMemcpyDtoHAsync_v2", c_void_p(host), c_uint64(device), c_size_t(size), self._stream)
        self.wait()

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def milliseconds(self, work: Callable[[], None]) -> float:
        """How long the stream takes over what `work` puts on it."""
        start, end, elapsed = c_void_p(), c_void_p(), c_float()
        for event in (start, end):
            self._call("cuEventCreate", byref(event), 0)
        self._call("cuEventRecord", start, self._stream)
        work()
        self._call("cuEventRecord", end, self._stream)
        self.wait()
        self._call("cuEventElapsedTime", byref(elapsed), start, end)
        for event in (start, end):
            self._call("cuEventDestroy_v2", event)
        return elapsed.value

    def capture(self, work: Callable[[], None]) -> bool:
        """Record `work` as the graph that `launch` repeats. Work that waits for the GPU cannot be recorded."""
        stream, self._stream = self._stream, self._own_stream  # the default stream cannot be captured
        try:
            return self._capture(work)
        finally:
            self._stream = stream

    def _capture(self, work: Callable[[], None]) -> bool:
        self._drop_graph()
        graph, launchable = c_void_p(), c_void_p()
        self._call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_THREAD_LOCAL)
        try:
            work()
            recorded = True
        except ChainError:
            recorded = False
        if self._library.cuStreamEndCapture(self._stream, byref(graph)):
            return False
        if recorded and not self._library.cuGraphInstantiateWithFlags(byref(launchable), graph, c_uint64(0)):
            self._graph = launchable
        self._call("cuGraphDestroy", graph)
        return self._graph is not None

    def launch(self) -> None:
        self._call("cuGraphLaunch", self._graph, self._stream)

    def _drop_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            self._call("cuGraphExecDestroy", graph)

    def close(self) -> None:
        with self.current():
            self._drop_graph()
            for address in list(self._allocations):
                self.free(address)
            if self._left_other_stream:
                self._call("cuEventDestroy_v2", self._left_other_stream)
            self._call("cuStreamDestroy_v2", self._stream)


# Bindings of the types that numpy lacks. Their bits are held in a dtype with one field, named as in TensorRT.


def _floats(exponent_bits: int, fraction_bits: int) -> Any:
    """The value of every code of a float that has no infinities."""
    codes = np.arange(1 << (exponent_bits + fraction_bits))
    exponents, fractions = codes >> fraction_bits, codes % (1 << fraction_bits) / (1 << fraction_bits)
    sizes = ((exponents > 0) + fractions) * 2.0 ** (np.maximum(exponents, 1) + 1 - (1 << (exponent_bits - 1)))
    return np.concatenate([sizes, -sizes])


_VALUES = {
    "FP8": np.where(np.arange(256) % 128 == 127, np.nan, _floats(4, 3)),
    "E8M0": np.append(2.0 ** np.arange(-127, 128), np.nan),
    "FP4": _floats(2, 1),
    "INT4": (np.arange(16.0) + 8) % 16 - 8,
}
DTYPES = {name: np.dtype([(name, "<u2" if name == "BF16" else "u1")]) for name in ("BF16", *_VALUES)}


def is_narrow(dtype: Any) -> bool:
    return dtype.names is not None


def is_packed(dtype: Any) -> bool:
    """Two to a byte, the first in the low bits."""
    return dtype.names in (("FP4",), ("INT4",))


def encoded(array: Any, dtype: Any) -> Any:
    """To the nearest value that the type has, and to the even code at a tie."""
    name, given = dtype.names[0], np.asarray(array, np.float32).reshape(-1)
    if name == "BF16":
        bits = given.view(np.uint32)
        codes = np.where(np.isnan(given), 0x7FC0, (bits + 0x7FFF + (bits >> 16) % 2) >> 16)
    else:
        values = _VALUES[name]
        order = np.unique(values, return_index=True)[1]
        order = order[~np.isnan(values[order])]
        middles = (values[order][:-1] + values[order][1:]) / 2
        below, above = (order[np.searchsorted(middles, given, side)] for side in ("left", "right"))
        codes = np.where(np.isnan(given), np.isnan(values).argmax(), np.where(below % 2, above, below))
    return codes.astype(dtype[0]).view(dtype).reshape(np.shape(array))


def decoded(array: Any) -> Any:
    """As FP32, which holds every value of them all."""
    name = array.dtype.names[0]
    codes = array[name].reshape(-1)
    values = (codes.astype(np.uint32) << 16).view(np.float32) if name == "BF16" else _VALUES[name][codes]
    return values.astype(np.float32).reshape(array.shape)


def as_bytes(array: Any) -> Any:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if not is_packed(array.dtype):
        return data
    pairs = np.pad(data, (0, data.size % 2))
    return pairs[::2] | pairs[1::2] << 4


def from_bytes(data: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    if is_packed(dtype):
        data = np.stack([data % 16, data >> 4], axis=1).reshape(-1)[: int(np.prod(shape))]
    return data.view(dtype).reshape(shape)
