"""What a resumed run may take over from the earlier one."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from buildprof.schema.events import Delivered, Delivery, Found
from buildprof.schema.findings import Finding
from buildprof.schema.run import Run
from buildprof.store.journal import Journal
from buildprof.store.run_folder import RunFolder
from buildprof.store.trials import content_of, holds_engine
from buildprof.util.errors import InputError
from buildprof.util.own_files import Entry
from buildprof.util.secrets import mask_secrets

from ..report import open_run

if TYPE_CHECKING:
    from buildprof.search.job import Job


def resumable(folder: RunFolder, job: Job) -> Run:
    earlier = open_run(folder)
    if earlier.start.model.digest != job.model.source_digest:
        raise InputError("The model is not the one that this run began with. Give another --out, or --overwrite.")
    if str(earlier.start.builder) != str(job.options.builder):
        raise InputError(f"This run began with {earlier.start.builder}, not {job.options.builder}. Give another --out.")
    for piece in earlier.delivery.pieces if earlier.delivery else ():  # so that they need not be built again
        folder.take_back(piece.engine, piece.trial)
    return earlier


def brought_up_to_date(folder: RunFolder, job: Job) -> tuple[Run | None, Path | None]:
    """Makes way for a new result. Gives the earlier run if its trials still hold, and where its result is now."""
    start = open_run(folder).start
    holds = (start.model.digest, str(start.builder)) == (job.model.source_digest, str(job.options.builder))
    earlier = resumable(folder, job) if holds and not job.cold else None
    retired = folder.keep_as_the_earlier_result()
    if earlier is None:
        folder.begin_anew()
    return earlier, retired


def carry_over(folder: RunFolder, job: Job, journal: Journal, delivery: Delivery | None) -> None:
    """The earlier result stands only if it is whole, and the same engines are still being asked for."""
    asked = msgspec.json.encode((job.profiles, content_of(job.options.settings)), order="sorted")
    digest, where = hashlib.sha256(asked).hexdigest(), mask_secrets(str(job.model.source))
    now = Entry(folder.name_of(folder.events), digest=digest, model=where)
    before = [it.digest for it in folder.own.entries() if it.path == now.path and it.digest]
    if delivery and before[-1:] == [digest]:
        intact = folder.own.present(it for it in folder.own.entries() if it.in_result)
        if all({it.engine, it.onnx} <= intact and holds_engine(folder, it.trial) for it in delivery.pieces):
            journal.emit(Delivered(delivery))
    folder.own.add([now])


def retire_stale_result(folder: RunFolder, journal: Journal) -> None:
    if journal.run.delivery is None and (place := folder.retire_result()):
        message = f"The result from before --resume is damaged, or is not what is now asked. It is in {place.name}/."
        journal.emit(Found(Finding("result_retired", message)))
