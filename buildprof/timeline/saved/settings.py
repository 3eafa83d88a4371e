"""A logged build's settings and shapes."""

from __future__ import annotations

from buildprof.records.logs import Stated
from buildprof.records.settings import Settings, settings_from
from buildprof.records.shapes import Profile


def settings_of(stated: Stated) -> tuple[Settings, tuple[Profile, ...]]:
    return settings_from(stated.settings), tuple(profile for _, profile in sorted(stated.profiles.items()))
