"""Which models of an exporter's folder to build, and what to call them."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildprof.graph.shapes.export_configs import config_folder
from buildprof.store.run_folder import DEFAULT_PARENT
from buildprof.util.errors import InputError
from buildprof.util.own_files import LIST_NAME, OwnFiles

_DEEPEST = 2
_VARIANT = re.compile(
    r"([._-](b?fp?(16|32)|q?u?int[48]|q[48](f16)?|bnb4|quant(ized)?|optimized|O[1-4]|avx2|avx512|vnni|arm64))+$",
    re.IGNORECASE,
)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TAKEN_NAMES = ("report.html", "report.json", "events.jsonl")


@dataclass(frozen=True)
class Export:
    name: str
    models: dict[str, Path]  # by the name of each one's run folder
    left: dict[Path, str]  # other forms of those, and why


def find_export(paths: Sequence[Path]) -> Export:
    """A file that is named is always built."""
    chosen: dict[str, Path] = {}
    left: dict[Path, str] = {}
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"The model {path} does not exist. Check the path.")
        files = _models_under(path) if path.is_dir() else [path]
        left |= (spare := _other_forms(files))
        chosen |= {os.path.abspath(it): it for it in files if it not in spare}
    left = {path: why for path, why in left.items() if os.path.abspath(path) not in chosen}
    name = Path(os.path.abspath(paths[0] if paths[0].is_dir() else paths[0].parent)).name
    return Export(name or "models", _named(list(chosen.values())), left)


def siblings_of(model: Path) -> list[Path]:
    """The others of its export. A folder with no config may hold anything, so only its encoders count."""
    folder = model.absolute().parent
    if os.path.isfile(folder.parent / "model_index.json"):
        files, is_an_export = list(_files(folder.parent, 1)), True
    else:
        files, is_an_export = list(_files(folder, 0)), os.path.isfile(config_folder(model.absolute()) / "config.json")
    models = [it for it in files if _is_onnx(it) and (is_an_export or "encoder" in it.name.lower())]
    spare = _other_forms(models)
    return [it for it in models if it not in spare and _plain(it) != _plain(model.absolute())]


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _files(folder: Path, depth: int) -> Iterator[Path]:
    """Not what buildprof itself wrote."""
    try:
        paths = sorted(it for it in folder.iterdir() if not it.name.startswith("."))
    except OSError:
        return
    for path in paths:
        if not os.path.isdir(path):
            yield path
        elif depth and path.name != DEFAULT_PARENT.name and not _holds_a_run(path):
            yield from _files(path, depth - 1)


def _holds_a_run(folder: Path) -> bool:
    return any(os.path.exists(folder / it) for it in (LIST_NAME, "events.jsonl"))


def _models_under(folder: Path) -> list[Path]:
    files = list(_files(folder, _DEEPEST))
    if _holds_a_run(folder):  # which was given the export's own folder as --out
        written = {folder / it.path for it in OwnFiles(folder).entries()}
        files = [it for it in files if it not in written]
    if models := list(filter(_is_onnx, files)):
        return models
    weights = next((it.name for it in files if it.suffix.lower() in _WEIGHTS), None)
    holds = f"PyTorch weights ({weights}), but no .onnx file" if weights else "no .onnx file"
    raise InputError(
        f"{folder} holds {holds}. Export the model first: with `optimum-cli export onnx --model "
        "CHECKPOINT NEW_FOLDER` for Transformers and Diffusers, or else with torch.onnx.export."
    )


def _plain(path: Path) -> Path:
    return path.with_name(f"{_VARIANT.sub('', path.stem) or path.stem}.onnx")


def _other_forms(files: Sequence[Path]) -> dict[Path, str]:
    """TensorRT needs both branches of an If to give one shape, so a merged decoder gives way to its halves."""
    first: dict[Path, Path] = {}
    for path in sorted(files, key=lambda it: (_plain(it).stem != it.stem, "32" not in it.stem, "16" not in it.stem)):
        first.setdefault(_plain(path), path)
    spare = {it: f"another form of {first[_plain(it)].name}" for it in files if first[_plain(it)] != it}
    for plain, path in first.items():
        if (whole := plain.stem.removesuffix("_merged")) != plain.stem:
            names = whole, f"{whole.removesuffix('_model')}_with_past{'_model' * whole.endswith('_model')}"
            halves = [first[it].name for name in names if (it := plain.with_stem(name)) in first]
            if len(halves) == 2:
                spare[path] = f"{' and '.join(halves)} in one file"
    return spare


def _named(files: Sequence[Path]) -> dict[str, Path]:
    """By the file; or by its folder, for a pipeline's unet/model.onnx and wherever two files have one name."""
    folders = {it: Path(os.path.abspath(it)).parent for it in files}
    named: dict[str, Path] = {}
    for path, folder in folders.items():
        name = path.stem.strip(". ") or "model"
        if len(set(folders.values())) > 1 and folder.name:
            if _plain(path).stem == "model":
                name = folder.name + name.removeprefix("model")
            elif sum(it.stem == path.stem for it in files) > 1:
                name = f"{folder.name}-{name}"
        taken = {it.lower() for it in (*named, *_TAKEN_NAMES)}
        names = (f"{name}-{count}" if count > 1 else name for count in itertools.count(1))
        named[next(it for it in names if it.lower() not in taken)] = path
    return named
