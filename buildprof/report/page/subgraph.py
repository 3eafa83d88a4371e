"""Where a sketch's boxes and arrows go, from top to bottom."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from buildprof.schema.outline import Sketch, SketchBox
from buildprof.util.units import counted, shortened

_WIDTH, _HEIGHT = 164, 34
_STEP_ACROSS, _STEP_DOWN = 176, 50
_MARGIN = 44  # at the sides, for arrows that pass rows by
_LETTERS = 25


@dataclass(frozen=True)
class Placed:
    box: SketchBox
    x: float  # of its middle
    y: float  # of its top
    title: str
    caption: str


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    boxes: list[Placed]
    arrows: list[str]
    box_size: tuple[int, int] = (_WIDTH, _HEIGHT)


def drawing_of(sketch: Sketch) -> Drawing:
    sizes, seen = Counter(box.row for box in sketch.boxes), Counter[int]()
    rows, width = sorted(sizes), max(sizes.values()) * _STEP_ACROSS + 2 * _MARGIN
    boxes = []
    for box in sketch.boxes:
        x = width / 2 + (seen[box.row] - (sizes[box.row] - 1) / 2) * _STEP_ACROSS
        seen[box.row] += 1
        name = box.name if len(box.name) <= _LETTERS else f"\u2026{box.name[1 - _LETTERS :]}"
        caption = "" if box.kind == "elided" else name
        boxes.append(Placed(box, x, 2 + rows.index(box.row) * _STEP_DOWN, _title(box), caption))
    arrows = [_arrow(boxes[source], boxes[target], width / 2) for source, target in sketch.edges]
    return Drawing(width, (len(rows) - 1) * _STEP_DOWN + _HEIGHT + 4, boxes, arrows)


def _title(box: SketchBox) -> str:
    if not box.op_type:
        return counted(box.nodes, "more node")
    return shortened(box.op_type, _LETTERS - 7) + (f" \u00d7{box.nodes:,}" if box.nodes > 1 else "")


def _arrow(source: Placed, target: Placed, middle: float) -> str:
    if target.y - source.y <= _STEP_DOWN:
        return f"M{source.x:g} {source.y + _HEIGHT:g}L{target.x:g} {target.y:g}"
    side = -1 if source.x + target.x < 2 * middle else 1
    start, end = source.x + side * _WIDTH / 2, target.x + side * _WIDTH / 2
    bend = side * (max(side * start, side * end) + min(_MARGIN, (target.y - source.y) / 5))
    top, bottom = source.y + _HEIGHT / 2, target.y + _HEIGHT / 2
    return f"M{start:g} {top:g}C{bend:g} {top:g} {bend:g} {bottom:g} {end:g} {bottom:g}"
