"""Showing the user's cache, and clearing it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from buildprof.executor.timing_cache import files_in
from buildprof.store.cache import Cache


def cache_contents(*, clear: bool = False) -> dict[str, Any]:
    """With `clear`, of what was removed. No file that buildprof did not write is counted or touched."""
    cache = Cache.of_the_user()
    home, entries = cache.folder.parent, [path for path, _ in cache.files()]
    groups = {
        "engines": [it for it in entries if ".engine" in it.suffixes],
        "plans": [it for it in entries if ".plan" in it.suffixes],
        "timing_files": files_in(home),
    }
    held = {name: {"count": len(files), "bytes": _size(files)} for name, files in groups.items()}
    for path in (*entries, *groups["timing_files"]) if clear else ():
        path.unlink(missing_ok=True)
    return {"folder": str(home), "limit_bytes": cache.limit, "usable": not cache.is_open_to_all, **held}


def _size(files: Sequence[Path]) -> int:
    return sum(it.stat().st_size for it in files if it.exists())
