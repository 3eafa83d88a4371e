"""Loading a plan in a worker, to ask it for its bindings and layers."""

from __future__ import annotations

import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgspec

from buildprof.executor.worker_pool import BuilderChoice, NoBuilder, WorkerFailed, Workers
from buildprof.schema.bindings import Binding
from buildprof.util.errors import InputError

from .plan_header import PlanHeader

_START_SECONDS = _LOAD_SECONDS = 600


class NotLoaded(Exception):
    """The message says why, and what would load it."""


class Answers(msgspec.Struct, frozen=True):
    bindings: tuple[Binding, ...]
    layer_info: str | None
    weight_bytes: int | None


def deserialize(plan: PlanHeader, python: str | None, plugins: tuple[str, ...]) -> Answers:
    if python and not shutil.which(python):
        raise InputError(f"Cannot run {python}. Give --builder-python a Python that has TensorRT.")
    if absent := [path for path in plugins if not Path(path).is_file()]:
        raise InputError(f"The plugin library {absent[0]} does not exist. Check the path.")
    needs = f"It needs a GPU of the kind that it was built for, and {plan.made_by}"
    remedy = f"{needs} (see --builder-python). Elsewhere, give --layer-info or --log."
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Workers(BuilderChoice(plan.builder, python, plugins=plugins))) as workers,
    ):
        try:
            builder = workers.builder(time.monotonic() + _START_SECONDS)
            if not builder.gpu:
                raise NotLoaded(f"CUDA finds no GPU here. {remedy}")
            worker = workers.take().result()
        except (InputError, WorkerFailed) as error:
            reason = str(error.failure if isinstance(error, NoBuilder) else error).rstrip(".")
            raise NotLoaded(f"{reason}. {remedy}") from None
        path = plan.path.absolute()
        if plan.content:
            path = Path(folder, "plan")
            path.write_bytes(plan.content)
        reply = worker.ask({"job": "inspect", "engine": str(path), "offset": plan.offset}, _LOAD_SECONDS)
    if reply.status == "done":
        return msgspec.convert(reply.value, Answers)
    said = " ".join(reply.error.split())[:600].rstrip(".") or f"it had not finished after {reply.seconds:.0f} s"
    if "plugin" in said.lower():
        remedy = "Name its plugin library with --plugin."
    elif "hostcode" in said.lower().replace(" ", ""):
        remedy = "It holds host code, which buildprof does not run. Give the file of trtexec --exportLayerInfo."
    raise NotLoaded(f"{builder} refused it ({said}). {remedy}")
