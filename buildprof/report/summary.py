"""The sentences that open every report: is there an engine, why was it slow, what fixed it, what next."""

from __future__ import annotations

import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from buildprof.graph.rewrites.catalogue import REWRITES
from buildprof.records.events import Delivery
from buildprof.records.findings import Basis, Finding
from buildprof.records.run import Run
from buildprof.records.settings import describe
from buildprof.records.trials import TrialResult
from buildprof.records.units import counted, figure, format_seconds

STATUS_WORDS = {
    "built": "built",
    "timeout": "timed out",
    "out_of_memory": "out of memory",
    "failed": "failed",
    "crashed": "crashed",
    "stopped": "stopped",
}


@dataclass(frozen=True)
class Summary:
    headline: str
    cause: str
    cure: str
    next_step: str
    command: str


def basis_of(result: TrialResult) -> Basis:
    return "lower_bound" if result.cut_short else "measured"


def by_importance(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: ("error", "warning", "note").index(finding.severity))


def shell_command(*words: str | Path) -> str:
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)([str(word) for word in words])


def summarize(run: Run, folder: Path) -> Summary:
    cure = _cure(run, run.delivery) if run.delivery else ""
    if run.outcome == "built":
        next_step = "To repeat this build with no search (add --model for retrained weights):"
        command = shell_command("buildprof", "build", folder / "recipe.json", "--out", f"{folder}-rebuilt")
    elif run.outcome == "failed" or run.start.command == "build":
        next_step, command = "", ""
    else:
        more_time = run.outcome == "over_budget"
        next_step = "To go on without repeating finished trials, add this to the same command:"
        budget = ["--budget", f"{3 * run.start.budget:g}s"] if more_time else []
        deadline = ["--deadline", f"{3 * run.start.deadline:g}s"] if more_time and run.start.deadline else []
        command = shell_command("--resume", "--out", folder, *budget, *deadline)
    return Summary(_headline(run), run.bottleneck.explanation, cure, next_step, command)


def _headline(run: Run) -> str:
    budget, delivery = format_seconds(run.start.budget), run.delivery
    if run.outcome == "failed":
        return "No engine: the model does not build."
    if run.outcome == "interrupted":
        return (
            f"The run was interrupted, {'with an engine already built' if delivery else 'before there was an engine'}."
        )
    if delivery is None:
        return f"No engine was built within the {budget} budget."
    what = "an engine" if len(delivery.pieces) == 1 else f"{len(delivery.pieces)} engines"
    side = "within" if delivery.build_seconds <= run.start.budget else "over"
    return f"Built {what} in {figure(delivery.build_seconds, delivery.basis)}, {side} the {budget} budget."


def _cure(run: Run, delivery: Delivery) -> str:
    changes = delivery.settings.changes_from(run.start.settings)
    done, costs = [], []
    if delivery.simplified:
        done.append("simplified")
    if delivery.profiles and delivery.profiles != run.start.profiles:
        done.insert(0, "pinned to its opt shapes")
    if rewrites := [REWRITES[name] for name in dict.fromkeys(delivery.rewrites)]:
        done.append(f"rewritten ({'; '.join(rewrite.did for rewrite in rewrites)})")
        costs += [rewrite.cost for rewrite in rewrites if rewrite.cost]
    if changes:
        done.append(f"built with {describe(changes)}")
        costs.append("Narrower settings can make an engine run more slowly.")
    if len(delivery.pieces) > 1:
        done.append(f"split into {len(delivery.pieces)} pieces, built with {counted(delivery.jobs, 'job')}")
        costs.append("Run the engines in order, joined by tensor name; nothing is fused across a cut.")
    if delivery.warm_timing_cache:
        costs.append("This time relies on a warm timing cache.")
    sentence = f"The model was {', then '.join(done)}." if done else "The model was built as given, with your settings."
    return " ".join([sentence, *costs])
