"""Two runs side by side: as the data that `buildprof compare --json` prints, and as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console

from buildprof.schema.run import Run
from buildprof.schema.timeline import WORK_NAMES
from buildprof.util.units import figure, format_seconds, shortened

from .as_json import as_json_data
from .phrases import format_latency
from .terminal import plain, table

SCHEMA = 1
_LAYERS_KEPT, _ROWS_SHOWN = 50, 8
_LEAST_CHANGE_SHOWN = 0.005  # of the longer build
_ROOM_FOR_FIGURES = 32


class Side:
    """The builds that stand for a run: those delivered, or else the one that missed. Of a log, all of them."""

    def __init__(self, name: str, run: Run) -> None:
        self.name, self.run = name, run
        if delivery := run.delivery:
            compiles = dict.fromkeys(piece.trial for piece in delivery.pieces)  # the twins of a block share one
            self.builds = [run.trials[number].result for number in compiles if number in run.trials]
            self.settings, self.built = delivery.settings, True
            self.seconds: float | None = delivery.build_seconds
            self.basis = delivery.basis
        else:
            builds = [it.result for _, it in sorted(run.trials.items()) if it.start.role != "probe"]
            from_log = run.start.command == "log"
            self.builds = builds if from_log else builds[:1]
            self.settings, self.built = run.start.settings, from_log and all(it.built for it in self.builds)
            # A build that broke says nothing of how long it would have taken.
            timed = all(it.built or it.cut_short for it in self.builds)
            self.seconds = (round(sum(it.seconds for it in self.builds), 3) or None) if timed else None
            self.basis = "lower_bound" if any(it.cut_short for it in self.builds) else "measured"

    def facts(self) -> dict[str, Any]:
        """What could explain a change, where it is known."""
        start, delivery = self.run.start, self.run.delivery
        profiles = (delivery and delivery.profiles) or start.profiles
        return {
            "builder": str(start.builder) if start.builder.version else None,
            "model": start.model.digest[:12] or None,
            "nodes": start.model.nodes or None,
            "shapes": "; ".join(f"{name} {it}" for profile in profiles for name, it in profile.items()) or None,
            "step": delivery and delivery.step,
            "engines": len(delivery.pieces if delivery else self.builds) if self.built else None,
            "jobs": delivery and delivery.jobs,
            "warm_timing_cache": any(it.timeline.cache.warm for it in self.builds),
        }


def comparison_data(a: Side, b: Side, fail_over: float | None) -> dict[str, Any]:
    ratio = b.seconds / a.seconds if a.seconds and b.seconds else None
    facts_a, facts_b = a.facts(), b.facts()
    differences = [(name, it, facts_b[name]) for name, it in facts_a.items() if None not in (it, facts_b[name])]
    differences += [(name, getattr(a.settings, name), it) for name, it in b.settings.changes_from(a.settings).items()]
    work = ((it for build in side.builds for it in build.timeline.work.items()) for side in (a, b))
    layers = (((it.name, it.seconds) for build in side.builds for it in build.timeline.layers) for side in (a, b))
    data = {
        "schema": SCHEMA,
        "a": _side_data(a),
        "b": _side_data(b),
        "ratio": ratio and round(ratio, 4),
        "fail_over": fail_over,
        "passed": None if fail_over is None else b.built and ratio is not None and round(ratio, 9) <= fail_over,
        "differences": [{"name": name, "a": one, "b": other} for name, one, other in differences if one != other],
        "work": _changes(*work),
        "layers": _changes(*layers)[:_LAYERS_KEPT],
    }
    return as_json_data(data)


def _side_data(side: Side) -> dict[str, Any]:
    check = side.run.delivery.check if side.run.delivery else None
    return {
        "name": side.name,
        "built": side.built,
        "seconds": side.seconds,
        "basis": side.basis,
        "latency_ms": check and check.latency_ms,
    }


def _changes(*sides: Iterable[tuple[str, float]]) -> list[dict[str, Any]]:
    """Seconds by name on each side, the largest change first."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for index, side in enumerate(sides):
        for name, seconds in side:
            totals[name][index] += seconds
    ranked = sorted(totals.items(), key=lambda it: -abs(it[1][1] - it[1][0]))
    return [{"name": name, "a": round(a, 3), "b": round(b, 3)} for name, (a, b) in ranked if a or b]


def print_comparison(console: Console, data: dict[str, Any]) -> None:
    for letter in "ab":
        console.print(plain(f"{letter.upper()}: {data[letter]['name']}: {_describe(data[letter])}"), soft_wrap=True)
    console.print(plain(_verdict(data), "bold"), soft_wrap=True)
    least = _LEAST_CHANGE_SHOWN * max(data["a"]["seconds"] or 0, data["b"]["seconds"] or 0)
    differences = [(it["name"].replace("_", " "), _value(it["a"]), _value(it["b"])) for it in data["differences"]]
    work = [{**it, "name": WORK_NAMES[it["name"]]} for it in data["work"]]
    room = max(20, console.width - _ROOM_FOR_FIGURES)
    for heads, rows in (
        (("What differs", "A", "B"), differences),
        (("Kind of work", ">A", ">B", ">Change"), list(_rows(work, least, room))),
        (("Layer", ">A", ">B", ">Change"), list(_rows(data["layers"], least, room))),
    ):
        if rows:
            console.print("", table(heads, rows))
    if data["passed"] is not None:
        limit = f"--fail-over {data['fail_over']:g}"
        why = f"the ratio is {data['ratio']:.3f}" if data["b"]["built"] else "B has no engine"
        verdict = f"{'Passed' if data['passed'] else 'Failed'} {limit}: {why}."
        console.print("", plain(verdict, "bold green" if data["passed"] else "bold red"), sep="\n", soft_wrap=True)


def _describe(side: dict[str, Any]) -> str:
    took = figure(side["seconds"], side["basis"]) if side["seconds"] else ""
    if not side["built"]:
        return f"no engine, {took}" if took else "no engine"
    latency = f", runs in {format_latency(side['latency_ms'])}" if side["latency_ms"] else ""
    return (f"built in {took}" if took else "built, in an unknown time") + latency


def _verdict(data: dict[str, Any]) -> str:
    bounded = [data[letter]["basis"] == "lower_bound" for letter in "ab"]
    if data["ratio"] is None or all(bounded):
        return "The build times cannot be compared."
    bound = "at most " if bounded[0] else "at least " if bounded[1] else ""
    times = f"{data['ratio']:.3g} times ".removeprefix("1 times ")
    return f"B takes {bound}{times}as long to build as A."


def _value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return " ".join(":".join(map(str, it)) if isinstance(it, list) else str(it) for it in value) or "none"
    return "default" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _rows(changes: list[dict[str, Any]], least: float, room: int) -> Iterator[tuple[str, ...]]:
    for it in changes[:_ROWS_SHOWN]:
        if abs(change := it["b"] - it["a"]) > least:
            times = (format_seconds(it[letter]) if it[letter] else "-" for letter in "ab")
            yield shortened(it["name"], room), *times, ("-" if change < 0 else "+") + format_seconds(abs(change))
