"""The report's charts, as SVG that takes its text colour from the page."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from buildprof.records.findings import Basis
from buildprof.records.units import figure

# Okabe and Ito's colours, which stay distinct with colour blindness.
BLUE, GREEN, ORANGE, RED, GREY = "#0072b2", "#009e73", "#e69f00", "#d55e00", "#999999"
_INK = "#010203"  # stands for the page's text colour
_WIDTH_INCHES, _ROW_INCHES, _AXIS_INCHES = 9.0, 0.26, 0.5
_LABEL_LENGTH = 46
_HATCHES: dict[Basis, str] = {"measured": "", "lower_bound": "////", "estimated": "...."}


@dataclass(frozen=True)
class Bar:
    label: str
    seconds: float
    basis: Basis = "measured"
    start: float = 0.0
    colour: str = BLUE
    note: str = ""
    limit: float | None = None


@contextmanager
def _style() -> Iterator[None]:
    style: Any = {
        **matplotlib.rcParamsDefault,
        "svg.fonttype": "none",
        "text.parse_math": False,  # a $ in a node's name is not mathematics
        "font.size": 9,
        "hatch.color": "white",
        **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
        **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        yield


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    axes.figure.patch.set_alpha(0)
    axes.patch.set_alpha(0)
    axes.figure.canvas.print_svg(text, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))  # type: ignore[attr-defined]
    svg = text.getvalue()
    return svg[svg.index("<svg") :].replace(_INK, "currentColor")


def _shortened(label: str) -> str:
    label = re.sub(r"[\x00-\x1f\x7f]", " ", label)
    half = _LABEL_LENGTH // 2
    return label if len(label) <= _LABEL_LENGTH else f"{label[: half - 1]}\u2026{label[-half:]}"


def bar_chart(bars: Sequence[Bar], axis: str) -> str:
    """One row for each bar, from its start. Lower bounds are striped and estimates dotted."""
    with _style():
        height = _ROW_INCHES * len(bars) + _AXIS_INCHES
        canvas = FigureCanvasSVG(Figure((_WIDTH_INCHES, height)))
        axes = canvas.figure.add_axes((0.37, _AXIS_INCHES / height, 0.61, 1 - _AXIS_INCHES / height))
        end = max(max(bar.start + bar.seconds for bar in bars), 0.01)
        for row, bar in enumerate(bars):
            if bar.limit:
                axes.barh(row, bar.limit, 0.72, bar.start, color=GREY, alpha=0.18)
            axes.barh(row, max(bar.seconds, end / 400), 0.72, bar.start, color=bar.colour, hatch=_HATCHES[bar.basis])
            caption = f" {figure(bar.seconds, bar.basis)}{bar.note and ', ' + bar.note}"
            axes.text(bar.start + bar.seconds + end / 200, row, caption, va="center", fontsize=8)
            place = axes.get_yaxis_transform()
            axes.text(-0.6, row, _shortened(bar.label), va="center", transform=place)
        axes.set(xlim=(0, end * 1.36), ylim=(len(bars) - 0.4, -0.6), yticks=[], xlabel=axis)
        return _svg(axes)
