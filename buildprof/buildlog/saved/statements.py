"""The lines in which a log states a fact: a version, a setting, a size, a binding, a known warning."""

from __future__ import annotations

import re
from collections.abc import Callable

from buildprof.schema.logs import LoggedBinding, Stated
from buildprof.schema.shapes import POINTS, ShapeRange
from buildprof.util.secrets import mask_secrets

from ..grammar import any_of
from .milestones import NO_CUDA, UNSUPPORTED_GPU

Reader = Callable[..., None]
_INT = r"(\d{1,20})"
_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?(?:e[+-]?\d\d?)?)"
_MOST_ITEMS = 500
_LONGEST_TEXT = 700
_readers: dict[str, tuple[re.Pattern[str], Reader]] = {}
_SIZES = {
    "Total Weights": "weights",
    "Total Activation": "activations",  # 8.2 to 8.5 print it twice, and the last is the real need
    "Total Scratch": "scratch",
    "Max Scratch": "scratch",
}
_SIGNS = re.compile(
    r"(?P<unknown_op>Plugin not found|No (?:importer|checker) registered|getPluginCreator could not find)"
    rf"|(?P<unsupported_gpu>{UNSUPPORTED_GPU})"
    rf"|(?P<no_cuda>{NO_CUDA}:? (?!2\b)|^Cuda failure: (?:CUDA driver version|no CUDA-capable device))"
    r"|(?P<missing_model>Input file cannot be found|Input is not a regular file|Could not open file .{0,500}\.onnx$)"
    r"|(?P<missing_weights>\.cpp:\d+: Failed to open file: |Failed to read weights from external file)"
    r"|(?P<damaged_model>Failed to parse (?:the )?ONNX model from (?:the )?file|MODEL_DESERIALIZE_FAILED)"
    r"|(?P<no_implementation>[Cc]ould not find any implementation for node)"
    r"|(?P<gpu_memory>out of memory|OutOfMemory(?! Error in computeCosts)|cudaErrorMemoryAllocation"
    r"|NvMapMemAlloc\w*: \d+ error 12)"
    r"|(?P<host_memory>std::bad_alloc|^MemoryError)"
    r"|(?P<no_profile>no optimization profile has been defined|has no associated shape profiles provided)"
    r"|(?P<shapes_overridden>Automatically overriding shape to|No shapes provided; Will use shape)"
    r"|(?P<unused_input>Unused Input: |Input Tensor .{1,300} is unused)"
    r"|(?P<no_calibrator>Calibrator is not being used)"
    r"|(?P<small_workspace>Some tactics do not have sufficient workspace)"
    r"|(?P<mismatch>FAILED \| (?:Mismatched outputs|Difference exceeds))"
)
_SKIPPED_FOR_MEMORY = re.compile(r"Skipping tactic \S+ due to (?:insuff?icient memory|oom error)")
_SKIPPED_FOR_ERROR = re.compile(r"Skipping tactic ?\S* due to (?:exception|Myelin error:?) ?(.*)")
_SOURCE_LOCATION = re.compile(r"\s*In \w+ at \S+:\d+")


def _reads(pattern: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        _readers[reader.__name__] = (re.compile(pattern, re.ASCII), reader)
        return reader

    return register


@_reads(r"&&&& (?:RUNNING|PASSED|FAILED) (\S+)(?: \[TensorRT(-RTX)? v(\d{4,6})\])?[^#]*(?:# (.*))?")
def _banner(stated: Stated, program: str, rtx: str | None, version: str | None, command: str | None) -> None:
    stated.tool, stated.command = "trtexec", stated.command or mask_secrets(command or "")
    stated.rtx = bool(rtx) or "rtx" in program.lower().replace("trtexec", "")
    stated.version = stated.version or (_dotted(version) if version else None)


@_reads(r"(?:RUNNING|(?:PASSED|FAILED) \| Runtime: \S+) \| Command: (.*)")
def _polygraphy_banner(stated: Stated, command: str) -> None:
    stated.tool, stated.command = "polygraphy", stated.command or mask_secrets(command)


@_reads(r"(?:Unknown option|Unrecognized Options): (.*)")
def _rejected(stated: Stated, text: str) -> None:
    flags = re.findall(r"(?:^|')(-[\w-]{1,100})", text) or text.split()[:1]
    stated.rejected_flags = list(dict.fromkeys([*stated.rejected_flags, *map(quotable, flags)]))[:_MOST_ITEMS]


@_reads(
    r"(?:TensorRT version: |Loaded Module: tensorrt +\| Version: "
    r"|Loaded shared library \S*builder_resource\w*\.so\.)(\d{1,6}(?:\.\d{1,4}){0,3})"
)
def _version(stated: Stated, version: str) -> None:
    if "." in version or len(version) >= 4:
        stated.version = max(stated.version or "", version if "." in version else _dotted(version), key=len)


def _dotted(version: str) -> str:
    """8401 is 8.4.1, 8410 is 8.4.10, and 101601 is 10.16.1."""
    width = 1 if len(version) == 4 else 2
    return f"{int(version[: -2 - width])}.{int(version[-2 - width : -2])}.{int(version[-2:])}"


@_reads(r"Selected Device: (.+)")
def _gpu(stated: Stated, name: str) -> None:
    stated.gpu = name[:200]


@_reads(r"Compute Capability: (\d\d?)\.(\d)")
def _compute_capability(stated: Stated, major: str, minor: str) -> None:
    stated.sm = int(major + minor)


@_reads(r"(?:Input filename|Model): +(.+)")
def _model(stated: Stated, path: str) -> None:
    stated.model = stated.model or path[:1000]


@_reads(r"Precision: (FP32[+\w]*|Strongly Typed)(?: \((obey|prefer) precision)?")
def _precision(stated: Stated, precisions: str, constraints: str | None) -> None:
    stated.settings.update((name, True) for name in ("fp16", "bf16", "int8", "fp8") if name.upper() in precisions)
    if precisions == "Strongly Typed":
        stated.settings["strongly_typed"] = True
    if constraints:
        stated.settings["precision_constraints"] = constraints


@_reads(r"(?:Flags|Precision) +\| (.*)")
def _polygraphy_flags(stated: Stated, text: str) -> None:
    flags = set(re.findall(r"(\w+)(?:: True|[,\]])", text.upper().replace(": TRUE", ": True")))
    stated.settings.update((name, name.upper() in flags) for name in ("fp16", "bf16", "int8", "fp8", "tf32"))
    for mode in ("prefer", "obey"):
        if f"{mode.upper()}_PRECISION_CONSTRAINTS" in flags or f"{mode.title()} Precision Constraints: True" in text:
            stated.settings["precision_constraints"] = mode


@_reads(
    r"(?:Workspace: |Memory Pools: workspace: |Memory Pools +\| \[WORKSPACE: |Workspace +\| \d+ bytes \()"
    rf"{_NUMBER} Mi?B"
)
def _workspace(stated: Stated, mebibytes: str) -> None:
    if size := round(float(mebibytes) * (1 << 20)):
        stated.settings["workspace_bytes"] = min(size, 1 << 62)


@_reads(r"(?:BuilderOptimizationLevel:|Optimization Level +\|) ([0-5])$")
def _level(stated: Stated, level: str) -> None:
    stated.settings["optimization_level"] = int(level)


@_reads(r"avgTiming: ([1-9]\d{0,5})$")
def _iterations(stated: Stated, count: str) -> None:
    stated.settings["timing_iterations"] = int(count)


@_reads(r"Input build shape(?: \(profile (\d{1,3})\))?: (.{1,300})=([\dx]+)\+([\dx]+)\+([\dx]+)$")
def _shapes(stated: Stated, profile: str | None, name: str, *points: str) -> None:
    low, opt, high = (tuple(_numbers(point)) for point in points)
    shapes = stated.profiles.setdefault(int(profile or 0), {})
    if len(shapes) < _MOST_ITEMS:
        shapes[name] = ShapeRange(low, opt, high)


@_reads(
    r"Input tensor: (\S+) .{0,200}\| Setting input tensor shapes to: "
    r"\(min=([^=]{1,200}), opt=([^=]{1,200}), max=([^=]{1,200})\)"
)
def _polygraphy_shapes(stated: Stated, name: str, *points: str) -> None:
    _shapes(stated, None, name, *points)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"-?[0-9]{1,18}", text)[:32]]


@_reads(rf"(Formats and tactics selection|Calibration|Engine generation) completed in {_NUMBER} sec")
def _duration(stated: Stated, step: str, seconds: str) -> None:
    if step == "Engine generation":
        stated.generation_seconds = [*stated.generation_seconds[-9:], float(seconds)]
    elif step == "Calibration":
        stated.calibration_seconds += float(seconds)
    else:
        stated.selection_seconds += float(seconds)


@_reads(r"(Local|Global) timing cache in use|Timing cache disabled")
def _cache(stated: Stated, mode: str | None) -> None:
    stated.cache_mode = (mode or "disabled").lower()


@_reads(rf"({'|'.join(_SIZES)}) Memory: (\d{{1,18}})")
def _size(stated: Stated, what: str, size: str) -> None:
    stated.sizes[_SIZES[what]] = int(size)


@_reads(r"(?:Loaded engine size|Created engine with size): (\d{1,9}(?:\.\d{1,9})?) Mi?B")
def _engine_size(stated: Stated, mebibytes: str) -> None:
    stated.sizes.setdefault("engine", round(float(mebibytes) * (1 << 20)))


@_reads(r"\[MemUsageStats\] Peak memory usage .{1,60}CPU:? (\d{1,9}) MiB(?:, GPU (\d{1,9}) MiB)?")
def _peak(stated: Stated, host: str, gpu: str | None) -> None:
    # The line that gives both counts only TensorRT's own allocators, which says little of the host.
    name, size = ("peak_gpu", gpu) if gpu else ("peak_host", host)
    stated.sizes[name] = max(stated.sizes.get(name, 0), int(size) << 20)


@_reads(r"Detected (\d{1,9}) inputs and (\d{1,9}) output")
def _counts(stated: Stated, inputs: str, outputs: str) -> None:
    stated.counts = (int(inputs), int(outputs))


@_reads(r"Adding network input: (.{1,300}) with dtype: (\w+), dimensions: \(([^)]*)\)")
def _input(stated: Stated, name: str, kind: str, shape: str) -> None:
    _bind(stated, LoggedBinding(name, "input", kind, _numbers(shape)))


@_reads(r"Marking .{1,300} as output: (.{1,300})")
def _output(stated: Stated, name: str) -> None:
    _bind(stated, LoggedBinding(name, "output"))


@_reads(r"(?:Created )?([Ii]n|[Oo]ut)put binding for (.{1,300}) with dimensions ?([\dx]*)(?: and type (\w+))?")
def _binding(stated: Stated, side: str, name: str, shape: str, kind: str | None) -> None:
    _bind(stated, LoggedBinding(name, "input" if side.lower() == "in" else "output", kind, _numbers(shape)))


def _bind(stated: Stated, binding: LoggedBinding) -> None:
    if known := stated.bindings.get(binding.name):
        known.type, known.shape = known.type or binding.type, known.shape or binding.shape
    elif len(stated.bindings) < _MOST_ITEMS:
        stated.bindings[binding.name] = binding


@_reads(rf"Tactic: \S+ skipped\. Scratch requested: {_INT}")
def _scratch(stated: Stated, size: str) -> None:
    stated.skipped.for_memory += 1
    _need(stated, size)


@_reads(rf"\(foreignNode\) .{{0,80}}Exceeded mem budget of \d+\. Need {_INT}")
def _need(stated: Stated, size: str) -> None:
    stated.skipped.largest_need_bytes = min(max(stated.skipped.largest_need_bytes or 0, int(size)), 1 << 62)


@_reads(r"Tactic Device request: (\d{1,9})MB(?: Available: (\d{1,9})MB)?")
def _request(stated: Stated, mebibytes: str, free: str | None) -> None:
    _need(stated, str(int(mebibytes) << 20))
    stated.skipped.for_memory += 1
    stated.skipped.for_gpu_memory += 1
    stated.gpu_oom = "counted"
    if free and stated.skipped.largest_need_bytes == int(mebibytes) << 20:
        stated.skipped.free_gpu_bytes = int(free) << 20


@_reads(rf"Requested amount of GPU memory \({_INT} bytes\) could not be allocated")
def _allocation(stated: Stated, size: str) -> None:
    _need(stated, size)
    stated.gpu_oom = stated.gpu_oom or "seen"


def take_provider_options(stated: Stated, options: dict[str, str]) -> None:
    """The settings and shapes among those that onnxruntime's TensorRT provider listed."""
    for name in ("fp16", "bf16", "int8"):
        if options.get(f"trt_{name}_enable") == "1":
            stated.settings[name] = True
    sizes = _numbers(options.get("trt_max_workspace_size", ""))
    if sizes and sizes[0]:
        stated.settings["workspace_bytes"] = abs(sizes[0])
    if options.get("trt_builder_optimization_level") in tuple("01245"):
        _level(stated, options["trt_builder_optimization_level"])
    low, opt, high = (
        dict(re.findall(r"([^,]+):([\dx]+)(?:,|$)", options.get(f"trt_profile_{it}_shapes", ""))) for it in POINTS
    )
    for name in low:
        if name in opt and name in high:
            _shapes(stated, None, name, low[name], opt[name], high[name])


_CAPTURE = re.compile(r"(?<![\\^])\((?!\?)")  # groups would slow down the many lines that match nothing
STATEMENT = any_of(**{name: _CAPTURE.sub("(?:", pattern.pattern) for name, (pattern, _) in _readers.items()})


def read_statement(stated: Stated, message: str, *, troubled: bool) -> None:
    """Note what the message states. `troubled`: it may be a warning or an error."""
    if match := STATEMENT.match(message):
        pattern, reader = _readers[match.lastgroup or ""]
        if found := pattern.match(message):
            reader(stated, *found.groups())
    elif "Skipping tactic" in message:
        if _SKIPPED_FOR_MEMORY.search(message):
            # The line is the same whether the workspace or the GPU was too small. Only the one before it tells.
            stated.skipped.for_memory += stated.gpu_oom != "counted"
            stated.skipped.for_gpu_memory += stated.gpu_oom == "seen"
            stated.gpu_oom = ""
        elif error := _SKIPPED_FOR_ERROR.search(message):
            stated.skipped.for_errors += 1
            stated.skipped.reason = quotable(error[1])
    elif troubled or message.startswith(("Some tactics", "Could not open file")):
        for sign in _SIGNS.finditer(message):
            stated.signs.setdefault(sign.lastgroup or "", quotable(message))


def quotable(message: str) -> str:
    return mask_secrets(" ".join(_SOURCE_LOCATION.sub("", message[: 2 * _LONGEST_TEXT]).split())[:_LONGEST_TEXT])
