"""Live progress and the closing verdict. Names from a model are printed as text, never as markup or control codes."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from buildprof.builder.gate import Running
from buildprof.records import events
from buildprof.records.findings import Finding
from buildprof.records.run import Run
from buildprof.records.units import counted, figure, format_seconds, listed

from .summary import STATUS_WORDS, basis_of, by_importance, summarize

_HEARTBEAT_SECONDS = 15
_STYLES = {
    **dict.fromkeys(("timeout", "over_budget", "interrupted", "warning"), "yellow"),
    **dict.fromkeys(("failed", "crashed", "out_of_memory", "error"), "red"),
    "built": "green",
}


def plain(text: str, style: str = "") -> Text:
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", " ", text), style)


def finding_line(finding: Finding) -> Text:
    return Text.assemble(
        (f"{finding.severity.capitalize()}: ", _STYLES.get(finding.severity, "")), plain(finding.message)
    )


class Progress:
    """A line for each event, and below them the running trials: redrawn in a terminal, as a heartbeat when piped."""

    def __init__(self, console: Console) -> None:
        self.running: Callable[[], Iterable[Running]] = tuple
        self._console = console
        self._trials: dict[int, events.TrialStarted] = {}
        self._last_line = time.monotonic()
        self._closing = threading.Event()
        self._live = Live(console=console, get_renderable=self._table, transient=True, refresh_per_second=4)

    def __enter__(self) -> Progress:
        if self._console.is_terminal:
            self._live.start()
        elif not self._console.quiet:
            threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._closing.set()
        if self._live.is_started:
            self._live.stop()

    def show(self, event: events.AnyEvent) -> None:
        match event:
            case events.RunStarted():
                model = f"{event.model.name} ({counted(event.model.nodes, 'node')})"
                self._say(plain(f"{model} with {event.builder}, budget {format_seconds(event.budget)}", "bold"))
            case events.Found(finding=finding) if finding.severity == "warning":
                self._say(finding_line(finding))
            case events.Simplified() if event.nodes_after != event.nodes_before:
                self._say(plain(f"  {event.step}: {event.nodes_before:,} -> {event.nodes_after:,} nodes", "dim"))
            case events.StepSkipped():
                self._say(plain(f"  skipped '{event.step}': {event.reason}", "dim"))
            case events.TrialStarted():
                self._trials[event.number] = event
            case events.Blamed(bottleneck=it) if it.regions and not it.reproducer:
                self._say(plain(f"  verdict: {it.verdict}" + f", {counted(len(it.nodes), 'node')}" * bool(it.nodes)))
            case events.TrialFinished(result=result):
                trial = self._trials[result.number]
                outcome = f"{STATUS_WORDS[result.status]}, {figure(result.seconds, basis_of(result))}"
                style = "dim" if trial.role == "probe" else ""
                self._say(plain(f"  {trial.label}: ", style) + plain(outcome, style or _STYLES.get(result.status, "")))

    def _say(self, text: Text) -> None:
        self._last_line = time.monotonic()
        try:
            self._console.print(text, soft_wrap=True)
        except OSError:  # the terminal has gone; the run and its report matter more
            self._console.quiet = True

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for running in self.running():
            bar = ProgressBar(min(running.trial.limit, 1e9), running.seconds, width=16)
            doing = plain(_doing(running), "dim")
            doing.truncate(max(10, self._console.width - len(running.trial.label) - 38), overflow="ellipsis")
            table.add_row(plain(f"  {running.trial.label}"), bar, format_seconds(running.seconds), doing)
        return table

    def _beat(self) -> None:
        while not self._closing.wait(1):
            if time.monotonic() - self._last_line >= _HEARTBEAT_SECONDS:
                for it in self.running():
                    self._say(plain(f"  {it.trial.label}: {format_seconds(it.seconds)} so far, {_doing(it)[:160]}"))


def _doing(running: Running) -> str:
    if running.tracker is None:
        return "waiting for a worker"
    return ": ".join(filter(None, (running.tracker.phase, running.tracker.layer)))


def print_verdict(console: Console, run: Run, folder: Path) -> None:
    summary = summarize(run, folder)
    lines = [Text(), plain(summary.headline, f"bold {_STYLES[run.outcome]}"), plain(summary.cause)]
    if run.bottleneck.nodes:
        lines.append(plain(f"Nodes: {listed(run.bottleneck.nodes, 4)}"))
    if summary.cure:
        lines.append(plain(summary.cure))
    lines += [
        finding_line(finding)
        for finding in by_importance(run.findings)
        if finding.severity != "note" or finding.code == "slow_region"
    ]
    if run.delivery:
        lines.append(plain(f"Engines: {listed([str(folder / piece.engine) for piece in run.delivery.pieces], 3)}"))
    lines.append(plain(f"Report:  {folder / 'report.html'}"))
    if summary.command:
        lines += [plain(summary.next_step), plain(f"  {summary.command}", "cyan")]
    for line in lines:
        console.print(line, soft_wrap=True)
