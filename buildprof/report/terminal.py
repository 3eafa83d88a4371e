"""Live progress and the closing verdict. Names from a model are printed as text, never as markup or control codes."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, cast

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from buildprof.bottleneck.failures import error_text
from buildprof.executor.build_monitor import Running
from buildprof.schema import events
from buildprof.schema.findings import Finding
from buildprof.schema.run import Run
from buildprof.schema.trials import TrialResult
from buildprof.util.secrets import mask_secrets
from buildprof.util.units import counted, figure, format_seconds, listed, shortened

from .phrases import basis_of, describe_check, ending_of, printable
from .summary import ADVICE_ON_A_CULPRIT, by_importance, summarize

_HEARTBEAT_SECONDS = 15.0
_LONGEST_SILENCE = 300.0  # CI systems end a job that prints nothing for ten minutes
_NEARLY_DONE_SECONDS = 2.0
_BAR_WIDTH = 16
_MOST_SOURCES = 3
_LONGEST_DETAIL = 160
NOTHING_HAS_CHANGED = "Reused the whole result: nothing has changed."
_NOTES_SHOWN = (ADVICE_ON_A_CULPRIT, "other_weights", "baseline_kept", "engine_kept")
_STYLES = {
    **dict.fromkeys(("timeout", "over_budget", "interrupted", "warning"), "yellow"),
    **dict.fromkeys(("failed", "crashed", "out_of_memory", "error"), "red"),
    "built": "green",
}


def plain(text: str, style: str = "") -> Text:
    return Text(printable(mask_secrets(text)), style)


def finding_line(finding: Finding) -> Text:
    return Text.assemble(
        (f"{finding.severity.capitalize()}: ", _STYLES.get(finding.severity, "")), plain(finding.message)
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A heading that starts with `>` is of a column of numbers."""
    grid = Table(box=None, show_header=any(headings), pad_edge=False)
    for heading in headings:
        numbers = heading.startswith(">")
        grid.add_column(heading.lstrip(">"), justify="right" if numbers else "left", overflow="fold", no_wrap=numbers)
    for row in rows:
        grid.add_row(*map(plain, row))
    return grid


def indented(grid: Table) -> Padding:
    return Padding(grid, (0, 0, 0, 2), expand=False)


class _Forgiving:
    """A stream whose reader may go away, as with `| head`. The run and its report matter more."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:  # what is printed later, or flushed at exit, must not fail either
            with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
                lost = self._stream.fileno()
                standard = (it.fileno() for it in (sys.__stdout__, sys.__stderr__) if it)
                for number in {lost, *(it for it in standard if os.path.sameopenfile(it, lost))}:
                    os.dup2(nowhere.fileno(), number)


def forgiving(console: Console) -> Console:
    console.file = cast(IO[str], _Forgiving(console.file))
    return console


def heartbeat_is_due(began: float, last_line: float) -> bool:
    """Lines come more seldom as a run goes on."""
    now = time.monotonic()
    return now - last_line >= min(max(_HEARTBEAT_SECONDS, (now - began) / 4), _LONGEST_SILENCE)


class Progress:
    """A line for each event that matters, and the running trials: redrawn in a terminal, a heartbeat when piped."""

    def __init__(self, console: Console, *, began: float, verbose: bool = False, folder: Path = Path()) -> None:
        self.warned: set[Finding] = set()
        self.running: Callable[[], Iterable[Running]] = tuple
        self._console, self._verbose, self._folder = forgiving(console), verbose, folder
        self._paused: set[str] = set()
        self._probes: list[float] = []
        self._trials: dict[int, events.TrialStarted] = {}
        self._began, self._last_line = began, time.monotonic()
        self._deadline: float | None = None
        self._closing = threading.Event()
        self._live = Live(console=console, get_renderable=self._display, transient=True, refresh_per_second=4)

    def __enter__(self) -> Progress:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live.start()
        elif not self._console.quiet:
            threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        if self._live.is_started:
            self._live.stop()
        if self._probes:
            self._say(plain(f"  {counted(len(self._probes), 'probe')}: {format_seconds(sum(self._probes))}", "dim"))

    def show(self, event: events.AnyEvent) -> None:
        match event:
            case events.RunStarted():
                self._deadline = event.deadline
                model = f"{event.model.name} ({counted(event.model.nodes, 'node')})"
                budget = f", budget {format_seconds(event.budget)}" if event.budget else ""
                self._say(plain(f"{model} with {event.builder}{budget}", "bold"))
            case events.Found(finding=finding) if finding.severity == "warning" and finding not in self.warned:
                self.warned.add(finding)
                self._say(finding_line(finding))
            case events.Simplified() if self._verbose and event.nodes_after != event.nodes_before:
                self._say(plain(f"  {event.step}: {event.nodes_before:,} -> {event.nodes_after:,} nodes", "dim"))
            case events.StepSkipped() if self._verbose:
                self._say(plain(f"  skipped '{event.step}': {event.reason}", "dim"))
            case events.TrialStarted():
                self._trials[event.number] = event
            case events.Checked(check=check) if check.status != "not_run":
                self._say(plain(f"  checked '{check.label}': {describe_check(check)}", "red" if check.wrong else ""))
            case events.Delivered(delivery=it):
                what = it.pieces[0].engine if len(it.pieces) == 1 else "manifest.json"
                ready = "An engine is" if len(it.pieces) == 1 else f"A chain of {len(it.pieces)} engines is"
                took = format_seconds(time.monotonic() - self._began)
                self._say(plain(f"  {ready} ready after {took}, from '{it.step}': {self._folder / what}", "green"))
            case events.TrialPaused(label=label, paused=True) if self._verbose or label not in self._paused:
                self._paused.add(label)
                self._say(plain(f"  {label}: paused while a quicker build runs", "dim"))
            case events.TrialPaused(label=label, paused=False) if self._verbose:
                self._say(plain(f"  {label}: goes on", "dim"))
            case events.TrialFinished(result=result):
                self._show_trial(self._trials[result.number], result)

    def _show_trial(self, trial: events.TrialStarted, result: TrialResult) -> None:
        if trial.role == "probe" and not self._verbose:
            self._probes.append(result.seconds)
        elif self._verbose or trial.role == "whole" or result.status in ("failed", "crashed", "out_of_memory"):
            outcome = f"{ending_of(result, trial.limit)}, {figure(result.seconds, basis_of(result))}"
            if result.status == "stopped" and result.error:
                outcome += f". {result.error}"
            elif result.status == "failed" and trial.role == "whole":
                outcome += f". {shortened(error_text(result), 2 * _LONGEST_DETAIL)}"
            if result.cached:
                outcome += ", in an earlier run"
            style = "dim" if trial.role == "probe" else ""
            self._say(plain(f"  {trial.label}: ", style) + plain(outcome, style or _STYLES.get(result.status, "")))

    def _say(self, text: Text) -> None:
        self._last_line = time.monotonic()
        self._console.print(text, soft_wrap=True)

    def _display(self) -> RenderableType:
        trials, width = list(self.running()), self._console.width
        lines: list[RenderableType] = []
        for it in (it for it in trials if it.tracker):
            clock, row = _clock(it), Table.grid(padding=(0, 1))
            label = shortened(it.trial.label, max(12, width - len(clock) - _BAR_WIDTH - 5))
            bar = ProgressBar(None if math.isinf(it.trial.limit) else it.trial.limit, it.seconds, width=_BAR_WIDTH)
            row.add_row(plain(f"  {label}", "bold"), bar, clock)
            lines += [row, plain(f"    {shortened(_doing(it), max(12, width - 5))}", "dim")]
        return Group(*lines, plain(f"  {self._overall(trials)}", "dim"))

    def _overall(self, trials: list[Running]) -> str:
        deadline = f", deadline {format_seconds(self._deadline)}" if self._deadline else ""
        waiting = sum(it.tracker is None for it in trials)
        rest = f"; {counted(waiting, 'trial')} waiting" if waiting else "" if trials else "; working on the model"
        return f"{format_seconds(max(1, round(time.monotonic() - self._began)))} into the run{deadline}{rest}"

    def _beat(self) -> None:
        while not self._closing.wait(_HEARTBEAT_SECONDS / 15):
            if heartbeat_is_due(self._began, self._last_line):
                trials = list(self.running())
                begun = [it for it in trials if it.tracker]
                lines = [f"{it.trial.label}: {_clock(it)}, {shortened(_doing(it), _LONGEST_DETAIL)}" for it in begun]
                if len(lines) > 1 and not self._verbose:
                    others = dict.fromkeys(it.trial.label.partition(":")[0] for it in begun[1:])
                    lines = [f"{lines[0]}; beside it: {listed(tuple(others), 3)}"]
                for line in lines or [self._overall(trials)]:
                    self._say(plain(f"  {line}"))


def _clock(running: Running) -> str:
    seconds, limit = running.seconds, running.trial.limit
    text = format_seconds(seconds)
    if not math.isinf(limit):
        text += f"{' of' if seconds <= limit else ', past'} {format_seconds(limit)}"
    forecast = running.tracker.forecast(seconds) if running.tracker else None
    if forecast and forecast.seconds > seconds + _NEARLY_DONE_SECONDS:
        text += f", forecast {figure(forecast.seconds, 'estimated', forecast.at_least, forecast.at_most)}"
    return f"{text}, paused" if running.told_to_pause else text


def _doing(running: Running) -> str:
    words = (running.tracker.phase, running.tracker.layer) if running.tracker else ()
    return mask_secrets(": ".join(filter(None, words))).replace("\n", " ") or "Starting"


def print_verdict(console: Console, run: Run, folder: Path, said: Collection[Finding] = ()) -> None:
    summary = summarize(run, folder)
    lines = [Text(), plain(summary.headline, f"bold {_STYLES[run.outcome]}")]
    lines += [plain(it) for it in (summary.comparison, summary.cause) if it]
    if summary.sources:
        lines.append(plain(f"Source: {'; '.join(summary.sources[:_MOST_SOURCES])}"))
    if run.bottleneck.nodes:
        lines.append(plain(f"Nodes: {listed(run.bottleneck.nodes, 4)}"))
    if summary.cure:
        lines.append(plain(f"{summary.cure} {summary.cost}".strip()))
    findings = (it for it in by_importance(run.findings) if it.severity != "note" or it.code in _NOTES_SHOWN)
    lines += [finding_line(it) for it in findings if it.message != summary.cause and it not in said]
    if run.delivery:
        engines = dict.fromkeys(str(folder / it.engine) for it in run.delivery.pieces)
        lines.append(plain(f"Engines: {listed(tuple(engines), 2)}"))
        lines.append(plain(f"Check:   {summary.check}"))
    lines.append(plain(f"Report:  {folder / 'report.html'}"))
    for step in summary.steps:
        lines += [plain(step.purpose), plain(f"  {step.command}", "cyan")]
    forgiving(console).print(*lines, sep="\n", soft_wrap=True)
