"""Which timing cache a run uses, and what the time of a build that had it would be without it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from pathlib import Path

import filelock
import msgspec
import platformdirs

from buildprof.records.files import write_bytes
from buildprof.records.settings import Settings
from buildprof.records.trials import BuilderInfo, TrialResult


def cache_home() -> Path:
    return Path(os.environ.get("BUILDPROF_CACHE") or platformdirs.user_cache_dir("buildprof", appauthor=False))


class _Ledger(msgspec.Struct):
    """What filling a cache has cost, for one model. Losing it loses only an estimate."""

    format: int = 1
    cold: dict[str, float] = {}  # seconds by trial key, of builds that began with an empty cache
    layers: dict[str, float] = {}  # the most that each has taken


class SharedCache:
    def __init__(self, path: Path, ledgers: Path, model_digest: str) -> None:
        self.path = path.absolute()
        self._ledger = ledgers / f"{hashlib.sha256(f'{self.path}{model_digest}'.encode()).hexdigest()[:24]}.json"

    @staticmethod
    def choose(
        builder: BuilderInfo, settings: Settings, model_digest: str, scratch: Path, *, cold: bool
    ) -> SharedCache | None:
        """The user's file; or the one for this GPU and version; or, for a cold start, one that lasts for the run."""
        if "timing_cache" in builder.lacks:
            return None
        home = scratch if cold else _writable(cache_home()) or scratch
        name = re.sub(r"[^\w.]+", "-", f"{builder.gpu}-{builder.version}")
        return SharedCache(Path(settings.timing_cache or home / f"{name}.cache"), home / "costs", model_digest)

    def cold_seconds(self, key: str, result: TrialResult, *, warm: bool) -> float | None:
        """Note what a trial has put into the cache. For one that began warm, estimate its time from cold."""
        now = {layer.name: layer.seconds for layer in result.timeline.layers if layer.finished}
        ledger = _Ledger()
        with contextlib.suppress(OSError), filelock.FileLock(f"{self._ledger}.lock", timeout=10):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                ledger = msgspec.json.decode(self._ledger.read_bytes(), type=_Ledger)
            ledger.layers.update({name: max(seconds, ledger.layers.get(name, 0.0)) for name, seconds in now.items()})
            if result.built and not warm:
                ledger.cold[key] = result.seconds
            write_bytes(self._ledger, msgspec.json.encode(ledger))
        saved = sum(seconds - now.get(name, 0.0) for name, seconds in ledger.layers.items())
        return round(ledger.cold.get(key, result.seconds + saved), 3) if warm else None


def _writable(folder: Path) -> Path | None:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None
