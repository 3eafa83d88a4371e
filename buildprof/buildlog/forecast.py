"""When a build will end, from the layers that it has timed and those that are left.

The builder says how many layers the optimized graph has, then searches them one by one, then times reformats between
them (before them, up to 8.5). What is left is priced at this build's own rates:

- convolutions, by how many distinct ones the parser listed that have not been timed;
- ForeignNodes, by how many layers are left, and the one in hand by the precisions that it has yet to be compiled in;
- other layers, by how much of the rest of the network is unlike anything before it;
- reformats, by the number of format combinations, at the pace of this build's tactics.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field

from buildprof.schema.timeline import Forecast, Work

from .network import ParsedNetwork

_LAYERS_FOR_A_RATE = 3
_OVERRUN = 2
_MOST_NODES_FUSED = 20  # on average; with fewer layers than that, most of the model is in a ForeignNode
_LAYERS_TO_TRUST_A_RATE = 8
_TRUSTED_SHARE = 0.5  # of the work that is expected, what `at_least` counts on
_REFORMATS_PER_COMBINATION = 3  # a tensor is converted between pairs of formats; most pairs come from the cache
_TACTICS_PER_REFORMAT = 3
_TENSORS_PER_LAYER = 1.3
_REFORMAT_TO_OTHER_TACTICS = 1.25
_COMPILER_WORK = ("compiler", "pointwise")  # their time is compilation, not timing
_FINISHING_SHARE = 0.03  # planning memory and writing the engine


@dataclass
class _Rate:
    """The cost of one kind of layer. The slowest is left out: it paid for kernels that later ones reuse."""

    seconds: float = 0.0
    slowest: float = 0.0
    count: int = 0

    def add(self, seconds: float) -> None:
        self.seconds, self.slowest, self.count = self.seconds + seconds, max(self.slowest, seconds), self.count + 1

    @property
    def recurring(self) -> float:
        return (self.seconds - self.slowest) * self.count / (self.count - 1) if self.count > 1 else 0.0


@dataclass
class _Search:
    """One layer's turn."""

    start: float
    work: Work | None = None  # None while nothing has been timed: a constant, or a layer that the cache answers
    convolution: int | None = None
    tactics: int = 0
    combinations: int = 0
    combination_start: float = 0.0
    last_tactic: float | None = None  # when the runner in hand last timed one
    precisions: set[str] = field(default_factory=set)


class BuildProgress:
    """One pass over the layers. `forecast` only reads numbers and copies, so another thread may call it."""

    def __init__(self, network: ParsedNetwork, layers: int, start: float, passes_left: int) -> None:
        self.layers = layers
        self.layers_done = 0
        self._network, self._start, self._passes_left = network, start, passes_left
        self._search: _Search | None = None
        self._rates: dict[Work, _Rate] = collections.defaultdict(_Rate)
        self._convolutions = _Rate()
        self._convolutions_timed: set[int] = set()
        self._products_timed = 0.0
        self._timed = 0
        self._precisions: set[str] = set()
        self._combinations = 0
        self._tactics = 0
        self._takes_first_tactic = False  # as the lowest optimization level does, which makes reformats free
        self._tactic_seconds = 0.0
        self._further_tactics = _Rate()  # after a runner's first, which also pays for setting it up
        self._reformats_start: float | None = None
        self._reformats_first = False
        self._tensors_done = 0
        self._end: float | None = None

    def next_layer(self, at: float) -> None:
        self._close(at)
        self._reformats_first |= self._reformats_start is not None
        self._reformats_start = None
        self._search = _Search(at)

    def next_combination(self, precision: str, at: float) -> None:
        self._precisions.add(precision)
        if search := self._search:
            search.combinations += 1
            search.combination_start = at
            search.precisions.add(precision)

    def timing(self, layer: str, work: Work) -> None:
        if not (search := self._search):
            return
        search.last_tactic = None
        if search.work is None:
            search.work = work
            kinds = (self._network.convolutions.get(part) for part in layer.replace(" || ", " + ").split(" + "))
            search.convolution = next((kind for kind in kinds if kind is not None), None)

    def tactic(self, at: float, *, timed: bool) -> None:
        if not timed:
            self._takes_first_tactic = True
        elif search := self._search:
            search.tactics += 1
            if search.last_tactic is not None and search.work not in _COMPILER_WORK:
                self._further_tactics.add(at - search.last_tactic)
            search.last_tactic = at

    def reformats(self, at: float, *, new_tensor: bool) -> None:
        self._close(at)
        self._tensors_done += new_tensor
        if self._reformats_start is None:
            self._reformats_start = at

    def finish(self, at: float) -> None:
        self._close(at)
        self._end = at

    def _close(self, at: float) -> None:
        search, self._search = self._search, None
        if not search:
            return
        self.layers_done += 1
        if not search.work:
            return
        seconds = at - search.start
        self._timed += 1
        self._combinations += search.combinations
        if search.convolution is None:
            self._rates[search.work].add(seconds)
        else:
            self._convolutions.add(seconds)
            if search.convolution not in self._convolutions_timed:
                self._convolutions_timed.add(search.convolution)
                self._products_timed += self._network.products.get(search.convolution, 0.0)
        if search.work not in _COMPILER_WORK:
            self._tactics += search.tactics
            self._tactic_seconds += seconds

    def forecast(self, now: float, spent: Mapping[Work, float]) -> Forecast | None:
        search, reformats_start, end = self._search, self._reformats_start, self._end
        left: dict[Work, float] = collections.defaultdict(float)
        sure = 0.0
        if end is None and reformats_start is not None:
            if not self.layers_done:
                return None
            left["reformat"] = self._reformats_left(now - reformats_start)
        elif end is None:
            in_hand = self._search_left(search, now) if search else 0.0
            if in_hand is None:
                return None
            left.update(self._layers_left(search))
            if self._timed >= _LAYERS_TO_TRUST_A_RATE:
                sure = _TRUSTED_SHARE * self._least_of(left)
            if not self._reformats_first:
                left["reformat"] += self._reformats_expected(sum(left.values()))
            left[(search and search.work) or "other_tactics"] += in_hand
        this_pass = (now if end is None else end) - self._start + sum(left.values())
        left["other_tactics"] += self._passes_left * this_pass
        left["other"] = max(0.0, _FINISHING_SHARE * this_pass - (0.0 if end is None else now - end))
        seconds = now + sum(left.values())
        work = {kind: round(spent.get(kind, 0.0) + left.get(kind, 0.0), 3) for kind in {**spent, **left}}
        done = now / seconds if seconds else 0.0
        return Forecast(round(seconds, 3), now + sure, round(done, 3), {kind: it for kind, it in work.items() if it})

    def _search_left(self, search: _Search, now: float) -> float | None:
        """What the layer in hand will still take. None if nothing so far says what the build will take."""
        so_far = now - search.start
        if search.work == "compiler" and so_far > search.start - self._start:
            if search.combinations < 2:
                return None
            each = (search.combination_start - search.start) / (search.combinations - 1)
            if now - search.combination_start > _OVERRUN * each:  # the earlier ones were no guide to this one
                return None
            untried = len(self._precisions) - len(search.precisions)
            return max(0.0, each - (now - search.combination_start)) + each * untried
        hides_the_rest = (
            self._network.computing_nodes > _MOST_NODES_FUSED * self.layers and "compiler" not in self._rates
        )
        if self._timed < _LAYERS_FOR_A_RATE or not self.layers or hides_the_rest:
            return None
        return so_far  # at a random moment, a layer is halfway

    def _layers_left(self, search: _Search | None) -> dict[Work, float]:
        """The layers after the one in hand."""
        done = max(1, self.layers_done)
        left = max(0, self.layers - done - 1)
        if not left:
            return {}
        known = self._network.novelty_before(done / self.layers)
        to_come = 1 - self._network.novelty_before((done + 1) / self.layers)
        by_count = left / done
        by_novelty = min(by_count, to_come / known) if known else by_count
        work = {
            kind: rate.recurring * (by_count if kind == "compiler" else by_novelty)
            for kind, rate in self._rates.copy().items()
        }
        if timed := len(self._convolutions_timed):
            in_hand = bool(search and search.convolution is not None)
            untimed = max(0, min(left, len(self._network.products) - timed - in_hand))
            work["convolution"] = work.get("convolution", 0.0) + self._convolutions.recurring / timed * untimed
        return work

    def _least_of(self, left: Mapping[Work, float]) -> float:
        """Where kernels run long, as on a small GPU, a tactic costs by its arithmetic: lighter layers are cheaper."""
        by_count, timed = left.get("convolution", 0.0), self._products_timed
        by_size = self._convolutions.recurring * (self._network.all_products / timed - 1) if timed else by_count
        return sum(left.values()) - by_count + max(0.0, min(by_count, by_size))

    def _reformats_expected(self, layer_seconds_left: float) -> float:
        tactics, combinations = self._tactics, self._combinations
        if self._takes_first_tactic or tactics <= combinations:  # the latter: the timing cache is answering
            return 0.0
        recurring = self._convolutions.recurring + sum(rate.recurring for rate in self._rates.copy().values())
        in_all = combinations * (1 + layer_seconds_left / recurring) if recurring else combinations
        pace, further = self._tactic_seconds / tactics, self._further_tactics
        if further.count:  # at low levels, a layer's few tactics are the least of its time
            pace = min(pace, _REFORMAT_TO_OTHER_TACTICS * further.seconds / further.count)
        return in_all * _REFORMATS_PER_COMBINATION * _TACTICS_PER_REFORMAT * pace

    def _reformats_left(self, so_far: float) -> float:
        """The expectation gives way to the measured pace as the reformats go on."""
        done = min(1.0, self._tensors_done / (_TENSORS_PER_LAYER * max(self.layers, self.layers_done)))
        return (1 - done) * ((1 - done) * self._reformats_expected(0.0) + so_far)
