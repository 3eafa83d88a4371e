"""A run's engines, loaded in the caller's own process."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from buildprof.runtime.buildprof_runtime import Chain, ChainError
from buildprof.runtime.buildprof_runtime import load as load_chain
from buildprof.schema.events import Delivery, RunStarted
from buildprof.schema.recipe import file_of
from buildprof.schema.trials import ChainPiece
from buildprof.store.journal import read_run
from buildprof.store.run_folder import RunFolder
from buildprof.util.errors import InputError
from buildprof.util.files import StrPath
from buildprof.util.units import listed


@dataclass(frozen=True)
class DeliveredRun:
    """What a run folder holds."""

    folder: RunFolder
    start: RunStarted
    delivery: Delivery
    chain: list[ChainPiece]

    @staticmethod
    def open(path: StrPath, plugins: Sequence[StrPath]) -> DeliveredRun:
        folder = RunFolder(Path(path))
        folder.check_holds_run()
        run = read_run(folder.events)
        if run.delivery is None:
            raise InputError(f"The run in {folder.root} gave no engine. Its report.html says why.")
        chain = [
            ChainPiece(
                str(file_of(folder.events, piece.engine)),
                piece.tensors,
                tuple(replace(it, file=str(file_of(folder.events, it.file))) for it in piece.weights),
                piece.data_sizes,
            )
            for piece in run.delivery.pieces
        ]
        files = (file for piece in chain for file in (piece.engine, *(it.file for it in piece.weights)))
        if missing := [file for file in files if not os.path.isfile(file)]:
            raise InputError(f"{missing[0]} is missing. Restore it, or run buildprof build {folder.recipe}.")
        if (needed := run.delivery.settings.plugins) and not plugins:  # a run folder may come from anyone
            raise InputError(f"These engines need plugins ({listed(needed)}). Name each with --plugin.")
        return DeliveredRun(folder, run.start, run.delivery, chain)


class Engines:
    """One engine or a chain of them, on the GPU. Get one from `load`; close it, or use it in a `with`."""

    def __init__(self, chain: Chain) -> None:
        self._chain: Chain | None = chain
        self._turn = threading.Lock()
        self.inputs: tuple[str, ...] = tuple(chain.inputs)
        self.outputs: tuple[str, ...] = tuple(chain.outputs)

    def infer(self, feeds: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """The outputs by name, for inputs by name at any shape that the engines were built for."""
        with self._turn, _as_input_errors():
            if self._chain is None:
                raise InputError("These engines are closed. Load them again.")
            return self._chain.infer(feeds)

    def close(self) -> None:
        with self._turn:
            if self._chain:
                self._chain.close()
            self._chain = None

    def __enter__(self) -> Engines:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def load(
    folder: StrPath, *, cuda_graph: bool = False, device: int = 0, plugins: Sequence[StrPath] = (), verify: bool = True
) -> Engines:
    """The engines that manifest.json in `folder` describes. This Python needs a GPU, and the TensorRT that built them.

    With `cuda_graph`, calls at the same shapes as the last replay one CUDA graph, where the engines allow it.
    Turn `verify` off for engines that you have built again yourself.
    """
    run = RunFolder(Path(folder))
    if run.events.is_file():
        run.check_holds_run()
    if not (run.root / "manifest.json").is_file():
        if run.events.is_file():
            raise InputError(f"The run in {run.root} gave no engine. Its report.html says why.")
        run.check_is_not_of_several("manifest.json")
        raise InputError(
            f"{run.root} holds no run (it has no manifest.json). Name the --out folder of one, or a copy of it."
        )
    with _as_input_errors():
        return Engines(load_chain(folder, cuda_graph=cuda_graph, device=device, plugins=plugins, verify=verify))


@contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except (ChainError, OSError) as error:
        raise InputError(f"Cannot run the engines: {error}.") from None
