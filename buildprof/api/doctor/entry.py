"""Finding out what this machine can build and run, and what to do about the rest."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from buildprof.executor.worker_pool import BuilderChoice, NoBuilder, Workers
from buildprof.schema.doctor import Checkup, Driver, FoundBuilder, FoundGpu
from buildprof.schema.trials import BuilderInfo, BuilderKind
from buildprof.trt_worker.channel import Obstacle
from buildprof.trt_worker.gpu import driver, visible_gpus
from buildprof.util.errors import InputError
from buildprof.util.subprocess_call import Subprocess, SubprocessFailed
from buildprof.version import __version__

_PACKAGES = ("onnx", "onnxruntime", "onnxsim", "polygraphy", "onnx-graphsurgeon", "numpy")
_SECONDS_FOR_THE_DRIVER = 60
_GET_A_GPU = (
    "Check that nvidia-smi lists a GPU, that CUDA_VISIBLE_DEVICES does not hide it, "
    "and that a container was started with --gpus all."
)


def examine(builder_python: Path | None = None, *, selftest: bool = False) -> Checkup:
    python = sys.executable if builder_python is None else os.fspath(builder_python)
    if not shutil.which(python):
        raise InputError(f"Cannot run {python}. Give --builder-python the path of a Python.")
    with ExitStack() as cleanup:
        pools = {
            kind: cleanup.enter_context(closing(Workers(BuilderChoice(kind, python)))) for kind in get_args(BuilderKind)
        }
        found = _ask_the_driver()
        builders = []
        for kind, workers in pools.items():
            try:
                info = workers.builder(math.inf)
            except NoBuilder as error:
                problem, remedy = str(error.failure), _how_to_get(kind, error.failure.obstacle, python, found)
                builders.append(FoundBuilder(kind=kind, works=False, problem=problem, remedy=remedy))
                continue
            builders.append(_working(info, python))
            if selftest:
                from .selftest import run_selftest

                builders[-1] = replace(builders[-1], selftest=run_selftest(workers, info))
    return Checkup(
        buildprof=__version__,
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        packages={name: _version_of(name) for name in _PACKAGES},
        driver=found,
        builders=tuple(builders),
    )


def _ask_the_driver() -> Driver:
    with closing(Subprocess(memory=None)) as subproc:
        try:
            return subproc.call(_SECONDS_FOR_THE_DRIVER, describe_driver)
        except SubprocessFailed:
            return Driver()


def describe_driver() -> Driver:
    """Runs in a subprocess: a broken driver can hang or crash its caller."""
    cuda, version = driver(), ctypes.c_int()
    if cuda is None or cuda.cuDriverGetVersion(ctypes.byref(version)):
        return Driver()
    major, minor = divmod(version.value // 10, 100)
    return Driver(f"{major}.{minor}", tuple(FoundGpu(gpu.name, gpu.target) for gpu in visible_gpus()))


def _version_of(package: str) -> str | None:
    for name in (package, f"{package}-gpu"):
        for found in metadata.distributions(name=name):
            return found.version
    return None


def _working(info: BuilderInfo, python: str) -> FoundBuilder:
    remedy = None
    if info.needs_numpy:
        remedy = f"Run {_pip(python, 'numpy')}."
    elif info.cannot_run:
        remedy = "Name your GPU with --target, and check the engines where it is, with `buildprof run`."
    return FoundBuilder(
        kind=info.kind,
        works=True,
        version=info.version,
        python=info.python,
        gpu=info.gpu,
        targets=info.targets,
        runs_engines=not info.cannot_run,
        lacks=info.lacks,
        problem=info.cannot_run or None,
        remedy=remedy,
    )


def _how_to_get(kind: str, obstacle: Obstacle, python: str, found: Driver) -> str:
    # The plain package is for CUDA 13, which an older driver cannot run.
    older = found.cuda is not None and int(found.cuda.split(".")[0]) < 13
    package = {"tensorrt": "tensorrt", "rtx": "tensorrt-rtx"}[kind] + ("-cu12" if older else "")
    elsewhere = "If another Python has it, as on a Jetson or in NVIDIA's containers, name that with --builder-python."
    if obstacle == "no_gpu":
        return _GET_A_GPU
    if obstacle == "too_old":
        return f"Run {_pip(python, '--upgrade', package)}; on a Jetson, upgrade JetPack."
    if obstacle == "other":
        return f"Check that it suits the driver's CUDA version, or run {_pip(python, '--force-reinstall', package)}."
    if kind == "rtx":
        return f"Run {_pip(python, package)}. It builds on any CPU, for RTX GPUs."
    return f"{'Run' if found.gpus else 'It needs an NVIDIA GPU. With one, run'} {_pip(python, package)}. {elsewhere}"


def _pip(python: str, *arguments: str) -> str:
    quoted = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return f"`{quoted([python, '-m', 'pip', 'install', *arguments])}`"
