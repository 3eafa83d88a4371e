from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options


def report(folder: Annotated[Path, Argument(metavar="DIR")], as_json: options.Json = False) -> None:
    """Draw a run's reports again, also those of a run that was killed.

    \b
      buildprof report buildprof-runs/model
      buildprof report buildprof-runs/model --json

    It writes report.html, report.json, report.md, layers.csv, and trace.json for Perfetto.
    """
    from rich.console import Console

    from buildprof.api.report import open_run, write_reports
    from buildprof.report.terminal import print_verdict
    from buildprof.store.run_folder import RunFolder

    result = write_reports(folder, if_writable=as_json)
    if as_json:
        options.print_json(result.report)
    else:
        print_verdict(Console(highlight=False), open_run(RunFolder(folder)), folder)
