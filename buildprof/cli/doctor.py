from __future__ import annotations

import sys
from typing import Annotated

import typer
from typer import Option

from buildprof.util.errors import InputError

from . import options


def doctor(
    selftest: Annotated[
        bool, Option("--selftest", help="Build, cancel, cache, run, share blocks and time that, with each builder.")
    ] = False,
    builder_python: options.BuilderPython = None,
    as_json: options.Json = False,
) -> None:
    """Say which builders and GPUs are here, and how to get what is missing.

    Exits with 0 if some builder works, 1 if a step of the self-test fails, and 2 if there is no builder.

    \b
      buildprof doctor
      buildprof doctor --selftest --builder-python /usr/bin/python3
    """
    import msgspec

    from buildprof.api.doctor.entry import examine
    from buildprof.report.doctor import checkup_lines

    if selftest:
        print("Testing the builders, which takes a few minutes ...", file=sys.stderr)
    checkup = examine(builder_python, selftest=selftest)
    if as_json:
        options.print_json(msgspec.to_builtins(checkup))
    else:
        print("\n".join(checkup_lines(checkup)), flush=True)
    if not any(builder.works for builder in checkup.builders):
        raise InputError(f"No builder works. {checkup.builders[-1].remedy}")
    raise typer.Exit(1 if checkup.selftest_failed else 0)
