"""Replacing a run's result all at once.

The new one is laid out in a folder of its own, and the earlier one stays untouched until the record has the new
one's Delivered event. From then on the new one stays whole in its folder until all of it is in place, and if the
run is killed meanwhile, the next command to open it finishes that.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from buildprof.schema.events import Delivered
from buildprof.util.files import replacing
from buildprof.util.leftovers import clear, sweep
from buildprof.util.own_files import Entry, OwnFiles, fingerprint, unused_name

from .journal import readable_events

DESCRIPTIONS = ("calibration.cache", "recipe.json", "manifest.json")


@dataclass(frozen=True)
class ResultSwap:
    own: OwnFiles
    record: Path

    @property
    def unfinished(self) -> bool:
        return any(it.delivery and (self.own.root / it.path).exists() for it in self.own.entries())

    @contextmanager
    def staging(self, name: str) -> Iterator[Path]:
        self.own.add([Entry(name, delivery=self._deliveries() + 1)])
        try:
            (self.own.root / name).mkdir(parents=True)
            yield self.own.root / name
        finally:
            self.finish()
            clear(self.own.root / name)

    def _deliveries(self) -> int:
        return sum(isinstance(it, Delivered) for it in readable_events(self.record))

    def finish(self) -> None:
        """Put the last staged result in place if the record has it, and otherwise drop it. This may be repeated."""
        own, entries = self.own, self.own.entries()
        last = max((at for at, it in enumerate(entries) if it.delivery), default=None)
        if last is None:
            return
        folder = entries[last].path
        new = {it.path for it in entries[last:] if it.in_result}
        staged = {name: own.root / folder / name for name in new if own.holds(f"{folder}/{name}")}
        staged = {name: path for name, path in staged.items() if path.is_file()}
        if staged and self._deliveries() >= entries[last].delivery:
            # Those that describe the engines go first and come last, so that none ever describes a mixture.
            own.delete(own.present(it for it in entries if it.path in DESCRIPTIONS and it.path in staged))
            own.make_way(staged)
            for name in staged.keys() - DESCRIPTIONS:
                self._place(staged[name], name)
            own.delete(own.present(it for it in entries if it.in_result and it.path not in new))
            for name in filter(staged.__contains__, DESCRIPTIONS):
                self._place(staged[name], name)
        own.delete(f"{folder}/{name}" for name in staged)
        sweep(own, folder)

    def _place(self, staged: Path, name: str) -> None:
        target = self.own.root / name
        try:
            with replacing(target) as partial:
                os.link(staged, partial)
        except OSError:  # not every file system has links, and a move needs no room
            shutil.move(staged, target)

    def retire(self, beside: Collection[str] = (), *, listed: bool = False) -> Path | None:
        """Move a result that the run no longer stands by out of the places where one is looked for.

        The files `beside` it go along. If they are `listed`, they stay the run's own, which it may delete.
        """
        root, names = self.own.root, self.own.present(it for it in self.own.entries() if it.in_result)
        folder = unused_name(root / "earlier-result")
        moved = [*sorted(names, key=DESCRIPTIONS.__contains__, reverse=True), *beside]
        if listed:
            self.own.add([Entry(f"{folder.name}/{name}", fingerprint(root / name)) for name in moved])
        for name in moved:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).rename(folder / name)
            self.own.prune(Path(name).parent)
        return folder if names else None
