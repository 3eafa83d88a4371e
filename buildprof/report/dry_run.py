"""The plan of a dry run, as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from buildprof.schema.shapes import ShapeRange, inputs_by_range
from buildprof.util.units import counted, format_seconds, listed


def plan_lines(plan: dict[str, Any]) -> Iterator[str]:
    yield f"{plan['model']} ({counted(plan['nodes'], 'node')}) with {plan['builder']}"
    budget = f"Budget {format_seconds(plan['budget_seconds'])}" if plan["budget_seconds"] else "No budget"
    deadline = f"deadline {format_seconds(plan['deadline_seconds'])}" if plan["deadline_seconds"] else "no deadline"
    yield f"{budget}, {deadline}, {counted(plan['jobs'], 'job')}"
    for profile in plan["profiles"]:
        inputs = inputs_by_range(msgspec.convert(profile, dict[str, ShapeRange]))
        yield "Shapes: " + "; ".join(f"{listed(names, 3)} {shape}" for shape, names in inputs.items())
    for finding in plan["findings"]:
        yield f"{finding['severity'].capitalize()}: {finding['message']}"
    yield "\nSteps, the best engine first:"
    for number, step in enumerate(plan["steps"], 1):
        what = f"{step['does']} with {step['changes']}" if step["changes"] else step["does"]
        if step["concedes"]:
            what += f" (a change of {step['concedes']}: only offered, unless you give --allow {step['concedes']})"
        when = f", if the time went into: {', '.join(step['reaches'])}" if step["reaches"] else ""
        if list(step["reaches"]) == ["gpu_memory"]:
            when = ", if GPU memory ran out"
        if step["needs_a_budget"]:
            when += " (only with --budget, or if your own build breaks)"
        yield f"  {number}. {step['name']}: " + (f"skipped, as {step['skipped']}" if step["skipped"] else what + when)
    if plan["cannot_split"]:
        yield f"\nThe model cannot be split: {plan['cannot_split']}."
    for split in plan["splits"]:
        yield f"\nCuts for {split['pieces']} pieces:"
        for cut in split["cuts"]:
            yield f"  before {cut['before']} ({counted(len(cut['tensors']), 'tensor')} across)"
