"""Which timing cache a run uses, and what the time of a build that had it would be without it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock
import msgspec

from buildprof.schema.settings import Settings
from buildprof.schema.timeline import TACTIC_WORK, Timeline
from buildprof.schema.traits import traits_of
from buildprof.schema.trials import BuilderInfo, BuildInput, Trial, TrialResult
from buildprof.store.cache import cache_home
from buildprof.trt_worker.timing_cache import REPLACEABLE
from buildprof.util.files import write_bytes

_ENGINE_LAYER = re.compile(r"\tLayer\(\w+\): (.*?), Tactic: ")
_LARGEST_CACHE = 1 << 30  # since TensorRT 10 it holds compiled kernels, and every new worker loads it
_MOST_FILES_BESIDE_A_CACHE = 48


def files_in(home: Path) -> list[Path]:
    """The timing caches that buildprof has claimed there, with what it keeps beside them."""
    claimed = [it.name.removesuffix(REPLACEABLE) for it in home.glob(f"*.cache{REPLACEABLE}")]
    beside = rf"({re.escape(REPLACEABLE)}|(\.[0-9a-f]+\.snapshot)*(\.lock)?)"
    files = [it for name in claimed for it in home.glob("*") if re.fullmatch(re.escape(name) + beside, it.name)]
    ledgers = [it for it in home.glob("costs/*") if re.fullmatch(r"[0-9a-f]{24}\.json(\.lock)?", it.name)]
    return [it for it in (*files, *ledgers) if it.is_file()]


class _Ledger(msgspec.Struct):
    """What filling a cache has cost, for one model and its shapes. Losing it loses only an estimate."""

    format: int = 1
    cold: dict[str, float] = {}  # seconds by trial key, of builds that began with an empty cache
    layers: dict[str, float] = {}  # the most that each has taken
    reformats: float = 0.0

    def add(self, timeline: Timeline) -> None:
        for layer in timeline.layers:
            if layer.finished and layer.work != "reformat":
                self.layers[layer.name] = max(layer.seconds, self.layers.get(layer.name, 0.0))
        self.reformats = max(self.reformats, timeline.work.get("reformat", 0.0))

    def saved(self, result: TrialResult, layers: Collection[str]) -> float:
        """The seconds that the build of an engine with these layers did not have to spend."""
        now = {layer.name: layer.seconds for layer in result.timeline.layers}
        on_layers = sum(max(0.0, self.layers.get(name, 0.0) - now.get(name, 0.0)) for name in layers)
        share = on_layers / sum(self.layers.values()) if on_layers else 0.0
        return on_layers + share * (self.reformats - result.timeline.work.get("reformat", 0.0))


class SharedCache:
    def __init__(
        self,
        path: Path,
        ledgers: Path,
        model_and_shapes: str,
        of_the_run: Path | None = None,
        tactics_in_compiler: bool = False,
    ) -> None:
        self._tactics_in_compiler = tactics_in_compiler
        self.path, self._ledgers, self._model_and_shapes = path.absolute(), ledgers, model_and_shapes
        self.of_the_run = of_the_run and of_the_run.absolute()
        self._judged_model: str | None = None
        self._run, self._of_plans = uuid.uuid4().hex, set[Path]()

    def judge_cold(self, model_digest: str) -> None:
        """From now on a build starts warm only where its cold time is known, or can be worked out."""
        self._judged_model = model_digest

    def files_for(self, key: str, trial: Trial) -> tuple[Path, Path | None]:
        """The trial's cache, and the file that takes its place once that exists.

        What a warm build saved is known by its layers' names. So the user's own graph gets only its own timings, and
        a changed one only those of its plan. Both are kept as snapshots, which the next user of `path` merges in.
        """
        if self._judged_model is None or key in _read_ledger(self._ledger_file(trial.build_input)).cold:
            return self.path, self.of_the_run
        is_own = trial.build_input.digest == self._judged_model
        identity = self._model_and_shapes if is_own else f"{self._run}{trial.plan}"
        name, own = _hashed(identity), None
        if self.of_the_run:
            own = self.of_the_run.with_name(f"{name}.cache")
            self._of_plans.add(own)
            if self.of_the_run.exists():
                own.touch()
        return Path(f"{self.path}.{name}.snapshot"), own

    @staticmethod
    def choose(
        builder: BuilderInfo, settings: Settings, model_and_shapes: str, scratch: Path, *, cold: bool
    ) -> SharedCache | None:
        """The user's file; or the one for this GPU and version; or, for a cold start, one that lasts for the run."""
        if "timing_cache" in builder.lacks:
            return None
        home = scratch if cold else _writable(cache_home()) or scratch
        name = re.sub(r"[^\w.]+", "-", f"{builder.gpu}-{builder.version}")
        path = Path(settings.timing_cache or home / f"{name}.cache")
        if settings.timing_cache or home == scratch:
            return SharedCache(path, home / "costs", model_and_shapes)
        _claim(path)
        of_the_run = scratch / "disturbed.cache"
        return SharedCache(path, home / "costs", model_and_shapes, of_the_run, traits_of(builder).tactics_in_compiler)

    def note_a_shared_gpu(self) -> None:
        """A ForeignNode may time tactics in silence, and those timings are now disturbed. They end with the run."""
        if self._tactics_in_compiler and self.of_the_run:
            for path in (self.of_the_run, *self._of_plans):
                path.touch()

    def note_a_pause(self, of_the_run: Path | None, so_far: Timeline) -> None:
        """It may have lengthened one timing. What that build's cache gains from now on ends with the run."""
        doing = {layer.work for layer in so_far.layers if not layer.finished}
        if of_the_run and (doing.intersection(TACTIC_WORK) or ("compiler" in doing and self._tactics_in_compiler)):
            of_the_run.touch()

    def _ledger_file(self, build_input: BuildInput) -> Path:
        """Pinning a model's shapes keeps its layers' names, but not their timings, so it has a ledger of its own."""
        return self._ledgers / f"{_hashed(f'{self.path}{self._model_and_shapes}{build_input.dynamic}')}.json"

    @contextlib.contextmanager
    def _ledger(self, build_input: BuildInput) -> Iterator[_Ledger]:
        path, locked = self._ledger_file(build_input), False
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=10))
                locked = True
            yield (ledger := _read_ledger(path))
            if locked:
                with contextlib.suppress(OSError):
                    write_bytes(path, msgspec.json.encode(ledger))

    def note(self, build_input: BuildInput, timeline: Timeline) -> None:
        """What a running build has put into the cache so far."""
        with self._ledger(build_input) as ledger:
            ledger.add(timeline)

    def cold_seconds(
        self, key: str, build_input: BuildInput, result: TrialResult, log: Path, *, warm: bool
    ) -> float | None:
        """Note what a trial has put into the cache. For one that began warm, estimate its time from cold."""
        with self._ledger(build_input) as ledger:
            ledger.add(result.timeline)
            if result.built and not warm:
                ledger.cold[key] = result.seconds
        if not warm:
            return None
        return round(ledger.cold.get(key) or result.seconds + ledger.saved(result, _engine_layers(log)), 3)


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _read_ledger(path: Path) -> _Ledger:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=_Ledger)
    return _Ledger()


def _claim(cache: Path) -> None:
    """Lets workers replace a cache that TensorRT rejects. No entry can be taken out, so one too large starts again."""
    with contextlib.suppress(OSError):
        Path(f"{cache}{REPLACEABLE}").touch()
        beside = sorted(cache.parent.glob(f"{cache.name}.*.snapshot*"), key=lambda it: it.stat().st_mtime)
        for file in beside[:-_MOST_FILES_BESIDE_A_CACHE]:
            file.unlink()
        if cache.stat().st_size > _LARGEST_CACHE:
            cache.unlink()


def _engine_layers(log: Path) -> set[str]:
    """A layer that the cache answers is never timed, so the timeline does not list it."""
    with log.open(encoding="utf-8", errors="replace") as lines:
        return {match[1] for line in lines if (match := _ENGINE_LAYER.match(line))}


def _writable(folder: Path) -> Path | None:
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None
