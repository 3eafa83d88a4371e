"""`diagnose` in a folder that holds a run already: nothing to do, a result to bring up to date, or another model."""

from __future__ import annotations

import contextlib
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from buildprof.graph.digests import architecture_digest
from buildprof.graph.io.load import graph_digest
from buildprof.graph.model import Model
from buildprof.schema.recipe import read_recipe
from buildprof.schema.run import Run
from buildprof.store.run_folder import RunFolder
from buildprof.store.trials import content_of, digest_if_readable
from buildprof.util.errors import InputError
from buildprof.version import __version__

from ..report import open_run, write_reports
from ..result import Result
from .keywords import Request
from .starting_point import StartingPoint

_INSTALLATION = Path(__file__).parents[2] / "executor" / "installation.py"
_SECONDS_TO_LOOK = 20
# Jobs, memory and the deadline only bound the work, so a finished result stands whatever they are.
_FLAGS_THAT_CHANGE_THE_RESULT = (
    *("budget", "allow", "max_pieces", "max_data_size", "cluster", "simplify", "locate", "first", "baseline"),
    *("tolerance", "cold", "real_weights"),
)


def request_digest(start: StartingPoint, request: Request, files: Iterable[Path]) -> str:
    """Of all that was asked for but the model, and of the builder as it is installed. Empty if that is unknown."""
    try:
        command = [start.choice.python or sys.executable, os.fspath(_INSTALLATION)]
        installed = subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS_TO_LOOK).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    given = (content_of(start.settings), start.profiles, start.choice, start.strategy, start.test_run, start.engine)
    flags = [repr(getattr(request, name)) for name in _FLAGS_THAT_CHANGE_THE_RESULT]
    asked = (given, list(map(digest_if_readable, files)), flags, installed, __version__)
    return hashlib.sha256(msgspec.json.encode(asked, enc_hook=str, order="sorted")).hexdigest()


def standing_result(folder: RunFolder, start: StartingPoint, model: Model, request: str) -> Result | None:
    """The folder's result, if it answers this very request. Raises InputError if it is about another model."""
    earlier = open_run(folder)
    is_the_same = earlier.start.model.digest == model.source_digest
    if earlier.start.command == "log" or not (is_the_same or _is_retrained(model, earlier, folder)):
        raise InputError(
            f"{folder.root} already holds a run of another model. Give another --out, or --overwrite to replace it."
        )
    is_saved = start.engine is None or folder.is_a_copy_of_the_result(start.engine)
    is_saved |= earlier.delivery is not None and len(earlier.delivery.pieces) > 1  # a chain never is
    is_answered = is_the_same and earlier.outcome == "built" and request and request == folder.last_request
    if not (is_answered and is_saved and folder.holds_its_whole_result):
        return None
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if folder.holds_its_reports:
            return Result(folder.root, msgspec.json.decode((folder.root / "report.json").read_bytes()))
    return write_reports(folder.root, if_writable=True)


def _is_retrained(model: Model, earlier: Run, folder: RunFolder) -> bool:
    if earlier.start.model.architecture:
        return earlier.start.model.architecture == architecture_digest(model)
    return folder.recipe.is_file() and read_recipe(folder.recipe).model.graph_digest == graph_digest(model)
