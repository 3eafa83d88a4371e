"""The latency of engines as a CUDA graph, at the `opt` shapes. Nothing else may use the GPU meanwhile."""

import math
import tempfile
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from buildprof.api.load import DeliveredRun
from buildprof.executor.worker_pool import BuilderChoice, Workers
from buildprof.graph.io.load import load_model
from buildprof.graph.scratch import Scratch
from buildprof.schema.trials import ChainPiece
from buildprof.util.subprocess_call import Subprocess
from buildprof.validate.accuracy import Tolerance
from buildprof.validate.engine_check import LatencyOptions, validate_engines
from buildprof.validate.given_inputs import input_for_timing

from .timed import save, saved


@contextmanager
def scratch_space():
    with closing(Subprocess(None)) as subproc, tempfile.TemporaryDirectory() as folder:
        yield Scratch(Path(folder), subproc, math.inf)


class LatencyMeter:
    """One worker times all the cases, since a classic one takes 10 s or more to start. It idles in between."""

    def __init__(self, builder, python, limit):
        self._choice, self._limit, self._workers, self._worker = BuilderChoice(builder, python), limit, None, None

    def measure(self, model, options, engines):
        """`engines` are pairs of an engine or run folder, and the file for its result."""
        self._workers = self._workers or Workers(self._choice)
        model, shapes = load_model(model, hashed=False), saved(options)["shapes"]
        cannot_run = self._workers.builder(math.inf).cannot_run
        with scratch_space() as scratch:  # which holds the inputs
            inputs = [input_for_timing(model, {name: tuple(it["opt"]) for name, it in shapes.items()}, scratch)]
            for path, result in engines:
                chain = DeliveredRun.open(path, ()).chain if path.is_dir() else [ChainPiece(str(path))]
                save(result, {"ms": None, "note": cannot_run} if cannot_run else self._timed(chain, model, inputs))

    def _timed(self, chain, model, inputs):
        if not (self._worker and self._worker.alive):
            self._worker = self._workers.take().result()
            self._workers.stop_idle()  # a spare would start during the timing
        ask = partial(self._worker.ask, seconds=self._limit)
        check = validate_engines(ask, "", chain, model, inputs, Tolerance(math.inf), LatencyOptions(200, True))
        if check.latency_ms is None:
            self._worker.kill()  # a CUDA error stays with its process
            raise RuntimeError(check.note)
        is_a_graph = "without a CUDA graph" not in check.note
        return {"ms": check.latency_ms, "gpu_bytes": check.gpu_memory_bytes, "cuda_graph": is_a_graph}

    def close(self):
        if self._workers:
            self._workers.close()
