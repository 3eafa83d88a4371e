"""Who is charged for each second: a layer, or the stage that the build is in."""

from __future__ import annotations

import collections
import copy
from dataclasses import dataclass, field

from buildprof.schema.timeline import WORK_NAMES, LayerTime, Stretch, Work

from .highlights import LongestStretches, stretch
from .network import ParsedNetwork

FURTHER_LAYERS = "(further layers: "  # starts the name under which those past the limit are summed
_MOST_LAYERS = 50_000  # bounds the memory that an endless log can take


@dataclass(slots=True)
class _Layer:
    work: Work
    seconds: float = 0.0
    blocks: int = 0
    tactics: int = 0
    formats: int = 0
    precisions: dict[str, float] = field(default_factory=dict)

    def charge(self, seconds: float, precision: str) -> None:
        self.seconds += seconds
        if self.work == "compiler" and precision:
            self.precisions[precision] = self.precisions.get(precision, 0.0) + seconds


class Ledger:
    def __init__(self, stage: Work) -> None:
        self.layer = ""  # the one being timed or compiled
        self.stage = stage
        self._stretches = LongestStretches(most=150, shortest=0.5)
        self._work: dict[Work, float] = collections.defaultdict(float)
        self._layers: dict[str, _Layer] = {}
        # Kernels are generated before the line that names their layer, so that time waits here for the name.
        self._lead_in: float | None = None
        self._precision = ""
        self._new_formats = False
        self._stretch = ("", 0.0, 0.0)  # layer, start, end

    @property
    def doing(self) -> Work:
        layer = self._layers.get(self.layer)
        return layer.work if layer else self.stage

    def charge(self, seconds: float, until: float) -> None:
        if self.layer:
            layer = self._layers[self.layer]
            layer.charge(seconds, self._precision)
            self._work[layer.work] += seconds
            name, start, end = self._stretch
            if name != self.layer:
                if name:
                    self._stretches.add(name, self._layers[name].work, start, end)
                start = until - seconds
            self._stretch = (self.layer, start, until)
        elif self._lead_in is not None:
            self._lead_in += seconds
        else:
            self._work[self.stage] += seconds

    def charge_aside(self, seconds: float) -> None:
        """Time that belongs to no layer and no stage."""
        self._work["other"] += seconds

    def await_layer(self) -> None:
        self.layer, self._lead_in = "", self._lead_in or 0.0

    def next_formats(self, precision: str) -> None:
        self.await_layer()
        self._precision, self._new_formats = precision, True

    def enter(self, name: str, work: Work, at: float) -> None:
        if len(self._layers) >= _MOST_LAYERS and name not in self._layers:
            name = f"{FURTHER_LAYERS}{WORK_NAMES[work]})"
        layer = self._layers.get(name) or self._layers.setdefault(name, _Layer(work))
        layer.blocks += 1
        layer.formats += self._new_formats
        lead_in, self.layer, self._lead_in, self._new_formats = self._lead_in, name, 0.0, False
        if lead_in:
            self.charge(lead_in, at)

    def tactic(self) -> None:
        if self.layer:
            self._layers[self.layer].tactics += 1

    def leave(self, at: float) -> None:
        lead_in, self._lead_in, self.layer, self._precision = self._lead_in, None, "", ""
        self.charge(lead_in or 0.0, at)

    def work(self, silence: float) -> dict[Work, float]:
        """Seconds by kind, with a last silence spent on what the build was doing."""
        work, doing = dict(self._work), self.doing
        work[doing] = work.get(doing, 0.0) + silence + (self._lead_in or 0.0)
        return {kind: round(seconds, 3) for kind, seconds in work.items() if seconds}

    def layers(self, silence: float, network: ParsedNetwork) -> tuple[LayerTime, ...]:
        nodes = network.nodes_of(self._layers)
        layers = []
        for name, it in self._layers.items():
            finished = name != self.layer
            if not finished:
                it = copy.deepcopy(it)
                it.charge(silence, self._precision)
            precisions = {precision: round(spent, 3) for precision, spent in it.precisions.items()}
            counts = (it.blocks, finished, it.tactics, it.formats)
            layers.append(LayerTime(name, it.work, round(it.seconds, 3), *counts, nodes[name], precisions))
        return tuple(sorted(layers, key=lambda layer: -layer.seconds))

    def stretches(self, now: float, silence: float) -> tuple[Stretch, ...]:
        name, start, end = self._stretch
        stretches = [stretch(name, self._layers[name].work, start, end)] if name and name != self.layer else []
        if self.layer:
            stretches.append(stretch(self.layer, self.doing, start if name == self.layer else now, now + silence))
        return self._stretches.in_order(*stretches)
