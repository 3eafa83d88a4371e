"""The timing cache of one build."""

from __future__ import annotations

import os
from typing import Any

from .stamped_log import StampedLog

CACHE_REJECTED = "The timing cache will not be used"  # TensorRT's own words, so that one pattern finds both


class TimingCache:
    """Attaches the user's cache, or an empty one so that the log counts the entries. It must outlive the build."""

    def __init__(self, config: Any, path: str | None, log: StampedLog) -> None:
        self._config, self._path, self._log = config, path, log
        self._cache = config.create_timing_cache(self._stored())
        # TensorRT may hand back a cache that it has just declared unusable.
        self._rejected = any(CACHE_REJECTED in error for error in log.errors)
        if self._cache is None or self._rejected or not config.set_timing_cache(self._cache, ignore_mismatch=False):
            self._rejected = True
            log.write("W", f"{CACHE_REJECTED}: this builder does not accept {path}")
            self._cache = config.create_timing_cache(b"")
            config.set_timing_cache(self._cache, ignore_mismatch=False)
        log.errors.clear()

    def _stored(self) -> bytes:
        if not self._path or not os.path.exists(self._path):
            return b""
        with open(self._path, "rb") as file:
            return file.read()

    def save(self) -> None:
        cache = self._config.get_timing_cache()
        data = cache.serialize()
        # A rejected file may be another GPU's cache, or no cache at all, so it is left as it is.
        if not self._path or self._rejected:
            return
        try:
            write_whole(self._path, data)
        except OSError as error:
            self._log.write("W", f"Could not save the timing cache: {error}")


def write_whole(path: str, data: Any) -> None:
    partial = f"{path}.{os.getpid()}.partial"
    with open(partial, "wb") as file:
        file.write(data)
    os.replace(partial, path)
