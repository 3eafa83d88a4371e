"""report.html: one file that needs no network, and reads well without its script."""

from __future__ import annotations

import base64
import functools
import hashlib
from collections import defaultdict
from importlib.resources import files

import jinja2
from markupsafe import Markup

from buildprof.schema.events import DeliveredPiece
from buildprof.schema.run import Run
from buildprof.schema.settings import Settings, describe
from buildprof.schema.timeline import WORK_NAMES
from buildprof.util.units import counted, figure, format_bytes, format_seconds, listed, shortened

from . import phrases
from .page import charts
from .page.builds import build_details
from .page.model_map import ModelMap
from .page.schedule import schedule
from .page.subgraph import drawing_of
from .summary import ADVICE_ON_A_CULPRIT, Summary, by_importance, time_as_given

_SCRIPTS = ("page.js", "flame.js")


def render_html(run: Run, summary: Summary) -> str:
    script = "".join((files("buildprof.report") / "templates" / name).read_text("utf-8") for name in _SCRIPTS)
    sketches = run.outline.sketches if run.outline else ()
    template = _environment().get_template("report.html")
    page = template.render(
        run=run,
        start=run.start,
        from_log=run.start.command == "log",
        summary=summary,
        findings=by_importance(sorted(run.findings, key=lambda it: it.code != ADVICE_ON_A_CULPRIT)),
        as_given=time_as_given(run),
        settings=describe(run.start.settings.changes_from(Settings())),
        schedule=schedule(run),
        twins=_twins(run),
        builds=build_details(run),
        map=ModelMap(run.outline) if run.outline and run.outline.cells else None,
        drawings={sketch.region: drawing_of(sketch) for sketch in sketches},
        growth_charts=[charts.growth_chart(region) for region in run.bottleneck.regions],
        latency_chart=charts.latency_chart(run),
        # The page's policy lets this script run, and no other.
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return phrases.printable(page).lstrip()


def _twins(run: Run) -> list[list[DeliveredPiece]]:
    """Pieces of one kind have the same bindings, and each joins them to tensors of its own."""
    kinds = defaultdict(list)
    for number, it in enumerate(run.delivery.pieces if run.delivery else ()):
        kinds[(it.inputs, it.outputs) if it.tensors else number].append(it)
    return list(kinds.values())


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("buildprof.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(
        seconds=format_seconds,
        bytes=format_bytes,
        latency=phrases.format_latency,
        cache=phrases.describe_cache,
        shortened=shortened,
        counted=counted,
        listed=listed,
        number="{:,}".format,
        compact=_compact,
        percent_of=lambda part, whole: f"{min(100, 100 * part / whole) if whole else 0:.4g}%",
        share_of=lambda part, whole: f"{min(1, part / whole):.0%}" if whole and part / whole >= 0.005 else "",
    )
    environment.globals.update(figure=figure, phrases=phrases, work_names=WORK_NAMES)
    return environment


def _compact(count: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f}".removesuffix(".0") + f" {unit}"
    return str(count)
