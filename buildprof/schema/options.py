"""What a search is asked."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .settings import Settings
from .traits import BuilderTraits
from .trials import BuilderInfo

SECONDS_FOR_THE_USERS_BUILD = 60.0  # with no budget, its engine wins if it is there by then


@dataclass(frozen=True)
class Options:
    """Moments are on the executor's clock."""

    builder: BuilderInfo
    traits: BuilderTraits
    settings: Settings
    budget: float = math.inf
    until: float = math.inf  # when all work ends
    jobs: int = 1
    began: float = 0.0
    default_until: float = math.inf  # a deadline that the user did not set, which waits for their delayed build
    max_pieces: int = 1
    max_data_size: int | None = None  # of a size that the model computes from its data
    simplifiers: tuple[str, ...] = ()
    allowed: frozenset[str] = frozenset()  # changes of contract
    always_locate: bool = False
    first: bool = False  # stop at the first engine that fits
    finish_baseline: bool = False
    any_error_will_do: bool = False  # the user has waived the comparison of outputs

    @property
    def stated_budget(self) -> float | None:
        return None if math.isinf(self.budget) else self.budget

    @property
    def slow_seconds(self) -> float:
        """A build that has taken this long is slow."""
        return self.stated_budget or self.traits.seconds_for_a_cure

    @property
    def keeps_weight_names(self) -> bool:
        """The user will refit the engine from their own ONNX."""
        return self.settings.is_refittable(self.builder.lacks)

    def jobs_for(self, *, compiler_bound: bool) -> int:
        return self.jobs if compiler_bound else min(self.jobs, self.gpus or self.jobs)

    @property
    def gpus(self) -> int:
        """That builds take turns on; 0 if they need none, or are handed them elsewhere."""
        return len(self.builder.gpus) if self.traits.times_tactics else 0
