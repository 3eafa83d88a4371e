"""What a worker can be asked: to start a builder, to build, and to refit, run or inspect an engine."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import os
import platform
import sys
import time
from typing import Any, Callable

from . import configure, inspect_engine, nvml, parser_errors
from .channel import Message, Refusal
from .gpu import Gpu, free_in_this_context, visible_gpus
from .locking import write_whole
from .network import apply_to_network
from .parsing import parse_model
from .refit import Refits, mark_refittable
from .stamped_log import StampedLog
from .timing_cache import TimingCache

_MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
_OLDEST_CLASSIC = (8, 6)
_TARGET_WITHOUT_GPU = "sm89"


class Jobs:
    def __init__(self) -> None:
        self._log = StampedLog()
        self._libraries: list[Any] = []
        self._cache: TimingCache | None = None

    def handle(self, request: Message) -> Any:
        if request["job"] == "start":
            return self._start(request)
        if request["job"] != "refit":
            self._refits.unload()
        if request["job"] == "inspect":
            return inspect_engine.inspect_engine(self._trt, self._logger, self._log, request)
        if request["job"] == "run":
            from .run import run_engines

            return run_engines(self._trt, self._logger, self._log, request)
        job = self._refits.refit if request["job"] == "refit" else functools.partial(self._build, self._builder)
        with self._log.writing_to(request["log"], request.get("pauses")):
            return job(request)

    @functools.cached_property
    def _builder(self) -> Any:
        """One for life: classic TensorRT takes seconds and gigabytes to load its kernel library for each new one."""
        return self._trt.Builder(self._logger)

    def _start(self, request: Message) -> Message:
        """Say what the builder can do. Told its `abilities`, it leaves the builder's start-up to a first build.

        `if_gpu_has` is free memory, apart from the host's.
        """
        kind, targets, if_gpu_has = request["kind"], request["targets"], request.get("if_gpu_has", 0)
        trt = self._trt = import_builder(kind)
        gpus = visible_gpus()
        gpu = next(iter(gpus), None)
        if kind == "tensorrt" and gpu is None:
            raise Refusal(f"TensorRT {trt.__version__} needs a GPU to build, and CUDA finds none", "no_gpu")
        builds_on = [it for it in gpus if it.name == gpus[0].name] if kind == "tensorrt" else []
        free = [nvml.free_memory(it.uuid) for it in builds_on]
        if if_gpu_has and builds_on and (gpus[0].integrated or (free[0] or gpus[0].memory) < if_gpu_has):
            raise Refusal("the GPU has no memory to spare for another builder")
        self._targets = _choose_targets(trt, targets, gpu) if kind == "rtx" else []
        self._logger = self._log.logger(trt)
        self._refits = Refits(trt, self._logger, self._log)
        if hasattr(trt, "init_libnvinfer_plugins"):
            trt.init_libnvinfer_plugins(self._logger, "")
        for plugin in request["plugins"]:
            self._load_plugin(plugin)
        abilities = self._abilities = request.get("abilities") or self._ask_the_builder(kind)
        unfit_gpu = _why_the_gpu_will_not_do(gpu, self._targets)
        needs_numpy = not (unfit_gpu or importlib.util.find_spec("numpy"))
        return {
            "kind": kind,
            "version": trt.__version__,
            "python": platform.python_version(),
            "gpu": gpu.name if gpu else None,
            "targets": self._targets,
            "gpus": [index for index, other in enumerate(gpus) if gpu and other.name == gpu.name],
            "gpu_memory": gpu.memory if gpu else 0,
            "builds_on": [
                {
                    "uuid": it.uuid,
                    "total": it.memory,
                    "integrated": it.integrated,
                    "free_before": before,
                    "free_after": free_in_this_context() if it is gpu else None,
                }
                for it, before in zip(builds_on, free)
            ],
            "cannot_run": f"{sys.executable} has no numpy" if needs_numpy else unfit_gpu,
            "needs_numpy": needs_numpy,
            "cancels": hasattr(trt, "IProgressMonitor"),
            **abilities,
        }

    def _ask_the_builder(self, kind: str) -> Message:
        config, bits = self._builder.create_builder_config(), configure.tactic_source_bits(self._trt)
        return {
            "lacks": configure.missing_settings(self._trt, config, times_tactics=kind == "tensorrt"),
            "tactic_sources": list(bits),
            "default_tactic_sources": [name for name, bit in bits.items() if config.get_tactic_sources() & bit],
        }

    def _load_plugin(self, path: str) -> None:
        try:
            library = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL, winmode=0)
        except OSError as error:
            raise Refusal(f"the plugin library {path} does not load ({error})") from None
        self._libraries.append(library)
        # Libraries with these entry points do not register themselves when they are loaded.
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            self._builder.get_plugin_registry().load_library(path)

    def _build(self, builder: Any, request: Message) -> Message:
        trt, log, lacks = self._trt, self._log, self._abilities["lacks"]
        settings = {name: value for name, value in request["settings"].items() if name not in lacks}
        cpu_before = time.process_time()
        network = builder.create_network(configure.network_flags(trt, settings))
        parser = trt.OnnxParser(network, self._logger)
        if settings.get("version_compatible") and hasattr(trt, "OnnxParserFlag"):  # a plugin would tie it to a version
            parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)
        with log.phase("Parsing the model"):
            parsed = parse_model(parser, request["model"], request.get("weights_home"))
        if not parsed:
            further = functools.partial(parser_errors.of_every_node, trt, builder, self._logger, request)
            return {"seconds": log.seconds(), **_parser_errors(parser, log, further)}

        config = builder.create_builder_config()
        configure.apply_settings(trt, builder, config, settings)
        configure.apply_targets(trt, config, self._targets)
        configure.apply_profiles(builder, network, config, request["profiles"])
        apply_to_network(trt, network, config, settings)
        if problem := mark_refittable(trt, network, config, log, request.get("refittable")):
            return {"seconds": log.seconds(), "error": problem}
        # These stay in variables because TensorRT keeps no reference to them.
        if settings.get("calibration_cache"):
            calibrator = configure.cache_only_calibrator(trt, settings["calibration_cache"])
            config.int8_calibrator = calibrator
        cache = self._cache_at(request.get("timing_cache"), request.get("cache_of_the_run"))
        warm = cache.attach(config) if cache else False
        log.between_layers = cache.snapshot if cache else None
        log.cancelled = lambda: os.path.exists(request.get("cancel", ""))
        if hasattr(trt, "IProgressMonitor"):
            monitor = log.monitor(trt)
            config.progress_monitor = monitor

        with log.phase("Building engine"):
            plan = builder.build_serialized_network(network, config)
        seconds, cpu_seconds = log.seconds(), time.process_time() - cpu_before
        log.between_layers = None
        if plan is None and log.cancelled():
            if cache:
                cache.save(config)
            return {"seconds": seconds, "cancelled": True}
        if plan is None:
            error = "\n".join(list(dict.fromkeys(log.errors))[:3]) or "The builder gave no engine and no reason."
            return {"seconds": seconds, "error": error, "wanted_memory": log.wanted_memory}
        log.write("P", "done")  # stops the clock: saving is not part of the build
        if request["engine"]:
            write_whole(request["engine"], plan)
        if cache:
            cache.save(config)
        bindings = inspect_engine.network_bindings(network) if request["engine"] else []
        return {"seconds": seconds, "cpu_seconds": cpu_seconds, "warm_cache": warm, "bindings": bindings}

    def _cache_at(self, path: str | None, of_the_run: str | None) -> TimingCache | None:
        if path and (self._cache is None or self._cache.path != path):
            self._cache = TimingCache(path, self._log, of_the_run)
        return self._cache if path else None


def import_builder(kind: str) -> Any:
    name = _MODULES[kind]
    try:
        trt = importlib.import_module(name)
    except ImportError as error:
        if error.name == name:
            raise Refusal(f"{name} is not installed in {sys.executable}", "not_installed") from None
        raise Refusal(f"{name} is installed but does not load ({error})") from None
    if kind == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST_CLASSIC:
        raise Refusal(f"TensorRT {trt.__version__} is too old: 8.6 or later is needed", "too_old")
    return trt


def _choose_targets(trt: Any, wanted: list[str], gpu: Gpu | None) -> list[str]:
    """Always named GPUs: asked for CURRENT on a GPU that it does not support, RTX builds an engine that none loads."""
    known = [name.lower() for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
    if not wanted:
        return [gpu.target if gpu and gpu.target in known else _TARGET_WITHOUT_GPU]
    targets = [gpu.target if target == "current" and gpu else target for target in wanted]
    for target in targets:
        if target not in known:
            raise Refusal(f"TensorRT-RTX cannot build for the target '{target}' here (choose from {', '.join(known)})")
    return list(dict.fromkeys(targets))


def _why_the_gpu_will_not_do(gpu: Gpu | None, targets: list[str]) -> str:
    if gpu is None:
        return "there is no GPU here"
    if targets and gpu.target not in targets:
        return f"they are for {', '.join(targets)}, and this GPU is {gpu.target}"
    return ""


def _parser_errors(parser: Any, log: StampedLog, look_further: Callable[[], list[Any]]) -> Message:
    errors = parser_errors.errors_of(parser)
    with log.held_back():
        errors += look_further()
    return {
        "parsed": False,
        "error": "\n".join(parser_errors.reasons_in(errors) or log.errors[:3]),
        "rejected_nodes": list(dict.fromkeys(node for node, _ in errors)),
    }
