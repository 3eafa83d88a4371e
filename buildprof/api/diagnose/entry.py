"""`buildprof.diagnose`: whatever an exporter gave goes in."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildprof.store.run_folder import DEFAULT_PARENT
from buildprof.util.errors import InputError
from buildprof.util.files import StrPath

from ..result import Result
from . import one_model
from .export_folder import find_export
from .in_memory import InMemory, saved_under
from .keywords import Flags, request_from
from .several_models import diagnose_several

if TYPE_CHECKING:
    from typing_extensions import Unpack


def diagnose(model: StrPath | Sequence[StrPath] | InMemory | None = None, **flags: Unpack[Flags]) -> Result:
    """Get a checked engine of `model` soon, or the fastest that fits `budget`, with a recipe and reports, in `out`.

    `model` is a file, a folder, a list of those, a ModelProto, its bytes, or torch's ONNXProgram. The keywords are the
    flags of `buildprof diagnose`. Numbers are seconds or bytes; shapes are a text or a dict, or a list of those for
    several profiles. Bad input raises InputError. Not finding an engine raises nothing: see `Result.outcome`.
    """
    request = request_from(flags)
    if isinstance(model, list | tuple):
        if not model or not all(isinstance(it, str | os.PathLike) for it in model):
            raise InputError("A list of models holds the paths of one or more files or folders.")
        return diagnose_several(find_export([Path(it) for it in model]), request)
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        return diagnose_several(find_export([Path(model)]), request)
    if model is None or isinstance(model, str | os.PathLike):
        return one_model.diagnose(model, request)
    held: Any = model
    with saved_under(Path(request.out or DEFAULT_PARENT), held) as path:
        return one_model.diagnose(path, request)
