"""`buildprof inspect`: a model's counts, an engine's, and the two side by side."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, get_args

import msgspec

from buildprof.engines.bindings import compare_bindings, input_findings, model_bindings, without_input
from buildprof.engines.facts import EngineFacts
from buildprof.engines.parameter_counts import compare_parameters, names_only, size_findings
from buildprof.engines.plan_header import NotAnEngine, PlanHeader, read_plan
from buildprof.graph.io.load import load_model
from buildprof.graph.model import Model
from buildprof.graph.shapes.profiles import complete_profiles
from buildprof.graph.summary.flops import Flops, count_flops
from buildprof.graph.summary.parameters import Parameters, Role, count_parameters
from buildprof.report.summary import by_importance
from buildprof.schema.findings import Finding
from buildprof.schema.inspection import EngineSummary, LayerCount, NodeCount
from buildprof.schema.shapes import Profile, format_dims, parse_profiles
from buildprof.util.errors import InputError
from buildprof.util.files import StrPath
from buildprof.util.subprocess_call import Subprocess, SubprocessFailed
from buildprof.util.units import counted, listed

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
_FLOPS_SECONDS = 120
_WITHOUT_MODEL = dict.fromkeys(
    ("model", "parameters", "bytes", "flops", "flops_basis", "shapes", "other_constants", "inputs", "outputs")
)
_WITHOUT_ENGINE = dict.fromkeys(("engine", "comparison", "bindings"))


def inspect(
    model: StrPath | None = None,
    *,
    engine: StrPath | None = None,
    layer_info: StrPath | None = None,
    log: StrPath | None = None,
    shapes: str | None = None,
    plugins: Sequence[StrPath] = (),
    builder_python: StrPath | None = None,
) -> dict[str, Any]:
    """Count a model's parameters and FLOPs, and compare them and its bindings with an engine's.

    Returns what `buildprof inspect --json` prints. `model` may also be an engine. Raises InputError for bad input.
    """
    if not (model or engine or layer_info or log):
        raise InputError("Name a model, an engine or both: buildprof inspect MODEL.onnx --engine MODEL.engine")
    given = parse_profiles(shapes, None, None, None)
    plan = read_plan(Path(engine)) if engine else _as_engine(Path(model)) if model else None
    graph = load_model(Path(model), hashed=False) if model and (engine or not plan) else None
    if given and not graph:
        raise InputError("--shapes sets where a model's FLOPs are counted. Name the ONNX model too, or drop it.")
    report: dict[str, Any] = {"schema": 1, **_WITHOUT_MODEL, "layers": [], **_WITHOUT_ENGINE}
    findings: list[Finding] = []
    if graph:
        parameters = count_parameters(graph)
        report.update(_model_counts(graph, parameters, given, findings), model=str(model))

    facts = EngineFacts()
    if log:
        facts.add_log(Path(log))
    if layer_info:
        facts.add_layer_info(Path(layer_info))
    if plan:
        libraries = tuple(str(Path(it).absolute()) for it in plugins)
        facts.add_plan(plan, str(builder_python) if builder_python else None, libraries)
    if plan or layer_info or log:
        report["engine"] = _engine_summary(facts)
        findings.extend(facts.findings)
    if graph:
        report.update(_compared(graph, parameters, facts, findings))
    else:
        if facts.bindings is not None:
            findings.extend(without_input(facts.bindings, "engine"))
        findings.extend(names_only(facts.layers))
    report["findings"] = by_importance(findings)
    plain: dict[str, Any] = json.loads(json.dumps(msgspec.to_builtins(report)))  # lists in place of tuples
    return plain


def _as_engine(path: Path) -> PlanHeader | None:
    try:
        return read_plan(path)
    except NotAnEngine:
        if path.suffix.lower() in _ENGINE_SUFFIXES:
            raise
        return None


def _model_counts(
    model: Model, parameters: Parameters, given: list[Profile], findings: list[Finding]
) -> dict[str, Any]:
    profile, flops = _flops(model, given, findings)
    incomplete = set(flops.incomplete if flops else model.nodes)
    layers = [
        NodeCount(
            name,
            node.op_type,
            parameters.by_node[name],
            sum(it.bytes for it in parameters.owned_by.get(name, ())),
            flops.by_node.get(name, None if name in incomplete else 0) if flops else None,
        )
        for name, node in model.nodes.items()
        if node.op_type != "Constant" or parameters.by_node[name]
    ]
    bindings = model_bindings(model)
    roles = [role for role in get_args(Role) if role != "parameter"]
    return {
        "parameters": parameters.total,
        "bytes": parameters.bytes,
        "flops": sum(flops.by_node.values()) if flops else None,
        "flops_basis": None if not flops else "lower_bound" if incomplete else "measured",
        "shapes": {name: shape.opt for name, shape in profile.items()},
        "other_constants": {role: sum(it.count for it in parameters.with_role(role)) for role in roles},
        "inputs": [it for it in bindings if it.mode == "input"],
        "outputs": [it for it in bindings if it.mode == "output"],
        "layers": layers,
    }


def _flops(model: Model, given: list[Profile], findings: list[Finding]) -> tuple[Profile, Flops | None]:
    try:
        (profile,), guessed = complete_profiles(model, given)
    except InputError as problem:
        if given:
            raise
        findings.append(Finding("flops_not_counted", f"FLOPs were not counted. {problem}"))
        return {}, None
    if guessed:
        shapes = ",".join(f"{name}:{format_dims(shape.opt)}" for name, shape in list(profile.items())[:4])
        message = f"Some inputs are dynamic, so FLOPs are counted at guessed shapes. Give yours like --shapes {shapes}"
        findings.append(Finding("shapes_guessed", message, "note"))
    with tempfile.TemporaryDirectory() as folder, closing(Subprocess(None)) as subproc:
        graph = Path(folder, "graph.onnx")
        graph.write_bytes(model.with_weights_as_inputs().SerializeToString())
        try:
            flops = subproc.call(_FLOPS_SECONDS, count_flops, graph, profile)
        except SubprocessFailed as problem:
            findings.append(Finding("flops_not_counted", f"FLOPs were not counted: finding the shapes {problem}."))
            return profile, None
    if flops.incomplete:
        kinds = Counter(model.nodes[name].op_type for name in flops.incomplete)
        message = (
            f"The FLOPs are a lower bound: {counted(len(flops.incomplete), 'node')} could not be counted in full "
            f"({listed([f'{count} {kind}' for kind, count in kinds.most_common()])}). Their op is a custom one, or "
            "their shapes or trip counts depend on data, or the input shapes do not suit the model."
        )
        findings.append(Finding("flops_incomplete", message, "note"))
    return profile, flops


def _engine_summary(facts: EngineFacts) -> EngineSummary:
    plan, stated = facts.plan, [it for layer in facts.layers for it in layer.weights or ()]
    layers = (
        LayerCount(it.name, it.kind, it.precision, it.parameters or (None if it.weights is None or it.compiled else 0))
        for it in facts.layers
    )
    return EngineSummary(
        path=str(plan.path) if plan else None,
        builder=facts.builder,
        tensorrt_version=facts.version,
        wrapper=plan.wrapper if plan else None,
        plan_offset=plan.offset if plan and not plan.content else None,
        metadata=plan.metadata if plan else {},
        loaded=facts.loaded,
        plan_bytes=facts.plan_bytes,
        weight_bytes=facts.weight_bytes,
        parameters=sum(it.values for it in stated) if stated else None,
        parameter_bytes=sum(it.bytes for it in stated) if stated else None,
        bindings=facts.bindings,
        layers=tuple(layers),
    )


def _compared(model: Model, parameters: Parameters, facts: EngineFacts, findings: list[Finding]) -> dict[str, Any]:
    compared: dict[str, Any] = {}
    if facts.bindings is None:
        findings.extend(input_findings(model))
    else:
        compared["bindings"] = msgspec.structs.asdict(compare_bindings(model, facts.bindings, [facts.run_at]))
        findings.extend(compared["bindings"].pop("findings"))
    if facts.layers:
        compared["comparison"], differences = compare_parameters(model, parameters, facts.layers)
        findings.extend(differences)
    if facts.weight_bytes is not None:
        findings.extend(size_findings(parameters, facts.weight_bytes, "weights take"))
    elif facts.plan_bytes:
        findings.extend(size_findings(parameters, facts.plan_bytes, "plan takes"))
    return compared
