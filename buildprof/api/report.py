"""Drawing a run folder's reports from its record."""

from __future__ import annotations

import errno
from pathlib import Path

import msgspec

from buildprof.buildlog.stamped import LogFollower
from buildprof.report.as_csv import layers_csv
from buildprof.report.as_json import report_data
from buildprof.report.markdown import render_markdown
from buildprof.report.summary import summarize
from buildprof.report.trace import trace_data
from buildprof.schema.run import Run
from buildprof.schema.trials import TrialResult
from buildprof.store.journal import read_run
from buildprof.store.run_folder import RunFolder

from .result import Result


def open_run(folder: RunFolder) -> Run:
    folder.check_holds_run()
    run = read_run(folder.events)
    for number, trial in run.trials.items():
        if not trial.finished:  # buildprof was killed; the trial's log says how far it came
            tracker = LogFollower(folder.log(number)).read_all()
            trial.result = TrialResult(number, "stopped", tracker.now, timeline=tracker.timeline())
    return run


def write_reports(path: Path, *, if_writable: bool = False) -> Result:
    from buildprof.report.html import render_html

    run = open_run(RunFolder(path)).without_secrets()
    summary = summarize(run, path)
    data = report_data(run, summary)
    for name, content in (
        ("report.json", msgspec.json.format(msgspec.json.encode(data), indent=1) + b"\n"),
        ("report.md", render_markdown(run, summary).encode()),
        ("layers.csv", layers_csv(run).encode()),
        ("trace.json", msgspec.json.encode(trace_data(run))),
        ("report.html", render_html(run, summary).encode()),
    ):
        try:
            with RunFolder(path).writing(name) as partial:
                partial.write_bytes(content)
        except OSError as error:
            if not (if_writable and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)):
                raise
    return Result(path, data)
