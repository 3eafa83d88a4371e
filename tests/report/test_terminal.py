import io
import time
from pathlib import Path

import pytest
from msgspec.structs import replace
from rich.console import Console

from buildprof.buildlog.tracker import Tracker
from buildprof.executor.build_monitor import Running
from buildprof.report.terminal import Progress
from buildprof.schema import events
from buildprof.schema.findings import Finding
from buildprof.schema.settings import Settings
from buildprof.schema.timeline import Forecast
from buildprof.schema.trials import BuildInput, Trial
from tests.report.records import started, trial
from tests.support import eventually


class Forecasting(Tracker):
    def forecast(self, now):
        return Forecast(300, 200, 0.1, {})


def running(label, *, begun=True):
    it = Running(Trial(label, BuildInput(Path("m.onnx"), "", (), 1), Settings(), 60), None)
    if begun:
        it.tracker, it.seconds = Forecasting(), 12
        it.tracker.feed(0, "P", "start Building engine")
        it.tracker.feed(1, "V", "--------------- Timing Runner: [red]conv (CaskConvolution)")
    return it


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr("buildprof.report.terminal._HEARTBEAT_SECONDS", 0.05)


def progress_on(output, **options):
    return Progress(Console(file=output, width=100, highlight=False, **options), began=time.monotonic())


def test_piped_it_beats_in_plain_lines():
    output = io.StringIO()
    with progress_on(output, force_terminal=False) as progress:
        eventually(lambda: "working on the model" in output.getvalue())
        progress.running = lambda: [running("as given")]
        eventually(lambda: "as given" in output.getvalue())
    line = next(line for line in output.getvalue().splitlines() if "as given" in line)
    assert line.startswith("  as given: 12 s of 60 s, forecast over 3.3 min, ") and line.endswith(": [red]conv")
    assert "\x1b" not in output.getvalue()


def test_in_a_terminal_it_redraws_the_running_trials(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    output = io.StringIO()
    with progress_on(output, force_terminal=True) as progress:
        progress.show(started(deadline=240))
        progress.running = lambda: [running("as given"), running("queued", begun=False)]
        eventually(lambda: "deadline 4 min; 1 trial waiting" in output.getvalue())
    assert all(text in output.getvalue() for text in ("12 s of 60 s, forecast over 3.3 min", "[red]conv"))


def test_events_print_with_no_control_code_and_no_secret():
    output = io.StringIO()
    progress = progress_on(output, force_terminal=False)
    stopped = trial(1, "as given", "stopped", 9, error="It would take 5 min.")
    for event in (*stopped, events.Found(Finding("code", "\x1b[2J[bold] --token=abc"))):
        progress.show(event)
    assert output.getvalue().splitlines() == [
        "  as given: stopped, over 9 s. It would take 5 min.",
        "Warning:  [2J[bold] --token=***",
    ]


@pytest.mark.parametrize(("verbose", "lines"), [(False, 3), (True, 13)])
def test_probes_take_one_line_and_a_warning_is_said_once(verbose, lines):
    output, warning = io.StringIO(), events.Found(Finding("code", "Mind this."))
    with Progress(Console(file=output, width=100), began=time.monotonic(), verbose=verbose) as progress:
        for number in range(2, 12):
            start, end = trial(number, f"probe {number}", "built", 0.5)
            progress.show(replace(start, role="probe"))
            progress.show(end)
        for event in (warning, warning, events.StepSkipped("level 2", "why"), *trial(1, "as given", "built", 9)):
            progress.show(event)
    assert len(output.getvalue().splitlines()) == lines and ("10 probes: 5 s" in output.getvalue()) != verbose


def test_a_resumed_run_counts_only_its_own_time():
    output = io.StringIO()
    with progress_on(output, force_terminal=False) as progress:
        progress.show(replace(started(), at=7200.0))
        eventually(lambda: "into the run" in output.getvalue())
    assert " s into the run" in output.getvalue()
