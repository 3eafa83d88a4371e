"""Turns a TensorRT build that takes hours into an engine and a report.

The public API is what `__all__` lists. Every module below this one is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .version import __version__

if TYPE_CHECKING:
    from .records.errors import InputError
    from .records.settings import Settings
    from .workflows.building import build
    from .workflows.comparing import compare
    from .workflows.diagnosing import diagnose
    from .workflows.explaining import explain
    from .workflows.inspecting import inspect
    from .workflows.loading import Engines, load
    from .workflows.logs import explain_log
    from .workflows.result import Result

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
    "InputError": "records.errors",
    "Settings": "records.settings",
    "build": "workflows.building",
    "compare": "workflows.comparing",
    "diagnose": "workflows.diagnosing",
    "Engines": "workflows.loading",
    "explain": "workflows.explaining",
    "inspect": "workflows.inspecting",
    "load": "workflows.loading",
    "explain_log": "workflows.logs",
    "Result": "workflows.result",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `buildprof --help` does not wait for onnx."""
    if name not in _HOMES:
        raise AttributeError(f"module 'buildprof' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
