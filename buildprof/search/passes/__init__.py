"""The cures. A pass reads the evidence and proposes a plan for one step; it has no threads, files or clock.

Each module here is a pass, with `FACTS` and `propose`. Its name is the `action` by which a step asks for it.
"""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
from typing import Any

from buildprof.transforms.base import Transform

from ..evidence import Answer, Evidence
from ..strategy import Step


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the scheduler has to know of a pass before it asks."""

    does: str  # for --dry-run; `{model}` stands for "original" or "simplified"
    applies: type[Transform] | None = None
    plans_from_the_graph: bool = False  # so it need not wait for a build to look slow
    is_a_last_resort: bool = False
    only_explains: bool = False  # it gives no engine


def _pass(action: str) -> Any:
    return importlib.import_module(f"{__name__}.{action}")


def import_all() -> None:
    """A recipe may name a transform that any pass defines."""
    for module in pkgutil.iter_modules(__path__):
        _pass(module.name)


def facts_of(step: Step) -> Facts:
    facts: Facts = _pass(step.action).FACTS
    keeps_the_settings = not (step.set or step.no_mixed_precision)
    return dataclasses.replace(
        facts,
        plans_from_the_graph=keeps_the_settings if facts.plans_from_the_graph else step.only_drops_mixed_precision,
        is_a_last_resort=bool(step.concedes) or (facts.is_a_last_resort and not step.pieces),
    )


def propose(step: Step, seen: Evidence) -> Answer:
    answer: Answer = _pass(step.action).propose(step, seen)
    return answer
