"""A run under way: a claimed folder, a record, an executor, and a report however the run ends."""

from __future__ import annotations

import importlib
import os
import platform
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.console import Console

from buildprof.artifacts.destination import Destination
from buildprof.executor.build_executor import BuildExecutor
from buildprof.executor.pool_protocol import Pool
from buildprof.executor.timing_cache import SharedCache
from buildprof.graph.digests import architecture_digest
from buildprof.graph.fp16.converter import Fp16Converter
from buildprof.graph.model import describe_value
from buildprof.graph.older_opset import in_older_forms
from buildprof.graph.scratch import Scratch
from buildprof.graph.simplify.pipeline import Preparation
from buildprof.graph.variant import Variant
from buildprof.report.terminal import Progress, plain, print_verdict
from buildprof.schema.events import FORMAT as EVENTS_FORMAT
from buildprof.schema.events import AnyEvent, Found, ModelSummary, RunFinished, RunStarted
from buildprof.schema.findings import Finding
from buildprof.schema.options import Options
from buildprof.schema.settings import Settings, describe
from buildprof.schema.shapes import Profile
from buildprof.search.job import Job
from buildprof.store.cache import Cache
from buildprof.store.engines import EngineCache
from buildprof.store.journal import Journal
from buildprof.store.models import ModelStore
from buildprof.store.run_folder import RunFolder
from buildprof.util.subprocess_call import Subprocess
from buildprof.util.units import counted
from buildprof.version import __version__

from ..report import write_reports
from ..result import Result
from .resume import brought_up_to_date, carry_over, resumable, retire_stale_result


@dataclass
class ActiveRun(Destination):
    executor: BuildExecutor
    _cleanup: ExitStack
    cache: Cache | None = None
    result: Result | None = None
    reused: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        job = self.job
        self._fp16_converter = (
            Fp16Converter(job.model, self.folder.work, self.journal.emit) if job.converts_to_fp16 else None
        )

    @property
    def has_converted_to_fp16(self) -> bool:
        return self._fp16_converter is not None and self._fp16_converter.has_converted

    def scratch(self) -> Scratch:
        """With a subprocess of its own, so that work in one does not wait for another's."""
        subproc = self._cleanup.enter_context(closing(Subprocess(self.job.memory)))
        options = self.job.options
        has_fp16_flag = options.settings.fp16 and "fp16" not in options.builder.lacks
        misreads = options.traits.misreads_new_opsets
        return Scratch(
            self.folder.work,
            subproc,
            options.until,
            self._fp16_converter,
            has_fp16_flag,
            misreads,
            references=self.job.references,
        )

    def store(self, seconds_to_simplify: float) -> ModelStore:
        job = self.job

        def simplified(profiles: tuple[Profile, ...], simplifiers: Sequence[str]) -> Variant:
            keep_tensor_names = bool(job.options.settings.calibration_cache)
            preparation = Preparation(job.model, profiles, self.scratch(), self.journal.emit, keep_tensor_names)
            return preparation.run(simplifiers, min(seconds_to_simplify, preparation.scratch.seconds_left))

        return ModelStore(Variant(job.model, job.profiles, self.scratch()), simplified)

    def search_options(self) -> Options:
        """The job's, with what only the executor knows."""
        options = self.job.options
        # A cluster's nodes keep no engine to refit.
        return options if self.executor.can_pause else replace(options, traits=replace(options.traits, can_refit=False))


@contextmanager
def start_run(
    job: Job,
    workers: Pool[Any],
    out: Path,
    *,
    progress: bool,
    overwrite: bool,
    verbose: bool = False,
    resume: bool = False,
    update: bool = False,
    keep: tuple[Path, ...] = (),
) -> Iterator[ActiveRun]:
    """The body ends the record with RunFinished. If it raises, the run is reported as interrupted.

    With `update`, a run of the same graph that the folder holds is brought up to date.
    """
    folder, options, settings = RunFolder(out), job.options, job.options.settings
    named = (settings.calibration_cache, settings.timing_cache, *settings.plugins)
    inputs = [job.model.source, *keep, *(Path(path) for path in named if path)]
    # Loading matplotlib takes over a second, which can pass during the first build.
    threading.Thread(target=importlib.import_module, args=["buildprof.report.html"]).start()
    lasting = None if job.cold else Cache.of_the_user()
    with folder.claimed(resume=resume or update, overwrite=overwrite, inputs=inputs):
        earlier = resumable(folder, job) if resume and folder.has_begun else None
        earlier, retired = brought_up_to_date(folder, job) if update else (earlier, None)
        console = Console(stderr=True, quiet=not progress, highlight=False)
        screen = Progress(console, began=job.began, verbose=verbose, folder=out)
        delivered = earlier.delivery if earlier else None

        def listener(event: AnyEvent) -> None:
            folder.hear(event)
            screen.show(event)

        journal = Journal(folder.events, _opening(job), job.began, listener, earlier)
        carry_over(folder, job, journal, delivered)
        model_and_shapes = f"{job.model.source_digest}{job.profiles}"
        cache = SharedCache.choose(options.builder, settings, model_and_shapes, folder.work, cold=job.cold)
        if cache and job.command == "diagnose" and not settings.timing_cache:
            cache.judge_cold(job.model.digest)
        executor = BuildExecutor(
            workers,
            folder,
            journal,
            memory=job.memory,
            until=options.until,
            cache=cache,
            engines=EngineCache(lasting, options.builder) if lasting else None,
        )
        screen.running = lambda: list(executor.running.values())
        cleanup = ExitStack()
        current = ActiveRun(job, folder, journal, executor, cleanup, lasting)
        earlier_trials = set(journal.run.trials)
        try:
            with screen, closing(workers), closing(executor), cleanup:
                for finding in builder_findings(job):
                    journal.emit(Found(finding))
                if retired:
                    message = f"The result from before is in {retired.name}/."
                    journal.emit(Found(Finding("earlier_result_kept", message, "note")))
                if lasting and lasting.is_open_to_all:
                    message = f"{lasting.folder} is not used: any user could write to it, and an engine is code."
                    journal.emit(Found(Finding("cache_unsafe", f"{message} Run chmod o-w on it, or name another.")))
                yield current
                retire_stale_result(folder, journal)
        except BaseException:
            journal.emit(RunFinished("interrupted"))
            raise
        finally:
            reused = _note_reuse(current, earlier_trials)
            journal.close()
            folder.clear_work(keep_engines=journal.run.outcome != "built")
            current.result = write_reports(out)
            if progress:
                print_verdict(Console(highlight=False), journal.run, out, screen.warned)
                Console(highlight=False, stderr=True).print(plain(reused), soft_wrap=True)


def _note_reuse(run: ActiveRun, earlier_trials: set[int]) -> str:
    trials = [it for number, it in run.journal.run.trials.items() if number not in earlier_trials]
    pieces = sum(it.result.cached and it.start.role == "piece" for it in trials)
    builds = len(run.executor.store.recalled & earlier_trials)
    parts = list(run.reused)
    if pieces:
        parts.append(counted(pieces, "compiled piece"))
    if builds:
        parts.append(f"{counted(builds, 'earlier build')} in this folder")
    message = f"Reused {', and '.join(parts) or 'no cached plan or compiled piece'}."
    if parts:
        with suppress(OSError):  # a full disk is reported already
            run.journal.emit(Found(Finding("reused", message, "note")))
    return message


def _opening(job: Job) -> RunStarted:
    model = job.model
    inputs, outputs = (
        {it.name: describe_value(it) for it in side} for side in (model.inputs, model.proto.graph.output)
    )
    return RunStarted(
        format=EVENTS_FORMAT,
        command=job.command,
        buildprof=__version__,
        started=datetime.now().astimezone().isoformat(" ", "seconds"),
        system=f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        model=ModelSummary(
            model.source.name,
            model.source_digest,
            model.size,
            model.weight_bytes,
            inputs,
            outputs,
            architecture_digest(model),
        ),
        builder=job.options.builder,
        settings=job.options.settings,
        profiles=job.profiles,
        budget=job.options.stated_budget,
        deadline=job.deadline,
        jobs=job.options.jobs,
        strategy=job.strategy,
    )


def builder_findings(job: Job) -> Iterator[Finding]:
    builder, settings = job.options.builder, job.options.settings
    asked = settings.changes_from(Settings())
    for name in builder.lacks:
        if name in asked and name != "fp16":  # the model is converted instead
            remedy = "Use a builder that has it, or leave it out."
            if name in ("bf16", "int8") and "fp16" not in builder.lacks:
                remedy = "Leave it out: either this version or this GPU lacks that precision."
            elif name in ("bf16", "int8", "fp8"):
                remedy = f"It takes precisions from the model: export or convert the model to {name.upper()}."
            message = f"{builder} has no setting for {describe({name: asked[name]})}, so that was not applied. {remedy}"
            yield Finding("setting_unsupported", message)
    if settings.fp16 and "fp16" in builder.lacks and not job.converts_to_fp16:
        message = (
            f"{builder} has no FP16 flag, and an engine of a converted model could not be refitted from your ONNX. "
            "So --fp16 was not applied. Export the model in FP16, or ask for no refittable or stripped engine."
        )
        yield Finding("setting_unsupported", message)
    if absent := [source for source in settings.tactic_sources or () if source not in builder.tactic_sources]:
        yield Finding("setting_unsupported", f"{builder} has no tactic source {' or '.join(absent)}. Leave it out.")
    if job.options.traits.misreads_new_opsets and in_older_forms(job.model) is not job.model:
        message = (
            f"{builder} ignores a reduction's axes (opset 18) and a Shape's start and end (opset 15). So it is given "
            "those nodes in their older forms. Your own build of this file is likely to fail, or to be wrong."
        )
        yield Finding("opset_lowered", message)
    if builder.targets:
        message = (
            f"This run builds for {', '.join(builder.targets)} GPUs. For others, give --target (such as sm86,sm120)."
        )
        yield Finding("rtx_target", message, "note")
