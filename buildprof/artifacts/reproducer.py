"""culprit.onnx, the smallest part that shows the problem, and culprit.md, a bug report to go with it."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from buildprof.bottleneck.failures import error_text
from buildprof.bottleneck.located import Culprit
from buildprof.bottleneck.probes import OutOfTime
from buildprof.graph.io.anonymize import save_for_sending
from buildprof.graph.io.weights import data_file_of, saved_digest
from buildprof.graph.ops import op_counts
from buildprof.graph.partition.subgraphs import Subgraph, with_concats_trimmed
from buildprof.graph.scratch import TransformError
from buildprof.graph.variant import Piece, Variant
from buildprof.schema.events import Blamed, Found
from buildprof.schema.findings import Bottleneck, Finding
from buildprof.schema.settings import Settings, describe
from buildprof.schema.trials import BuildInput, TrialResult
from buildprof.util.files import copy_file
from buildprof.util.secrets import mask_secrets, without_folders
from buildprof.util.units import format_seconds

from .destination import Destination

Probe = Callable[[str, Piece, float], TrialResult]  # takes a label and a limit; may raise OutOfTime
_MODEL, _TEXT = "culprit.onnx", "culprit.md"
_BUDGETS_THAT_SHOW_IT = 2
_SECONDS_TO_CONFIRM = 20.0


@dataclass(frozen=True)
class Problem:
    variant: Variant
    result: TrialResult  # of the whole model's build
    bottleneck: Bottleneck
    culprits: Sequence[Culprit]  # the worst first


def write_reproducer(run: Destination, problem: Problem, probe: Probe, *, real_weights: bool) -> None:
    result, folders = problem.result, _private_folders(run)
    try:
        parts = list(_parts_to_try(problem, run.job.options.slow_seconds))
    except TransformError:
        return
    if not parts:
        return
    broke, symptom = not result.cut_short and not result.built, "is slow to build."
    if broke:
        symptom = f"{'crashes' if result.status == 'crashed' else 'fails'} to build:\n\n    {error_text(result)}"
    for cut, seconds in parts:
        part, path = problem.variant.as_built(cut), Path(tempfile.mkdtemp(dir=run.folder.work), _MODEL)
        save_for_sending(part.model, path, folders, real_weights=real_weights)
        build_input = BuildInput(path, saved_digest(path), part.profiles, part.model.size, part.model.weight_bytes)
        limit = result.seconds + _SECONDS_TO_CONFIRM if broke else min(seconds / 2, _SECONDS_TO_CONFIRM)
        try:
            ended: TrialResult | None = probe(_MODEL, Piece(build_input, part.model, range(0)), limit)
        except OutOfTime:
            ended = None
        confirmed, evidence = _judged(ended, result.status if broke else "timeout")
        if confirmed:
            break
    text = _bug_report(run, part, f"In that model, this part {symptom}\n\n{evidence}", real_weights)

    run.folder.remove(data_file_of(path).name)  # an earlier one may hold real weights
    for file in filter(Path.exists, (data_file_of(path), path)):
        with run.folder.writing(file.name) as partial:
            copy_file(file, partial, link=True)
    with run.folder.writing(_TEXT) as partial:
        partial.write_bytes(without_folders(mask_secrets(text), folders).encode())
    run.journal.emit(Blamed(replace(problem.bottleneck, reproducer=_MODEL)))
    if not confirmed:
        if ended and not real_weights:
            evidence += " The problem may depend on the weights: --real-weights keeps them."
        run.journal.emit(Found(Finding("reproducer_unconfirmed", evidence)))


def _judged(probe: TrialResult | None, expected: str) -> tuple[bool, str]:
    if probe is None:
        return False, f"No time was left to confirm that {_MODEL} shows the problem."
    seconds = format_seconds(probe.seconds)
    ending = {
        "built": f"succeeded in {seconds}",
        "timeout": f"was still running when it was stopped after {seconds}",
    }.get(probe.status, f"ended after {seconds} with: {error_text(probe)}")
    verdict = "shows the problem" if probe.status == expected else "does not show the problem"
    return probe.status == expected, f"{_MODEL} {verdict}: a build of it {ending}."


def _private_folders(run: Destination) -> list[Path]:
    settings = run.job.options.settings
    files = filter(None, (run.job.model.source, settings.calibration_cache, settings.timing_cache, *settings.plugins))
    folders = [run.folder.root, Path.cwd(), Path(os.path.expanduser("~")), *(Path(it).parent for it in files)]
    return [form for it in folders for form in (it.absolute(), it.resolve())]


def _parts_to_try(problem: Problem, budget: float) -> Iterator[tuple[Subgraph, float]]:
    """Each with a time that it should take at least. The first few steps of a culprit may be quicker than foreseen."""
    variant = problem.variant
    if not problem.culprits:
        if problem.result.status == "failed" and (positions := variant.positions_of(problem.bottleneck.nodes[:1])):
            yield variant.subgraph(positions), 0.0
        return
    culprit = problem.culprits[0]
    sizes = [(len(culprit.positions), culprit.seconds)]
    if growth := culprit.growth:
        steps = range(1, len(culprit.positions) // culprit.unit)
        slow = ((it * culprit.unit, budget) for it in steps if growth.seconds(it) >= _BUDGETS_THAT_SHOW_IT * budget)
        sizes[:0] = itertools.islice(slow, 1)
    for nodes, seconds in sizes:
        part = culprit.variant.subgraph([*culprit.context_nodes, *culprit.positions[:nodes]])
        yield with_concats_trimmed(part), min(seconds, budget)


def _bug_report(run: Destination, part: Subgraph, symptom: str, real_weights: bool) -> str:
    job = run.job
    ops = op_counts(part.model.nodes.values())
    shapes = "\n".join(
        f"    {name}: {shape}" for profile in part.profiles for name, shape in list(profile.items())[:20]
    )
    return f"""## Description

The attached {_MODEL} is a part of a larger model: {", ".join(f"{count} {op}" for op, count in ops.most_common())}.
Its weights are {"the model's own" if real_weights else "random"}. {symptom}

## Environment

- {job.options.builder}
- {run.journal.run.start.system}
- Settings: {describe(job.options.settings.changes_from(Settings())) or "the builder's defaults"}

## Steps to reproduce

Build {_MODEL} with those settings and these input shapes (min / opt / max):

{shapes}
"""
