"""A Dask cluster as the executor's pool of workers."""

from __future__ import annotations

import contextlib
import math
import time
import uuid
from concurrent.futures import Future
from pathlib import Path

from distributed import Client
from msgspec.structs import replace

from buildprof.schema.trials import BuilderInfo, Memory
from buildprof.util.errors import InputError
from buildprof.version import __version__

from ..worker_pool import BuilderChoice
from . import node
from .remote import Placement, RemoteWorker

_SECONDS_TO_CONNECT = 10
_HOW_TO_DECLARE_A_GPU = "Start one Dask worker for each GPU, with CUDA_VISIBLE_DEVICES set and --resources GPU=1."


class ClusterWorkers:
    """It uses the workers that the cluster has when the run starts."""

    def __init__(self, address: str, choice: BuilderChoice, *, memory: int | None, cold: bool) -> None:
        try:
            self._client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {address} ({error}). Check --cluster.") from None
        plugins = tuple(Path(plugin).read_bytes() for plugin in choice.plugins)
        self._order = node.Order(uuid.uuid4().hex, choice, plugins, memory, shares_cache=not cold)
        self._info: BuilderInfo | None = None
        self.slots: int | None = None

    def builder(self, until: float) -> BuilderInfo:
        self._info = self._info or self._choose_nodes(until)
        return self._info

    def _choose_nodes(self, until: float) -> BuilderInfo:
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        with_gpu = {address: it for address, it in workers.items() if it["resources"].get("GPU")}
        if not workers:
            raise InputError("The cluster has no workers. Start some with `dask worker`, and run this again.")
        if any(it["resources"]["GPU"] != 1 for it in with_gpu.values()):
            raise InputError(f"A worker has several GPUs, and its builds would share one. {_HOW_TO_DECLARE_A_GPU}")
        if self._order.choice.kind != "rtx" and not self._order.choice.targets:
            workers = with_gpu or workers
        builders = self._builders_on(list(workers), until)
        first = next(iter(builders.values()))
        if len(kinds := {str(info): address for address, info in builders.items()}) > 1:
            found = "; ".join(f"{kind} at {address}" for kind, address in kinds.items())
            raise InputError(f"The cluster mixes builders ({found}). Pieces must come from one: use identical workers.")
        times_tactics = first.kind == "tensorrt"
        if times_tactics and not with_gpu:
            raise InputError(f"{first} needs a GPU for each trial, and no worker declares one. {_HOW_TO_DECLARE_A_GPU}")

        def count_slots(nodes: list[str]) -> None:
            self.slots = len(nodes) if times_tactics else sum(workers[it]["nthreads"] for it in nodes)

        nodes = list(workers)
        count_slots(nodes)
        self._placement = Placement(self._client, self._order, nodes, {"GPU": 1} if times_tactics else {}, count_slots)
        return replace(first, gpus=())  # Dask, not the scheduler, hands the GPUs out

    def _builders_on(self, addresses: list[str], until: float) -> dict[str, BuilderInfo]:
        tasks = {it: self._client.submit(node.describe, self._order, workers=[it], pure=False) for it in addresses}
        builders = {}
        for address, task in tasks.items():
            try:
                seconds = None if math.isinf(until) else max(0.0, until - time.monotonic())
                version, builders[address] = task.result(timeout=seconds)
            except TimeoutError:
                raise InputError(f"{address} had no builder by the deadline. Is buildprof installed there?") from None
            except Exception as error:  # whatever went wrong there, in the words that it has
                raise InputError(f"The worker {address} cannot build: {error}") from None
            if version != __version__:
                raise InputError(f"{address} has buildprof {version}, and this is {__version__}. Install the same.")
        return builders

    def has_a_builder(self) -> bool:
        return True  # its nodes keep their own workers warm

    def on_gpu(self, index: int) -> ClusterWorkers:
        return self

    def room(self) -> Memory:
        """The nodes have their own."""
        return Memory(math.inf, math.inf)

    def need(self, weight_bytes: int) -> Memory:
        return Memory(0, 0)

    def take(self, to_compile: bool = False) -> Future[RemoteWorker]:
        worker: Future[RemoteWorker] = Future()
        worker.set_result(RemoteWorker(self._placement))
        return worker

    def keep_ready(self, count: int) -> None:
        """The nodes keep their own builders warm."""

    def start_to_refit(self, count: int, like: BuilderInfo) -> None:
        """The nodes refit nothing."""

    def stop_idle(self) -> None:
        """None is on this machine."""

    def give_back(self, worker: Future[RemoteWorker], has_compiled: bool = False) -> None:
        """There is nothing to return: each job is placed anew."""

    def close(self) -> None:
        if self._client.status == "running":
            with contextlib.suppress(OSError):
                self._client.run(node.close, self._order.run, on_error="ignore")
        self._client.close()
