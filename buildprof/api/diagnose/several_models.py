"""Several models in one run. Each has an ordinary run folder; jobs, workers and the deadline are shared."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from buildprof.graph.io.load import load_model
from buildprof.graph.model import Model
from buildprof.graph.shapes.profiles import for_inputs_of
from buildprof.report.model_index import ModelEnding, index_data, index_html
from buildprof.report.models_progress import ModelsProgress
from buildprof.search.shared_jobs import SHARE, Share, SharedJobs
from buildprof.store.run_folder import DEFAULT_PARENT, RunFolder, default_folder, default_folders_of
from buildprof.util.errors import InputError, suggest
from buildprof.util.files import StrPath, read_bytes
from buildprof.util.waiting import wait_for_any

from ..result import Result
from . import one_model
from .export_folder import Export
from .keywords import Request
from .surroundings import Company, shapes_in

_MOST_MODELS_OPEN = 8
_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_STOP = 0.2, 3.0


def diagnose_several(export: Export, request: Request) -> Result:
    """One model's failure stops no other. An error is raised only if it kept every one from starting."""
    began = time.monotonic()
    inputs = inputs_in_order(export, request)
    out = _folder_for(export, request)
    company, jobs = Company([export.models[name] for name in inputs], began), SharedJobs()
    screen = ModelsProgress(out, export.models, began=began, quiet=not request.progress, verbose=request.verbose)
    screen.open(export.left)

    def one(place: int, name: str) -> Result:
        if jobs.interrupted.is_set():
            raise KeyboardInterrupt
        SHARE.set(Share(jobs, place))
        resume = request.resume and RunFolder(out / name).has_begun
        own = replace(request, out=out / name, inputs=inputs[name], progress=False, resume=resume)
        return one_model.diagnose(export.models[name], own, company)

    def index() -> dict[str, Any]:
        endings = [_ending(name, export.models[name], out, run) for name, run in runs.items()]
        data = index_data(export.name, endings, export.left, time.monotonic() - began)
        for name, text in (("report.json", json.dumps(data, indent=1) + "\n"), ("report.html", index_html(data))):
            with RunFolder(out).writing(name) as partial:
                partial.write_bytes(text.encode())
        return data

    with ThreadPoolExecutor(_MOST_MODELS_OPEN, "model") as threads:
        runs = {name: threads.submit(one, place, name) for place, name in enumerate(inputs)}
        try:
            while pending := [it for it in runs.values() if not it.done()]:
                wait_for_any(pending, _SECONDS_BETWEEN_LOOKS)
                if screen.look([name for name, it in runs.items() if not it.done()]):
                    index()  # so that a run that is killed can be found, and resumed
        finally:
            jobs.interrupted.set()
            until = time.monotonic() + _SECONDS_TO_STOP
            for run in runs.values():  # builds end as stopped, not as killed from outside
                wait_for_any([run], until - time.monotonic())
            company.workers.end()
            threads.shutdown()
            errors = [it.exception() for it in runs.values()]
            if (has_begun := screen.has_news or not all(errors)) and out.is_dir():
                screen.close(data := index())
    if bug := next((it for it in errors if it and not isinstance(it, InputError | OSError)), None):
        raise bug
    if not has_begun and errors[0]:
        if request.out is None:
            with contextlib.suppress(OSError):
                out.rmdir()
        raise errors[0]
    return Result(out, data)


def inputs_in_order(export: Export, request: Request) -> dict[str, StrPath | None]:
    """Each model's name, the smallest first, with --inputs if they are its own. Refuses flags that suit no model."""
    for_one = {"command": request.command, "log": request.log, "calibration-cache": request.settings.calibration_cache}
    for flag, value in for_one.items():
        if value and len(export.models) > 1:
            raise InputError(f"--{flag} belongs to one model. Name that .onnx file alone.")
    models: dict[str, Model] = {}
    for name, path in export.models.items():
        with contextlib.suppress(InputError):  # which its own run reports
            models[name] = load_model(path, hashed=False)
    inputs = request.inputs
    takers = [name for name, model in models.items() if inputs and shapes_in(Path(inputs), model)]
    if len(models) == len(export.models):
        for pattern, shape in itertools.chain.from_iterable(it.items() for it in request.profiles):
            if not any(for_inputs_of(model, {pattern: shape}) for model in models.values()):
                known = dict.fromkeys(it.name for model in models.values() for it in model.inputs)
                raise InputError(f"None of the models has an input named '{pattern}'. {suggest(pattern, known)}")
    if inputs and models and not takers:
        if os.path.isfile(inputs) and len(export.models) > 1:
            raise InputError(f"{inputs} does not hold all the inputs of any of the models, as plain arrays by name.")
        takers = list(models)  # which then say what is wrong with it
    order = sorted(export.models, key=lambda name: models[name].size if name in models else sys.maxsize)
    return {name: inputs if name in takers else None for name in order}


def _folder_for(export: Export, request: Request) -> Path:
    resume, overwrite = request.resume, request.overwrite
    if resume and overwrite:
        raise InputError("--resume keeps the earlier run and --overwrite removes it. Give one of them.")
    if request.out is None:
        return _default_folder(export, resume=resume, overwrite=overwrite)
    out = Path(request.out)
    if os.path.isfile(out):
        raise InputError(f"{out} is a file. Give --out a folder.")
    if os.path.lexists(RunFolder(out).events):
        raise InputError(f"{out} holds the run of a single model. Give another --out.")
    for name in () if RunFolder(out).own.path.exists() else ("report.json", "report.html"):
        if os.path.lexists(out / name):
            raise InputError(f"{out / name} exists, and a run would write there. Give another --out.")
    if resume and not any(RunFolder(out / name).has_begun for name in export.models):
        raise InputError(f"There is no run to resume in {out}. Check --out, or drop --resume.")
    return out


def _default_folder(export: Export, *, resume: bool, overwrite: bool) -> Path:
    """The last run of these very files if one is wanted, or else a new folder."""
    if resume or overwrite:
        if same := [it for it in default_folders_of(export.name) if _were_run(export.models.values(), it)]:
            return max(same, key=lambda it: (it / "report.json").stat().st_mtime_ns)
        if resume:
            raise InputError(f"There is no run of these models to resume in {DEFAULT_PARENT}. Name one with --out.")
    return default_folder(export.name, "", resume=False, overwrite=False)


def _were_run(models: Iterable[Path], out: Path) -> bool:
    with contextlib.suppress(InputError, ValueError, KeyError, TypeError):
        folders = [
            RunFolder(out / it["folder"]) for it in json.loads(read_bytes(out / "report.json", "report"))["models"]
        ]
        seen = {os.path.realpath(path) for it in folders if (path := it.model_as_last_seen())}
        return bool(seen) and seen <= set(map(os.path.realpath, models))
    return False


def _ending(name: str, model: Path, out: Path, run: Future[Result]) -> ModelEnding:
    error = run.exception() if run.done() else KeyboardInterrupt()
    if error is None:
        return ModelEnding(name, model, run.result().report)
    return ModelEnding(
        name, model, None, str(error) if isinstance(error, Exception) else None, (out / name / "report.html").exists()
    )
