"""What a failed build says about the model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from onnx import NodeProto

from buildprof.buildlog.findings.remedies import AFTER_A_CRASH, for_a_refused_op, for_lack_of, what_ran_out
from buildprof.graph.dataflow import Dataflow
from buildprof.graph.model import Model
from buildprof.graph.walk import all_nodes, bodies_of
from buildprof.schema.findings import Finding
from buildprof.schema.trials import BuilderKind, TrialResult
from buildprof.trt_worker.parser_errors import NO_SUCH_OP
from buildprof.util.child_process import killed_from_outside
from buildprof.util.units import listed

from .from_log import nodes_named_in
from .op_families import advice_on, is_never_parsed, only_classic_has

_UNKNOWN_OP = re.compile(rf"plugin.*not found|No importer registered|{NO_SUCH_OP}", re.IGNORECASE)
_SOURCE_LOCATION = re.compile(r"\s*In \w+ at \S+:\d+")
_BARE_ASSERTION = re.compile(r"(?:^|Assertion(?: failed:)? )(?:false|0)(?: failed\.?|$)", re.MULTILINE)
_ENDS_OF_A_FOREIGN_NODE = re.compile(r"\{ForeignNode\[[^{}]*?\.\.\.[^{}]*\}")
_MOST_KINDS_LISTED = 20


def guilty_nodes(result: TrialResult, model: Model) -> list[str]:
    """The nodes of `model` that the builder's error points to, and those that it would refuse next."""
    named, unknown = _faults(result, model)
    return list(dict.fromkeys([*named, *unknown]))


def _nodes(model: Model) -> dict[str, NodeProto]:
    return {node.name: node for node in all_nodes(model.proto.graph)}


def _faults(result: TrialResult, model: Model) -> tuple[list[str], list[str]]:
    """The nodes that the error names; and all those of an unknown op, since the parser may stop at the first."""
    in_file, nodes, reasons = list(model.origins), _nodes(model), result.error.splitlines()
    names = (in_file[it] if isinstance(it, int) and 0 <= it < len(in_file) else it for it in result.rejected_nodes)
    error = _ENDS_OF_A_FOREIGN_NODE.sub("", result.error)  # the fault may lie anywhere between them
    named = [str(name) for name in names if name in nodes] or nodes_named_in(error, nodes) or _writers(error, nodes)
    kinds = {nodes[name].op_type for name in named if not bodies_of(nodes[name])}
    own_reasons = {kind: [it for it in reasons if it.startswith(f"{kind}: ")] or reasons for kind in kinds}
    ops = {kind for kind in kinds if any(map(_UNKNOWN_OP.search, own_reasons[kind]))}
    unknown = [name for name, it in nodes.items() if it.op_type in ops or (not result.parsed and is_never_parsed(it))]
    return named, unknown


def _writers(error: str, nodes: Mapping[str, NodeProto]) -> list[str]:
    """Of the tensors that it names. A plain word, such as `output` or `slice`, counts only as a quoted name."""
    writers = {tensor: name for name, node in nodes.items() for tensor in node.output if tensor}
    named = [it for it in nodes_named_in(error, writers) if not it.isalpha() or re.search(f"['\"]{it}['\"]", error)]
    operands = {tensor for it in named for tensor in nodes[writers[it]].input}  # as in `y = resize(x)`
    return list(dict.fromkeys(writers[it] for it in named if it not in operands))


def folding_might_help(result: TrialResult, model: Model) -> bool:
    """TensorRT often refuses an operand that is computed, and takes the same one as a constant."""
    named, unknown = ([model.nodes[it] for it in names if it in model.nodes] for names in _faults(result, model))
    if not (named or unknown):
        return result.parsed
    flow = Dataflow(model)
    computed = {name for name, node in flow.shape_nodes.items() if node.op_type != "Constant"}
    computed -= flow.data_dependent(set())
    # An op that TensorRT lacks has to fold away altogether. Simplifiers also undo lists of a fixed length.
    if unknown:
        operands = (name for node in unknown if "Sequence" not in node.op_type for name in node.input if name)
        return all(name in computed or name in model.constants for name in operands)
    return any(bodies_of(node) or not computed.isdisjoint((*node.input, *node.output)) for node in named)


def folding_did_help(result: TrialResult, model: Model, folded: Model) -> bool:
    """Whether some guilty node is gone, or has more constants among its operands."""
    guilty = [model.nodes[name] for name in guilty_nodes(result, model) if name in model.nodes]

    def constants(node: NodeProto, owner: Model) -> int:
        return sum(name in owner.constants for name in node.input)

    return not guilty or any(
        bodies_of(node)
        or node.name not in folded.nodes
        or constants(folded.nodes[node.name], folded) > constants(node, model)
        for node in guilty
    )


def error_text(result: TrialResult) -> str:
    text = _BARE_ASSERTION.sub("a check inside TensorRT failed, and gave no reason", result.error.strip())
    reasons = [" ".join(line.split()).rstrip(".") for line in _SOURCE_LOCATION.sub("", text).splitlines()]
    lacking = [it.partition(":")[0] for it in reasons if it.endswith(f": {NO_SUCH_OP}")]
    others = [it for it in reasons if it and not it.endswith(f": {NO_SUCH_OP}")]
    return "; ".join([f"it does not support {', '.join(lacking)}", *others] if lacking else others)[:700].rstrip(".")


def describe_failure(
    result: TrialResult, model: Model, *, builder: BuilderKind | None = None, onnxruntime_error: str = ""
) -> Finding:
    """`model` is the one that this trial built. `onnxruntime_error` is why that rejects the user's, if it does."""
    nodes, error = _nodes(model), error_text(result)
    guilty = [nodes[name] for name in guilty_nodes(result, model)]
    where = f" at {_by_kind(guilty, model)}" if guilty else ""
    if result.status == "crashed" and killed_from_outside(result.error):
        remedy = "Look for what sent the signal, such as a job scheduler, a container's limits or a memory watchdog."
        return Finding("builder_killed", f"{error}. That is no fault of the model or of TensorRT. {remedy}", "error")
    if result.status == "out_of_memory":
        remedy = for_lack_of(result.short_of or "host", with_flags=True)
        message = f"The build ran out of {what_ran_out(result)}{where}"
        return Finding("out_of_memory", ". ".join(filter(None, (message, error, remedy))), "error")
    if result.status == "crashed":
        return Finding("builder_crashed", f"The builder crashed: {error}. {AFTER_A_CRASH}", "error")
    advice = []
    if onnxruntime_error:
        advice.append(
            f"onnxruntime rejects the model too ({onnxruntime_error.rstrip('.')}), so the export or the shapes given "
            "are at fault. Check the shapes, and export it again with another exporter or opset."
        )
    if not result.parsed:
        advice += advice_on(guilty, error)
        if builder == "rtx":
            advice += _on_rtx(guilty, model)
        remedy = " ".join(advice) or for_a_refused_op(with_flags=True)
        return Finding("parse_failed", f"TensorRT's parser rejects the model{where}: {error}. {remedy}", "error")
    remedy = f"Check that the shapes suit the model; if they do, change {'that op' if guilty else 'the op at fault'}."
    return Finding("build_failed", f"The build fails{where}: {error}. {' '.join(advice) or remedy}", "error")


def _by_kind(nodes: Sequence[NodeProto], model: Model) -> str:
    names = defaultdict(list)
    for node in nodes:
        kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        names[kind].append((model.user_names([node.name]) or [node.name])[0])
    groups = [
        f"'{each[0]}' ({kind})" if len(each) == 1 else f"{len(each):,} {kind} (first '{each[0]}')"
        for kind, each in sorted(names.items(), key=lambda it: -len(it[1]))
    ]
    return listed(groups, _MOST_KINDS_LISTED)


def _on_rtx(guilty: Sequence[NodeProto], model: Model) -> list[str]:
    refused = {node.op_type for node in guilty}
    kinds = sorted({node.op_type for node in _nodes(model).values() if only_classic_has(node)})
    if not kinds:
        return []
    also = "" if refused.issuperset(kinds) else f"The model has {listed(kinds)} too. "
    padding = ", or pad to a fixed size and mask" if "NonZero" in kinds else ""
    return [
        f"{also}The lack of {listed(kinds)} is TensorRT-RTX's alone: classic TensorRT has it (--builder tensorrt). "
        f"For RTX, run that part outside the engine{padding}."
    ]
