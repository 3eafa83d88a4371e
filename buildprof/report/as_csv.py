"""layers.csv: every layer that was timed or compiled, in every build that was no probe."""

from __future__ import annotations

import csv
import io
import re

from buildprof.schema.run import Run

from .phrases import basis_of, printable

_COLUMNS = ("trial", "trial_label", "layer", "work", "seconds", "basis", "blocks", "tactics", "formats", "nodes")
# Where a cell may begin: in many locales a spreadsheet splits at semicolons, whatever the quotes.
_FORMULA = re.compile(r"(^|[;\t\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def layers_csv(run: Run) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    for number, trial in sorted(run.trials.items()):
        for it in trial.result.timeline.layers if trial.start.role != "probe" else ():
            label, name, nodes = map(_inert, (trial.start.label, it.name, " | ".join(it.nodes)))
            counts = (it.blocks, it.tactics, it.formats)
            writer.writerow((number, label, name, it.work, it.seconds, basis_of(it), *counts, nodes))
    return text.getvalue()


def _inert(text: str) -> str:
    """With an apostrophe before whatever a spreadsheet would take for a formula."""
    return _FORMULA.sub(r"\1'", printable(text))
