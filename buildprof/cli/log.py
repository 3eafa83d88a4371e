from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options


def log(
    file: Annotated[Path, Argument(metavar="FILE", help="A build log, plain or compressed; - for stdin.")],
    onnx: Annotated[Path | None, Option(metavar="MODEL", help="The model that was built, to name its nodes.")] = None,
    follow: Annotated[bool, Option("--follow", help="Watch a build that is running now, until it ends.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write report.html and report.json there.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Explain a build log from trtexec, Python, Polygraphy or onnxruntime. Needs no GPU and no TensorRT.

    \b
      buildprof log build.log
      buildprof log build.log.gz --onnx model.onnx --out report
      trtexec --onnx=model.onnx --verbose 2>&1 | tee build.log | buildprof log - --follow
    """
    from rich.console import Console

    from buildprof.api.log.entry import LogJob
    from buildprof.report.live_status import status_line
    from buildprof.report.log_json import log_data
    from buildprof.report.log_terminal import print_account
    from buildprof.report.terminal import plain

    job = LogJob(file, onnx, out, overwrite)
    interruption = None
    if follow:
        try:
            with status_line(Console(stderr=True, highlight=False)) as show:
                job.input.follow(show)
        except SystemExit as signalled:  # Ctrl-C ends the watching, and what was read is still explained
            if not job.input.reader.builds():
                raise
            interruption = signalled
    else:
        job.input.read()
    account = job.conclude()
    if as_json:
        options.print_json(log_data(account))
    else:
        console = Console(highlight=False)
        print_account(console, account)
        if out:
            console.print(plain(f"Report: {out / 'report.html'}"), soft_wrap=True)
    if interruption:
        raise interruption
