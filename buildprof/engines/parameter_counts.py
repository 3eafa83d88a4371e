"""How much of a model's parameters an engine accounts for, and the differences in words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct

from buildprof.graph.model import Model
from buildprof.graph.summary.parameters import Parameters
from buildprof.schema.findings import Finding
from buildprof.util.units import counted, format_bytes, listed

from .layer_info import EngineLayer
from .layer_matching import Match, Reason, match_layers

_HOW_TO_DETAIL = "build with --profilingVerbosity=detailed, and give that engine or its --exportLayerInfo file"
_DIFFERENCES: dict[Reason, str] = {
    "folded_batchnorm": "BatchNorm, or another scale and shift for each channel, was folded",
    "shared_weights": "a weight that the model shares is stored for each use",
    "added_bias": "a bias was added that the model does not have",
    "padding": "channels were padded to fill the kernel's vectors",
    "unexplained": "the counts differ for no known reason (constants folded together, or another export)",
}
_LEAST_BYTES_A_PARAMETER = 0.4  # 4-bit weights take 0.5
_SMALL_MODEL = 1_000_000  # below this, kernels outweigh weights in a plan


class ParameterComparison(Struct, frozen=True):
    """The model's parameters are `stated`, `not_stated` or `not_found`, by what the engine's layers say of them."""

    coverage: float  # stated, as a share of them all
    stated: int
    not_stated: int
    not_found: int
    layers: tuple[Match, ...]


def compare_parameters(
    model: Model, parameters: Parameters, layers: Sequence[EngineLayer]
) -> tuple[ParameterComparison, list[Finding]]:
    matches = match_layers(model, parameters, layers)
    stated = sum(it.model_parameters for it in matches if it.engine_parameters is not None)
    not_stated = sum(it.model_parameters for it in matches if it.engine_parameters is None)
    coverage = stated / parameters.total if parameters.total else 1.0
    not_found = parameters.total - stated - not_stated
    comparison = ParameterComparison(coverage, stated, not_stated, not_found, tuple(matches))
    if not any(it.nodes for it in matches) and not all(layer.compiled for layer in layers):
        message = (
            "No layer of the engine is named after a node of this model. It was built from another export, or "
            "without layer names (--profilingVerbosity=none)."
        )
        return comparison, [Finding("layers_unmatched", message)]
    return comparison, [*_differences(matches), *_gaps(comparison, parameters, layers)]


def size_findings(parameters: Parameters, size: int, what: str) -> list[Finding]:
    """`size` is of the engine's weights or of its whole plan: all that some engines tell."""
    if parameters.total < _SMALL_MODEL:
        return []
    each = size / parameters.total
    sizes = (
        f"The engine's {what} {format_bytes(size)}: {each:.2f} bytes for each of the model's {parameters.total:,} "
        f"parameters, which take {parameters.bytes / parameters.total:.2f} in the model."
    )
    if each < _LEAST_BYTES_A_PARAMETER:
        cause = "That is too little to hold them: the weights were stripped, or it is the engine of another model."
        return [Finding("engine_too_small", f"{sizes} {cause}")]
    scale = "FP32 takes 4, FP16 2 and INT8 1; padding, copies and kernel code add to that."
    return [Finding("engine_size", f"{sizes} {scale}", "note")]


def _differences(matches: list[Match]) -> Iterator[Finding]:
    if fused := [it for it in matches if len(it.nodes) > 1]:
        nodes, layers = len({node for it in fused for node in it.nodes}), sum(len(it.layers) for it in fused)
        yield Finding("fusion", f"{counted(nodes, 'node')} were fused into {counted(layers, 'layer')}.", "note")
    for reason, words in _DIFFERENCES.items():
        if found := [it for it in matches if reason in it.reasons]:
            change = sum((it.engine_parameters or 0) - it.model_parameters for it in found)
            examples = listed([(it.nodes or it.layers)[0] for it in found], 3)
            message = f"In {counted(len(found), 'layer')} {words}: {change:+,} parameters in the engine ({examples})."
            yield Finding(reason if reason != "unexplained" else "counts_differ", message, "note")
    if retyped := [it for it in matches if "precision" in it.reasons]:
        types = " or ".join(sorted({it.precision or "" for it in retyped}))
        message = (
            f"The engine keeps {sum(it.engine_parameters or 0 for it in retyped):,} parameters as {types}, which is "
            "not their type in the model. That changes their size, not their number."
        )
        yield Finding("precision", message, "note")


def _gaps(comparison: ParameterComparison, parameters: Parameters, layers: Sequence[EngineLayer]) -> Iterator[Finding]:
    compiled = sum(layer.compiled for layer in layers)
    if comparison.not_stated:
        why = (
            "Layers from TensorRT's graph compiler and plugins often list none."
            if any(layer.weights is not None for layer in layers)
            else f"For the counts, {_HOW_TO_DETAIL}."
        )
        message = f"The layers that hold {comparison.not_stated:,} of the model's parameters state no count. {why}"
        yield Finding("counts_not_stated", message, "note")
    if comparison.not_found:
        named = {node for it in comparison.layers for node in it.nodes}
        lost = [node for node, count in parameters.by_node.most_common() if count and node not in named]
        why = (
            f"They are probably inside its {counted(compiled, 'compiled layer')}, whose names do not list every node."
            if compiled
            else "They were folded away, or lead to no output, or the engine comes from another export."
        )
        message = f"No layer names the nodes that hold {comparison.not_found:,} parameters ({listed(lost, 3)}). {why}"
        yield Finding("parameters_not_found", message, "note" if compiled else "warning")


def names_only(layers: Sequence[EngineLayer]) -> list[Finding]:
    """For an engine with no model beside it."""
    if not layers or any(layer.weights is not None for layer in layers):
        return []
    return [Finding("counts_not_stated", f"The layers state no weights. For the counts, {_HOW_TO_DETAIL}.", "note")]
