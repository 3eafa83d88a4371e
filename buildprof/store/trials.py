"""Knowing a trial by its content, and whether a past result still answers it."""

from __future__ import annotations

import hashlib
from pathlib import Path

import msgspec

from buildprof.schema.run import Run
from buildprof.schema.settings import Settings
from buildprof.schema.trials import StopEarly, Trial, TrialResult
from buildprof.util.files import files_digest
from buildprof.util.own_files import Entry

from .run_folder import RunFolder


def content_of(settings: Settings) -> dict[str, object]:
    """The settings that are not defaults, with each file that shapes the engine given by its digest, not its path."""
    content = settings.changes_from(Settings())
    if settings.calibration_cache:
        content["calibration_cache"] = digest_if_readable(Path(settings.calibration_cache))
    if settings.plugins:
        content["plugins"] = [digest_if_readable(Path(plugin)) for plugin in settings.plugins]
    return content


def digest_if_readable(path: Path) -> str:
    try:
        return files_digest([path])
    except OSError:  # the trial will say so
        return ""


def holds_engine(folder: RunFolder, number: int) -> bool:
    """Whether a trial's engine is still, byte for byte, the one that it built."""
    path = folder.trial_engine(number)
    digests = {it.digest for it in folder.own.entries() if it.digest and it.path == folder.name_of(path)}
    return digest_if_readable(path) in digests


class TrialStore:
    """What this run's trials, and those of the run that it resumes, have made."""

    def __init__(self, folder: RunFolder, run: Run, memory: int) -> None:
        self._folder, self._memory = folder, memory
        self._past = {it.start.key: it.result for it in run.trials.values() if it.finished}
        self.recalled: set[int] = set()
        self.engines: dict[str, Path] = {}  # made elsewhere, by the kind of piece that a refit can make them into

    def key_of(self, trial: Trial) -> str:
        """A run has one builder, which `resumable` sees to."""
        identity = ((trial.refit or trial.build_input).digest, trial.build_input.profiles, content_of(trial.settings))
        return hashlib.sha256(msgspec.json.encode(identity, order="sorted")).hexdigest()[:24]

    def number_of(self, key: str) -> int | None:
        return self._past[key].number if key in self._past else None

    def remember(self, key: str, result: TrialResult) -> None:
        """Call it before the result is recorded."""
        engine = self._folder.trial_engine(result.number)
        if result.built and engine.is_file():
            self._folder.own.add([Entry(self._folder.name_of(engine), digest=files_digest([engine]))])
        self._past[key] = result

    def recall(self, key: str, trial: Trial, stop_early: StopEarly | None = None) -> TrialResult | None:
        """A past result that answers this trial. A timeout holds only up to the limit that it ran under."""
        past = self._past.get(key)
        if past is None or trial.repeat:
            return None
        if past.built:
            usable = trial.role == "probe" or holds_engine(self._folder, past.number)
        elif past.stopped_by_forecast and stop_early and past.timeline.forecast:
            usable = bool(stop_early(past.timeline.forecast))
        elif past.status == "out_of_memory":  # under any other limit, memory may have been freed since
            usable = past.peak_memory > self._memory
        else:
            usable = past.status == "failed" or (past.status == "timeout" and past.seconds >= trial.limit)
        if usable:
            self.recalled.add(past.number)
        return past if usable else None
