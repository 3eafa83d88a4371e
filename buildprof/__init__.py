"""Turns a TensorRT build that takes hours into an engine and a report.

The public API is what `__all__` lists. Every module below this one is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .version import __version__

if TYPE_CHECKING:
    from .api.build.entry import build
    from .api.compare import compare
    from .api.diagnose.entry import diagnose
    from .api.explain import explain
    from .api.inspect import inspect
    from .api.load import Engines, load
    from .api.log.entry import explain_log
    from .api.result import Result
    from .schema.settings import Settings
    from .util.errors import InputError

__all__ = [
    "Engines",
    "InputError",
    "Result",
    "Settings",
    "__version__",
    "build",
    "compare",
    "diagnose",
    "explain",
    "explain_log",
    "inspect",
    "load",
]

_HOMES = {
    "InputError": "util.errors",
    "Settings": "schema.settings",
    "build": "api.build.entry",
    "compare": "api.compare",
    "diagnose": "api.diagnose.entry",
    "Engines": "api.load",
    "explain": "api.explain",
    "inspect": "api.inspect",
    "load": "api.load",
    "explain_log": "api.log.entry",
    "Result": "api.result",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `buildprof --help` does not wait for onnx."""
    if name not in _HOMES:
        raise AttributeError(f"module 'buildprof' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
