"""A request's files, packed so that it can run on a machine that shares no disk with this one."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from buildprof.graph.walk import all_tensors
from buildprof.graph.weights import extent_of, is_external

_CHUNK_BYTES = 32 << 20


@dataclass
class Parcel:
    """In `request`, each path has become a name within the folder that the node will make for it."""

    request: dict[str, Any]
    sent: dict[str, Path] = field(default_factory=dict)
    wanted: dict[str, Path] = field(default_factory=dict)  # where each file that comes back belongs


def with_paths(request: Mapping[str, Any], read: Callable[[str], str], written: Callable[[str], str]) -> dict[str, Any]:
    """A copy in which the files that the job reads, and those that it writes, have gone through these functions."""
    changed = copy.deepcopy(dict(request))
    if changed["job"] == "run":
        changed["plans"] = list(map(read, changed["plans"]))
        changed["cases"] = [(read(inputs), written(outputs)) for inputs, outputs in changed["cases"]]
        return changed
    settings = changed["settings"]
    changed["model"] = read(changed["model"])
    changed["engine"] = changed["engine"] and written(changed["engine"])
    settings["calibration_cache"] = settings["calibration_cache"] and read(settings["calibration_cache"])
    return changed


def pack(request: Mapping[str, Any]) -> Parcel:
    parcel, numbers = Parcel({}), itertools.count()

    def named(files: dict[str, Path], path: str) -> str:
        files[name := f"{next(numbers)}/file"] = Path(path)
        return name

    parcel.request = with_paths(request, functools.partial(named, parcel.sent), functools.partial(named, parcel.wanted))
    if name := parcel.request.get("model"):
        model = parcel.sent[name]
        for tensor in filter(is_external, all_tensors(onnx.load(model, "protobuf", load_external_data=False).graph)):
            parcel.sent[extent_of(tensor, Path(name)).path.as_posix()] = extent_of(tensor, model).path
    return parcel


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, _CHUNK_BYTES), b"")
