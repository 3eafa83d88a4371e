"""Where a run leaves what it makes for its user."""

from __future__ import annotations

from dataclasses import dataclass

from buildprof.search.job import Job
from buildprof.store.journal import Journal
from buildprof.store.run_folder import RunFolder


@dataclass
class Destination:
    job: Job
    folder: RunFolder
    journal: Journal
