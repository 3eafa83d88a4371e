"""The `buildprof` command: its subcommands, signals and exit statuses."""

from __future__ import annotations

import contextlib
import io
import signal
import sys
from types import FrameType
from typing import Annotated, NoReturn

import typer

from buildprof.util.errors import InputError, is_disk_full
from buildprof.util.secrets import mask_secrets
from buildprof.version import __version__

from .build import build
from .cache import cache
from .compare import compare
from .diagnose import diagnose
from .doctor import doctor
from .example import example
from .explain import explain
from .grouped_help import GroupedHelp
from .inspect import inspect
from .log import log
from .report import report
from .run import run
from .watch import watch

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGBREAK", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (diagnose, build, run, report, watch, log, explain, inspect, compare, doctor, cache, example):
    # The flags of another program follow these two.
    parsing = {"ignore_unknown_options": command is explain, "allow_interspersed_args": command is not watch}
    app.command(context_settings=parsing, cls=GroupedHelp if command is diagnose else None)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"buildprof {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turns a TensorRT build that takes hours into an engine and a report."""


def _stop(number: int, frame: FrameType | None) -> None:
    for each in _SIGNALS:  # a second signal must not cut the report short
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(143 if signal.Signals(number).name in ("SIGTERM", "SIGHUP") else 130)


def main() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGINT:  # nohup stays in force
            signal.signal(number, _stop)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a Windows code page lacks most letters
    try:
        app(prog_name="buildprof")
    except InputError as error:
        _refuse(str(error))
    except OSError as error:
        if is_disk_full(error):
            _refuse(f"The disk is full ({error.strerror}). Free some space; a diagnosis then goes on with --resume.")
        _refuse(f"{error}. Check the disk's free space and the folder's permissions.")


def _refuse(message: str) -> NoReturn:
    with contextlib.suppress(OSError):
        print(f"buildprof: {mask_secrets(message)}", file=sys.stderr)
    sys.exit(2)
