"""The help of `diagnose`, with its flags in groups."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand

_GROUPS = {
    "What most people need": "--fp16 --shapes --out --budget --inputs --max-pieces",
    "Shapes that vary": "--min-shapes --opt-shapes --max-shapes --max-data-size",
    "Other things to start from": "--command --log --example",
    "Precision": "--bf16 --int8 --fp8 --tf32 --strongly-typed --precision-constraints --layer-precisions "
    "--calibration-cache --tolerance",
    "Builder settings": "--level --workspace --tactic-sources --max-tactics --timing-iterations --threads "
    "--timing-cache --plugin",
    "The search": "--deadline --first --baseline --locate --allow --strategy --simplify --cold --dry-run",
    "The machine": "--builder --builder-python --target --device --jobs --memory --cluster",
}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = (it for it in self.get_params(ctx) if it.param_type_name == "option")
        rows = {it.opts[0]: row for it in options if (row := it.get_help_record(ctx))}
        groups = {title: [rows.pop(flag) for flag in flags.split()] for title, flags in _GROUPS.items()}
        for title, listed in (groups | {"Output": list(rows.values())}).items():
            with formatter.section(title):
                formatter.write_dl(listed)
