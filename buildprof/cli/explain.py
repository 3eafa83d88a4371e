from __future__ import annotations

import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options


def explain(
    commands: Annotated[list[str], Argument(metavar="TEXT|@FILE", show_default=False)],
    tensorrt: Annotated[
        str | None,
        Option(metavar="VERSION", help="Whose rules to read it by. [default: what the command shows, or 10.16]"),
    ] = None,
    model: Annotated[Path | None, Option(metavar="FILE", help="The model, if not where the command says.")] = None,
    as_json: options.Json = False,
) -> None:
    """Say what a build command or onnxruntime's provider options really ask for, or how two differ. Nothing is run.

    \b
      buildprof explain "trtexec --onnx=model.onnx --fp16 --memPoolSize=workspace:2048MiB"
      buildprof explain @build.bat --tensorrt 8.6
      buildprof explain "{'trt_fp16_enable': True, 'trt_builder_optimization_level': 5}"
      buildprof explain -          (reads the command from standard input)
      buildprof explain @slow.sh "polygraphy convert model.onnx --fp16 -o model.engine"
    """
    from buildprof.api.explain import as_json as to_json
    from buildprof.api.explain import open_commands
    from buildprof.util.files import as_text

    if re.fullmatch(r"(?i)(.*[/\\])?(trtexec|polygraphy|tensorrt_rtx|tensorrt_optimization)(\.exe)?", commands[0]):
        commands = [shlex.join(commands)]  # not in quotes, so the shell has split it already
    commands = [as_text(sys.stdin.buffer.read()) if it == "-" else it for it in commands]
    read = [it.command for it in open_commands(commands, tensorrt, model)]
    if as_json:
        options.print_json(to_json(read))
        return
    from rich.console import Console

    from buildprof.report.commands import print_commands

    print_commands(Console(highlight=False), read)
