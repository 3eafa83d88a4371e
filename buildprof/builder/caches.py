"""Which timing cache a run uses, and what the time of a build that had it would be without it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Collection
from pathlib import Path

import filelock
import msgspec
import platformdirs

from buildprof.records.files import write_bytes
from buildprof.records.settings import Settings
from buildprof.records.trials import BuilderInfo, TrialResult

_ENGINE_LAYER = re.compile(r"\tLayer\(\w+\): (.*?), Tactic: ")


def cache_home() -> Path:
    return Path(os.environ.get("BUILDPROF_CACHE") or platformdirs.user_cache_dir("buildprof", appauthor=False))


class _Ledger(msgspec.Struct):
    """What filling a cache has cost, for one model. Losing it loses only an estimate."""

    format: int = 1
    cold: dict[str, float] = {}  # seconds by trial key, of builds that began with an empty cache
    layers: dict[str, float] = {}  # the most that each has taken
    reformats: float = 0.0

    def add(self, result: TrialResult) -> None:
        for layer in result.timeline.layers:
            if layer.finished and layer.work != "reformat":
                self.layers[layer.name] = max(layer.seconds, self.layers.get(layer.name, 0.0))
        self.reformats = max(self.reformats, result.timeline.work.get("reformat", 0.0))

    def saved(self, result: TrialResult, layers: Collection[str]) -> float:
        """The seconds that the build of an engine with these layers did not have to spend."""
        now = {layer.name: layer.seconds for layer in result.timeline.layers}
        on_layers = sum(max(0.0, self.layers.get(name, 0.0) - now.get(name, 0.0)) for name in layers)
        share = on_layers / sum(self.layers.values()) if on_layers else 0.0
        return on_layers + share * (self.reformats - result.timeline.work.get("reformat", 0.0))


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

    def cold_seconds(self, key: str, result: TrialResult, log: Path, *, warm: bool) -> float | None:
        """Note what a trial has put into the cache. For one that began warm, estimate its time from cold."""
        ledger = _Ledger()
        with contextlib.suppress(OSError), filelock.FileLock(f"{self._ledger}.lock", timeout=10):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                ledger = msgspec.json.decode(self._ledger.read_bytes(), type=_Ledger)
            ledger.add(result)
            if result.built and not warm:
                ledger.cold[key] = result.seconds
            write_bytes(self._ledger, msgspec.json.encode(ledger))
        if not warm:
            return None
        return round(ledger.cold.get(key) or result.seconds + ledger.saved(result, _engine_layers(log)), 3)


def _engine_layers(log: Path) -> set[str]:
    """A layer that the cache answers is never timed, so the timeline does not list it."""
    with log.open(encoding="utf-8", errors="replace") as lines:
        return {match[1] for line in lines if (match := _ENGINE_LAYER.match(line))}


def _writable(folder: Path) -> Path | None:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None
