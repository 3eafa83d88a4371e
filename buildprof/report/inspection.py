"""The result of `inspect`, for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from rich.console import Console

from buildprof.schema.bindings import Binding, describe_shape
from buildprof.schema.findings import Finding
from buildprof.schema.shapes import format_dims
from buildprof.util.units import counted, format_bytes, listed

from .terminal import finding_line, indented, plain, table

Report = dict[str, Any]
_ROWS = 15
_NAME_LENGTH = 110
_PIPED_WIDTH = 200
_APART = {
    "shape": "in shapes and indices",
    "scalar": "in scalars",
    "quantization": "in scales and zero points",
    "unused": "that nothing uses",
}


def print_inspection(report: Report, *, every_layer: bool) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    printer = _Printer(console, every_layer)
    if report["model"]:
        printer.model(report)
    if report["engine"]:
        printer.engine(report)
    for finding in report["findings"]:
        console.print(finding_line(msgspec.convert(finding, Finding)), soft_wrap=True)


class _Printer:
    def __init__(self, console: Console, every_layer: bool) -> None:
        self._console, self._every_layer = console, every_layer

    def _say(self, text: str = "", style: str = "") -> None:
        self._console.print(plain(text, style), soft_wrap=True)

    def _largest(self, headings: Sequence[str], rows: Sequence[tuple[float, Sequence[str]]]) -> None:
        """Each row comes with its size. Unless all are wanted, the largest are shown, still in order."""
        ranked = sorted((index for index, row in enumerate(rows) if row[0]), key=lambda index: -rows[index][0])
        shown = range(len(rows)) if self._every_layer else sorted(ranked[:_ROWS])
        if shown:
            self._say()
            self._console.print(indented(table(headings, (rows[index][1] for index in shown))))
            if len(rows) > len(shown):
                self._say(f"  and {len(rows) - len(shown):,} smaller; --all lists them", "dim")
        self._say()

    def _bindings(self, bindings: list[Report]) -> None:
        typed = msgspec.convert(bindings, list[Binding])
        rows = ((it.mode or "binding", it.name, it.dtype or "", _shape(it)) for it in typed)
        self._console.print(indented(table([""] * 4, rows)))

    def model(self, report: Report) -> None:
        self._say(f"Model {report['model']}", "bold")
        self._say(f"  {counted(report['parameters'], 'parameter')}, {format_bytes(report['bytes'])}")
        if apart := [f"{count:,} {_APART[role]}" for role, count in report["other_constants"].items() if count]:
            self._say(f"  Values counted apart: {', '.join(apart)}")
        if report["flops"] is not None:
            least = "At least " if report["flops_basis"] == "lower_bound" else ""
            shapes = listed([f"{name}:{format_dims(dims)}" for name, dims in report["shapes"].items()])
            at_shapes = f" at {shapes}" if shapes else ""
            self._say(f"  {least}{_scaled(report['flops'])}FLOPs{at_shapes} (a multiply-add is two)")
        self._bindings(report["inputs"] + report["outputs"])
        rows = []
        for it in report["layers"]:
            share = it["parameters"] / (report["parameters"] or 1) + (it["flops"] or 0) / (report["flops"] or 1)
            figures = (_count(it["parameters"]), format_bytes(it["bytes"]), _flops(it["flops"]))
            rows.append((share, (it["name"], it["op_type"], *figures)))
        self._largest(("node", "op", ">parameters", ">size", ">FLOPs"), rows)

    def engine(self, report: Report) -> None:
        engine = report["engine"]
        self._say(f"Engine {engine['path'] or ''}".strip(), "bold")
        if facts := list(_engine_facts(engine)):
            self._say(f"  {', '.join(facts)}")
        if engine["parameters"]:
            stating = counted(sum(bool(it["parameters"]) for it in engine["layers"]), "layer")
            size = format_bytes(engine["parameter_bytes"])
            silent = sum(it["parameters"] is None for it in engine["layers"])
            rest = f"; {silent:,} more do not say what they hold" if silent else ""
            self._say(f"  {counted(engine['parameters'], 'parameter')}, {size}, in {stating}{rest}")
        if engine["bindings"]:
            self._bindings(engine["bindings"])
        if report["bindings"]:
            self._say(f"  {_binding_verdict(report['bindings'])}")
        if report["comparison"]:
            self._comparison(report["comparison"], report["parameters"])
            return
        rows = [
            (it["parameters"] or 0, (it["name"], it["type"] or "", it["precision"] or "", _count(it["parameters"])))
            for it in engine["layers"]
        ]
        self._largest(("layer", "type", "precision", ">parameters"), rows)

    def _comparison(self, comparison: Report, total: int) -> None:
        parts = {
            "stated": "in layers that state a count",
            "not_stated": "in layers that state none",
            "not_found": "in nodes that no layer names",
        }
        if total:
            self._say(f"  Of the model's {counted(total, 'parameter')}:")
        for key, words in parts.items():
            if comparison[key]:
                self._say(f"    {comparison[key]:,} ({comparison[key] / total:.1%}) are {words}")
        rows = []
        for it in comparison["layers"]:
            in_model, in_engine = it["model_parameters"], it["engine_parameters"]
            reasons = ", ".join(it["reasons"]).replace("_", " ")
            cells = (_layer_name(it["layers"]), _count(in_model), _count(in_engine), it["precision"] or "", reasons)
            rows.append((max(in_model, in_engine or 0), cells))
        self._largest(("layer", ">model", ">engine", "precision", "differences"), rows)


def _engine_facts(engine: Report) -> Iterable[str]:
    if engine["builder"] or engine["tensorrt_version"]:
        product = "TensorRT-RTX" if engine["builder"] == "rtx" else "TensorRT"
        yield f"Built by {product} {engine['tensorrt_version'] or 'of unknown version (a header gives it from 8.6 on)'}"
    if engine["plan_bytes"]:
        yield f"plan of {format_bytes(engine['plan_bytes'])}"
    if engine["weight_bytes"] is not None:
        yield f"weights of {format_bytes(engine['weight_bytes'])}"
    if engine["layers"]:
        yield counted(len(engine["layers"]), "layer")
    if engine["wrapper"] == "ultralytics":
        metadata = engine["metadata"]
        yield from (f"{key} {metadata[key]}" for key in ("task", "imgsz", "batch") if key in metadata)


def _binding_verdict(check: Report) -> str:
    problems = [f"{key}: {listed(check[key])}" for key in ("missing", "extra", "retyped", "reshaped") if check[key]]
    if check["reordered"]:
        problems.append("reordered")
    return f"Bindings differ from the model's ({'; '.join(problems)})" if problems else "Bindings match the model's"


def _shape(binding: Binding) -> str:
    if binding.shape is None:
        return ""
    ranges = f" (min / opt / max: {'; '.join(map(str, binding.ranges))})" if binding.ranges else ""
    return describe_shape(binding.shape) + ranges


def _layer_name(names: list[str]) -> str:
    name = names[0] if len(names[0]) <= _NAME_LENGTH else f"{names[0][: _NAME_LENGTH - 3]}..."
    return f"{name} and {len(names) - 1:,} more" if len(names) > 1 else name


def _count(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _flops(count: int | None) -> str:
    return "?" if count is None else _scaled(count).strip()


def _scaled(count: int) -> str:
    for size, prefix in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if count >= size:
            return f"{count / size:,.2f} {prefix}"
    return f"{count:,} "
