"""Comparing an engine's bindings with its model's inputs and outputs, by name."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence

from buildprof.graph.dataflow import SHAPE_READERS
from buildprof.graph.model import Model, dims_of
from buildprof.graph.summary.parameters import dtype_name
from buildprof.graph.walk import reads
from buildprof.schema.bindings import Binding, BindingCheck, describe_shape
from buildprof.schema.findings import Finding
from buildprof.schema.shapes import Profile
from buildprof.util.units import listed

_NARROWED = {
    ("int64", "int32"): "TensorRT before 10 has no INT64, and narrows it",
    ("float64", "float32"): "TensorRT has no FP64, and narrows it",
}
_FROZEN = (
    "Tracing freezes a value into a constant when the code takes it out of its tensor (.item(), .tolist(), numpy, "
    "an `if`): keep it a tensor and export again"
)
_OTHER_EXPORT = "The engine was probably built from another export: build it again from this one."


def model_bindings(model: Model) -> tuple[Binding, ...]:
    return tuple(
        Binding(
            value.name,
            "input" if index < len(model.inputs) else "output",
            dtype_name(value.type.tensor_type.elem_type) if value.type.tensor_type.elem_type else None,
            None if (dims := dims_of(value)) is None else tuple(-1 if dim is None else dim for dim in dims),
        )
        for index, value in enumerate((*model.inputs, *model.proto.graph.output))
    )


def compare_bindings(model: Model, bindings: Sequence[Binding], profiles: Sequence[Profile] = ()) -> BindingCheck:
    """`profiles` are those of the build, if known: a dimension that they fix is meant to be fixed."""
    wanted: dict[str, Binding] = {}
    for binding in model_bindings(model):
        wanted.setdefault(binding.name, binding)  # an input may be an output too
    found = {it.name: it for it in bindings}
    missing = [it for it in wanted.values() if it.name not in found]
    extra = [it for it in found.values() if it.name not in wanted]
    pairs = [(it, found[it.name]) for it in wanted.values() if it.name in found]
    uses = _Uses(model)
    retyped = [(ours, theirs) for ours, theirs in pairs if ours.dtype and theirs.dtype and ours.dtype != theirs.dtype]
    reshaped = {ours.name: it for ours, theirs in pairs if (it := _reshaped(ours, theirs, profiles))}
    reordered = list(_reordered(wanted, found))
    findings = (
        *(_missing(it, extra, uses) for it in missing),
        *(_extra(it, missing, uses) for it in extra),
        *reordered,
        *_retyped(retyped),
        *reshaped.values(),
        *(_unread(ours.name) for ours, _ in pairs if ours.mode == "input" and ours.name not in uses.needed),
        *without_input(bindings, "engine"),
    )
    return BindingCheck(
        missing=tuple(it.name for it in missing),
        extra=tuple(it.name for it in extra),
        reordered=bool(reordered),
        retyped=tuple(ours.name for ours, _ in retyped),
        reshaped=tuple(reshaped),
        findings=findings,
    )


def input_findings(model: Model) -> list[Finding]:
    """What the model alone shows of bindings that will be lost."""
    needed = _Uses(model).needed
    unread = [_unread(value.name) for value in model.inputs if value.name not in needed]
    return [*unread, *without_input(model_bindings(model), "model")]


def without_input(bindings: Sequence[Binding], what: str) -> list[Finding]:
    if any(it.mode != "output" for it in bindings):
        return []
    return [Finding("no_input", f"The {what} has no input, so it always gives the same output. {_FROZEN}.")]


class _Uses:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.needed = {value.name for value in model.proto.graph.output}
        self.values_needed = set(self.needed)
        for node in reversed(model.proto.graph.node):
            if not self.needed.isdisjoint(node.output):
                self.needed.update(reads(node))
            if node.op_type not in SHAPE_READERS and not self.values_needed.isdisjoint(node.output):
                self.values_needed.update(reads(node))


def _unread(name: str) -> Finding:
    message = f"Nothing that leads to an output reads the input '{name}', so it has no effect. {_FROZEN}, or drop it."
    return Finding("input_unused", message)


def _renamed(binding: Binding, others: Sequence[Binding]) -> str | None:
    """The one among `others` that is likely to be the same tensor under another name."""
    alike = [it for it in others if None in (it.mode, binding.mode) or it.mode == binding.mode]
    if close := difflib.get_close_matches(binding.name, [it.name for it in alike], n=1):
        return close[0]
    return alike[0].name if len(alike) == 1 else None


def _missing(binding: Binding, extra: Sequence[Binding], uses: _Uses) -> Finding:
    name = binding.name
    if binding.mode == "input" and name not in uses.needed:
        cause = f"Nothing that leads to an output reads it, so a simplifier or the builder dropped it. {_FROZEN}."
    elif binding.mode == "input" and name not in uses.values_needed:
        cause = "Only its shape is read, and that became a constant when the shapes were fixed. Stop feeding it."
    elif other := _renamed(binding, extra):
        cause = f"It may be the engine's '{other}' under another name. {_OTHER_EXPORT}"
    elif extra:
        cause = f"It has {listed([it.name for it in extra])} instead. {_OTHER_EXPORT}"
    elif binding.mode == "input":
        cause = f"This model does read it, so the engine comes from an export that did not. {_FROZEN}."
    else:
        cause = f"It was cut off or unmarked before the build, or is new in the model. {_OTHER_EXPORT}"
    return Finding("binding_missing", f"The engine lacks the {binding.mode} '{name}'. {cause}", "error")


def _extra(binding: Binding, missing: Sequence[Binding], uses: _Uses) -> Finding:
    if binding.name in uses.model.constants:
        cause = f"In the model it is a constant. {_FROZEN}."
    elif binding.name in uses.model.index.position:
        how = "the graph was cut there" if binding.mode == "input" else "it was marked as an output for the build"
        cause = f"In the model it is an inner tensor: {how}. It needs a buffer too."
    elif other := _renamed(binding, missing):
        cause = f"It may be the model's '{other}' under another name."
    elif binding.mode == "input":
        cause = f"This export lost it, or the engine comes from another. {_FROZEN}."
    elif binding.mode is None:
        cause = "The graph was edited before the build, or the engine comes from another export."
    else:
        cause = "Layers were added before the build (often NMS), or the engine comes from another export."
    what = binding.mode or "binding"
    return Finding("binding_extra", f"The engine has the {what} '{binding.name}', which the model does not. {cause}")


def _reordered(wanted: dict[str, Binding], found: dict[str, Binding]) -> Iterator[Finding]:
    ours, theirs = [name for name in wanted if name in found], [name for name in found if name in wanted]
    if ours != theirs:
        first = next(index for index, name in enumerate(ours) if name != theirs[index])
        yield Finding(
            "bindings_reordered",
            f"From position {first} the engine's order is {listed(theirs[first:])}, and the model's is "
            f"{listed(ours[first:])}. TensorRT does not promise to keep the order: bind buffers by name, not by index.",
        )


def _retyped(pairs: Sequence[tuple[Binding, Binding]]) -> Iterator[Finding]:
    """One finding for all that changed alike: a decoder has dozens of caches."""
    alike: dict[tuple[str | None, str, str], list[str]] = {}
    for ours, theirs in pairs:
        alike.setdefault((ours.mode, str(ours.dtype), str(theirs.dtype)), []).append(f"'{ours.name}'")
    for (mode, declared, built), names in alike.items():
        narrowed = _NARROWED.get((declared, built))
        cause = (
            narrowed or "The build set the type (trtexec --inputIOFormats, --outputIOFormats), or used another export"
        )
        subject, buffer = (
            (f"{mode}s {listed(names)} are", "Their buffers") if names[1:] else (f"{mode} {names[0]} is", "Its buffer")
        )
        message = (
            f"The {subject} {declared} in the model and {built} in the engine. {cause}. {buffer} must hold {built}."
        )
        yield Finding("binding_retyped", message, "note" if narrowed else "warning")


def _reshaped(ours: Binding, theirs: Binding, profiles: Sequence[Profile]) -> Finding | None:
    if ours.shape is None or theirs.shape is None:
        return None
    axes = list(zip(ours.shape, theirs.shape, strict=False))
    if len(ours.shape) != len(theirs.shape) or any(_fixed(a) and _fixed(b) and a != b for a, b in axes):
        stale = "The shape that the model declares for an output may be stale. If not: "
        cause = stale + _OTHER_EXPORT if ours.mode == "output" else _OTHER_EXPORT
    elif ours.mode == "input" and any(
        _fixed(b) and not _fixed(a) and not _asked_for(profiles, ours.name, axis, b) for axis, (a, b) in enumerate(axes)
    ):
        cause = (
            "The build fixed a dynamic dimension, as trtexec and Polygraphy do when given one shape or none. "
            "For other sizes, build with min, opt and max shapes."
        )
    else:
        return None
    shapes = f"{describe_shape(ours.shape)} in the model and {describe_shape(theirs.shape)} in the engine"
    return Finding("binding_reshaped", f"The {ours.mode} '{ours.name}' is {shapes}. {cause}")


def _fixed(dim: int | str) -> bool:
    return isinstance(dim, int) and dim >= 0


def _asked_for(profiles: Sequence[Profile], name: str, axis: int, size: int | str) -> bool:
    points = [point for profile in profiles if name in profile for point in profile[name].points]
    return bool(points) and all(point[axis : axis + 1] == (size,) for point in points)
