"""The layout of a run folder, and who may write to it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import msgspec

from buildprof.schema.events import AnyEvent, Blamed, Delivered, TrialStarted
from buildprof.util.errors import InputError
from buildprof.util.files import copy_file, replacing, write_bytes
from buildprof.util.leftovers import NAMED_BY_A_RUN, clear, delete_half_written, sweep
from buildprof.util.own_files import Entry, OwnFiles, files_under, fingerprint, unused_name
from buildprof.util.units import listed

from .journal import model_digest_of, readable_events
from .result_swap import DESCRIPTIONS, ResultSwap

DEFAULT_PARENT = Path("buildprof-runs")
_RECORD, _WORK, _SCRATCH = "events.jsonl", "work", "work/.scratch"
_REPORTS = ("report.html", "report.json", "report.md", "trace.json", "layers.csv")
_REPRODUCER = ("culprit.onnx", "culprit.onnx.data", "culprit.md")
_EARLIER, _REQUEST = "earlier-result", ".request"  # the latter is only a name in the list of files
_FOLDERS = ("engines", "onnx", "runtime", "triton", "weights", "logs", _WORK)


@dataclass(frozen=True)
class RunFolder:
    root: Path
    _not_scratch: set[Path] = field(default_factory=set, compare=False)  # found in `work` as the claim began

    @property
    def own(self) -> OwnFiles:
        return OwnFiles(self.root)

    @property
    def _swap(self) -> ResultSwap:
        return ResultSwap(self.own, self.events)

    @property
    def events(self) -> Path:
        return self.root / _RECORD

    @property
    def recipe(self) -> Path:
        return self.root / "recipe.json"

    @property
    def work(self) -> Path:
        """A temporary folder, which lasts as long as the claim."""
        return self.root / _SCRATCH

    @property
    def has_begun(self) -> bool:
        """A run that was killed, or found the disk full, may have left an empty record."""
        return model_digest_of(self.events) is not None

    def log(self, trial: int) -> Path:
        return self.root / "logs" / f"trial-{trial:03}.log"

    def trial_engine(self, trial: int) -> Path:
        return self.root / _WORK / f"trial-{trial:03}.engine"

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def model_as_last_seen(self) -> Path | None:
        return next((Path(it.model) for it in reversed(self.own.entries()) if os.path.isfile(it.model)), None)

    def check_is_not_of_several(self, needed_file: str) -> None:
        if inner := sorted(str(it.parent) for it in self.root.glob(f"*/{needed_file}")):
            raise InputError(
                f"{self.root} holds no run itself, but folders in it do. Name one of them: {listed(inner)}."
            )

    def check_holds_run(self) -> None:
        """For those who read a run: a result that a kill left half in place is first put there whole."""
        if not self.events.is_file():
            self.check_is_not_of_several(_RECORD)
            raise InputError(f"{self.root} holds no run (it has no events.jsonl). Name the --out folder of one.")
        if self._swap.unfinished:
            with contextlib.suppress(InputError), self._locked():  # else its run is alive, or it is read-only
                self._swap.finish()

    def check_free(self, *, resume: bool, overwrite: bool, inputs: Iterable[Path]) -> None:
        """Refuse a folder in which this run would destroy something that the user did not give up."""
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{self.root} is a file. Give --out a folder.")
        if resume and overwrite:
            raise InputError("--resume keeps the earlier run and --overwrite removes it. Give one of them.")
        if not (self.has_begun or self.own.path.exists()):
            for name in (_RECORD, *_REPORTS, *_REPRODUCER, *DESCRIPTIONS, *_FOLDERS):
                if os.path.lexists(self.root / name):
                    raise InputError(f"{self.root / name} exists, and a run would write there. Give another --out.")
            if resume:
                raise InputError(f"There is no run to resume in {self.root}. Check --out, or drop --resume.")
        if self.has_begun and not (resume or overwrite):
            raise InputError(f"{self.root} already holds a run. Give another --out, or --overwrite to replace it.")
        if not (self.has_begun or overwrite) and any(it.in_result for it in self.own.entries()):
            raise InputError(f"The run in {self.root} has lost its record. Give another --out, or --overwrite.")
        written = {os.path.realpath(self.root / it.path) for it in self.own.entries() or self._unlisted()}
        for path in inputs:
            if os.path.realpath(path) in written:
                raise InputError(f"{path} is part of the run in {self.root}, and would be lost. Give another --out.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.root / ".buildprof-lock", timeout=0)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another buildprof is working in {self.root}. Wait, or give another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.root}: {error.strerror}. Give another --out.") from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def claimed(self, *, resume: bool, overwrite: bool, inputs: Iterable[Path]) -> Iterator[None]:
        """Hold the folder for one run."""
        with self._locked():
            self.check_free(resume=resume, overwrite=overwrite, inputs=inputs)
            self._list_if_unlisted()
            self._swap.finish()
            sweep(self.own, _SCRATCH)
            delete_half_written(self.own, (*_REPORTS, *_REPRODUCER))
            if not self.has_begun and self.events.exists() and (self.events.is_dir() or self.events.stat().st_size):
                self.events.rename(unused_name(self.events, ".yours"))
            if overwrite:
                self.own.delete(sorted(self.own.present(self.own.entries()), key=_RECORD.__eq__))  # the record last
                self.own.path.write_bytes(b"")
            self.own.add([Entry(_RECORD)])
            self.events.touch()
            self.work.mkdir(parents=True, exist_ok=True)
            self.log(0).parent.mkdir(exist_ok=True)
            self._not_scratch.update(files_under(self.work))
            try:
                yield
            finally:
                self._clear_scratch()
                self.own.prune(Path("logs"))
                with contextlib.suppress(OSError):  # a full disk has been reported already
                    self.own.seal(_RECORD)

    def _unlisted(self) -> Iterator[Entry]:
        """The files of a run from before runs listed them, by its record."""
        if not self.has_begun:
            return
        yield from map(Entry, (_RECORD, *_REPORTS))
        events = readable_events(self.events)
        for event in events:
            if isinstance(event, TrialStarted):
                yield from map(Entry, self._files_of_trial(event.number))
            elif isinstance(event, Blamed) and event.bottleneck.reproducer:
                yield from map(Entry, _REPRODUCER)
        if delivery := next((it.delivery for it in reversed(events) if isinstance(it, Delivered)), None):
            names = list(DESCRIPTIONS[0 if delivery.settings.calibration_cache else 1 :])
            names += [name for it in delivery.pieces for name in (it.engine, it.onnx, f"{it.onnx}.data")]
            served = map(self.name_of, files_under(self.root / "triton")) if len(delivery.pieces) > 1 else ()
            names += filter(NAMED_BY_A_RUN.fullmatch, served)
            yield from (Entry(name, in_result=True) for name in names)

    def _list_if_unlisted(self) -> None:
        if not self.own.entries():
            self.own.add(
                it if it.path == _RECORD else Entry(it.path, fingerprint(self.root / it.path), it.in_result)
                for it in self._unlisted()
                if (self.root / it.path).is_file()
            )

    def _files_of_trial(self, number: int) -> list[str]:
        return [self.name_of(self.log(number)), self.name_of(self.trial_engine(number))]

    def hear(self, event: AnyEvent) -> None:
        """A trial's worker writes its files itself, so they are listed as it starts."""
        if isinstance(event, TrialStarted):
            self.will_write(*self._files_of_trial(event.number))

    def will_write(self, *names: str) -> None:
        """For files that grow in place."""
        self.own.make_way(names)
        self.own.add(map(Entry, names))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A temporary path, whose file then becomes the run's `name`."""
        self._list_if_unlisted()
        with replacing(self.root / name) as partial:
            yield partial
            self.own.add([Entry(name, fingerprint(partial))])
            self.own.make_way([name])

    def remove(self, *names: str) -> None:
        """Delete the run's own files at, or under, these names."""
        entries = (it for it in self.own.entries() if any(Path(it.path).is_relative_to(name) for name in names))
        self.own.delete(self.own.present(entries))

    def new_result(self) -> AbstractContextManager[Path]:
        """An empty folder, in which to lay out a whole result as it will be in the run folder. See `list_result`."""
        return self._swap.staging(f"{_WORK}/result-{secrets.token_hex(4)}")

    def list_result(self, staged: Path) -> None:
        """It takes the earlier result's place if the record gets its Delivered event next."""
        self.own.add([Entry(it.relative_to(staged).as_posix(), fingerprint(it), True) for it in files_under(staged)])

    def retire_result(self) -> Path | None:
        return self._swap.retire()

    @property
    def last_request(self) -> str:
        """The digest of what the last run was asked, if that run came to its end."""
        entries = [it for it in self.own.entries() if it.path in (_REQUEST, _RECORD)]
        return entries[-1].digest if entries and entries[-1].path == _REQUEST else ""

    def note_request(self, digest: str) -> None:
        self.own.add([Entry(_REQUEST, digest=digest)])

    def _last_result(self) -> list[Entry]:
        entries = self.own.entries()
        last = max((at for at, it in enumerate(entries) if it.delivery), default=0)
        return [it for it in entries[last:] if it.in_result]

    @property
    def holds_its_whole_result(self) -> bool:
        result = self._last_result()
        return bool(result) and self.own.present(result) == {it.path for it in result}

    @property
    def holds_its_reports(self) -> bool:
        return len(self.own.present(it for it in self.own.entries() if it.path in _REPORTS)) == len(_REPORTS)

    def is_a_copy_of_the_result(self, engine: Path) -> bool:
        engines = {it.fingerprint for it in self._last_result() if it.path.startswith("engines/")}
        return os.path.isfile(engine) and fingerprint(engine) in engines

    def keep_as_the_earlier_result(self) -> Path | None:
        """With its reports. It takes the place of the one before it only if it is whole, so a good one always stays."""
        own, entries = self.own, self.own.entries()
        if not own.present(it for it in entries if it.in_result):
            return None
        if self.holds_its_whole_result:
            own.delete(own.present(it for it in entries if it.path.startswith(_EARLIER)))
        beside = (it for it in entries if it.path in (*_REPORTS, "baseline.engine") or it.path.startswith("kept/"))
        return self._swap.retire(own.present(beside), listed=True)

    def begin_anew(self) -> None:
        """All but the earlier result goes, the record last."""
        own, entries = self.own, self.own.entries()
        kept = [it for it in entries if it.path.startswith(_EARLIER)]
        own.delete(own.present(it for it in entries if it.path != _RECORD and not it.path.startswith(_EARLIER)))
        there = own.present(kept)
        entries = [*(it for it in kept if it.path in there), Entry(_RECORD)]
        write_bytes(own.path, msgspec.json.Encoder().encode_lines(entries))
        write_bytes(self.events, b"")
        self.work.mkdir(parents=True, exist_ok=True)
        self.log(0).parent.mkdir(exist_ok=True)

    def take_back(self, engine: str, trial: int) -> None:
        """Make a delivered engine its trial's again."""
        if self.own.holds(engine) and (self.root / engine).is_file() and not os.path.lexists(self.trial_engine(trial)):
            self.own.add([Entry(self.name_of(self.trial_engine(trial)), fingerprint(self.root / engine))])
            copy_file(self.root / engine, self.trial_engine(trial), link=True)

    def _clear_scratch(self) -> None:
        clear(self.work, self._not_scratch)
        self.own.prune(Path(_WORK))

    def clear_work(self, *, keep_engines: bool) -> None:
        """Engines that were not delivered are worth keeping only for a run that may be resumed."""
        self._clear_scratch()
        delete_half_written(self.own, ())
        if not keep_engines:
            self.remove(_WORK)


def default_folders_of(name: str) -> list[Path]:
    """Those that earlier runs on a model of this name were given."""
    return [it for it in DEFAULT_PARENT.glob("*") if re.fullmatch(rf"{re.escape(name)}(-\d+)?", it.name)]


def default_folder(name: str, digest: str, *, resume: bool, overwrite: bool) -> Path:
    """For a run on the model `name`: the last folder of that very model if one is wanted, or else a new one."""
    numbered = (DEFAULT_PARENT / (name if count == 1 else f"{name}-{count}") for count in itertools.count(1))
    if resume or overwrite:
        if same := [it for it in default_folders_of(name) if model_digest_of(RunFolder(it).events) == digest]:
            return max(same, key=lambda it: (RunFolder(it).events.stat().st_mtime_ns, len(it.name), it.name))
        if resume:
            raise InputError(f"There is no run of this model to resume in {DEFAULT_PARENT}. Name one with --out.")
    DEFAULT_PARENT.mkdir(exist_ok=True)
    while True:
        with contextlib.suppress(FileExistsError):  # making it is what reserves it against a run started alongside
            (path := next(numbered)).mkdir()
            return path
