"""Why a logged build gave no engine."""

from __future__ import annotations

import re

from buildprof.schema.findings import Finding
from buildprof.schema.logs import LoggedBuild, RefusedNode, Stated
from buildprof.util.units import counted, format_bytes, format_seconds, listed

from ..saved.command import advice_on_flags
from .causes import advice_for
from .machine import fault_outside_the_model
from .provider import PROFILE_OPTIONS
from .remedies import AFTER_A_CRASH, for_a_refused_op, for_lack_of

_LAYER = re.compile(
    r"implementation for node (.*?)(?:(?:, try increasing the| due to insufficient) (?P<hint>workspace).*"
    r"|\.?\s*\)?)$"
)
# The parser's checks give their own source text: `condition && "message"`.
_CHECK = re.compile(r'(?:Assertion failed: )?.*&& "(.+?)\.?"')
_OF_THE_PARSER = re.compile(r"\bpars", re.IGNORECASE)


def first_error(stated: Stated) -> str:
    errors = [error for error in stated.errors if "--- Begin node" not in error and "--- End node" not in error]
    named = next((it for it in errors if "ERROR" in it or "Error" in it), None)
    if errors:
        return (named or errors[0]).rstrip(".")
    return f"the program exited with status {stated.exit_status}" if stated.exit_status else "the log does not say why"


def failure(build: LoggedBuild) -> Finding:
    outside = None if build.stated.rejected_flags else fault_outside_the_model(build.stated)
    return outside or Finding(*_code_and_message(build), "error")


def _code_and_message(build: LoggedBuild) -> tuple[str, str]:
    stated, signs = build.stated, build.stated.signs
    where = f" in {build.stuck_in[:200]}" if build.stuck_in else ""
    if stated.rejected_flags:
        flags = listed(stated.rejected_flags, 16)
        return "flags_rejected", f"Nothing was built: the tool does not know {flags}. {advice_on_flags(stated)}"
    parses_all = stated.tool != "onnxruntime"  # which leaves the nodes that the parser rejects to another provider
    if parses_all and (stated.refused or "unknown_op" in signs or any(map(_OF_THE_PARSER.search, stated.errors[:3]))):
        return "parse_failed", _refusal(stated)
    if "killed" in signs or "host_memory" in signs:
        ended = "was killed" if "killed" in signs else "ended"
        return "out_of_memory", f"The build {ended}{where}, most likely for want of host memory. {for_lack_of('host')}"
    if build.status == "out_of_memory":
        need = stated.skipped.largest_need_bytes
        asked = f" It was asked for {format_bytes(need)} at once." if need else ""
        return "out_of_memory", f"The GPU ran out of memory{where}.{asked} {for_lack_of('gpu')}"
    if build.status == "crashed":
        return "builder_crashed", f"TensorRT crashed{where}: {signs['crash'].rstrip('.')}. {AFTER_A_CRASH}"
    if layer := _LAYER.search(signs.get("no_implementation", "")):
        return (
            "no_implementation",
            f"TensorRT has no way to run {layer[1]}. {_why_no_implementation(stated, layer['hint'])}",
        )
    if "no_profile" in signs:
        return "missing_profile", _missing_profile(signs["no_profile"])
    cause = stated.cause.rstrip(".") if "Error Code" in stated.cause else first_error(stated)
    others = _other_remarks(stated, cause)
    advice = advice_for(f"{cause} {others}")
    if not advice and "Assertion" in cause and "Internal Error" in cause:
        advice = "That is a fault in TensorRT: try another version, or fewer precisions."
    also = f" The log also says: {others}." if others else ""
    return "build_failed", f"The build failed{where}: {cause}.{also} {advice}".rstrip()


def _other_remarks(stated: Stated, quoted: str) -> str:
    """The lines around the failure, but for those that repeat what is quoted already."""
    remarks = (it.rstrip(".") for it in stated.remarks)
    return "; ".join(it for it in remarks if not (quoted and (it in quoted or quoted in it)) and not _LAYER.search(it))


def _refusal(stated: Stated) -> str:
    refused = stated.refused or [RefusedNode()]
    node = next((it for it in refused if it.name or it.op_type), refused[0])
    check = _CHECK.fullmatch(node.reason)
    reason = check[1] if check else node.reason.removeprefix("Assertion failed: ").rstrip(".")
    others = _other_remarks(stated, reason)
    # A node inside an If is refused first, and then the If itself, for the same reason.
    op_types = [node.op_type, *(it.op_type for it in refused if it.op_type == "If")]
    advice = next(filter(None, (advice_for(f"{node.reason} {others}".strip(), it) for it in op_types)), "")
    # An op that the parser lacks is looked for among the plugins, or fails a check that reads `false`.
    if reason == "false" or ("unknown_op" in stated.signs and (not reason or "plugin" in f"{reason}{others}".lower())):
        told = f"TensorRT does not know the op of {_describe(node, 'a node')}, and found no plugin for it."
        advice = advice or for_a_refused_op()
    else:
        told = f"TensorRT's parser rejects {_describe(node, 'the model')}: {reason or others or first_error(stated)}."
        told += f" The log also says: {others}." if reason and others else ""
    names = {(it.name or it.output): it.op_type for it in refused if it.name or it.output}
    names.pop(node.name or node.output, None)
    if names:
        kinds = listed(list(dict.fromkeys(filter(None, names.values()))))
        told += f" It also rejects {counted(len(names), 'other node')}{f' ({kinds})' if kinds else ''}."
    return f"{told} {advice or 'Fold the constants of the model, or replace the op and export it again.'}"


def _describe(node: RefusedNode, unnamed: str) -> str:
    kind = f"{node.op_type} node".lstrip()
    if node.name or node.output:
        return f"the {kind} '{node.name}'" if node.name else f"the {kind} that gives '{node.output}'"
    return f"one {kind}" if node.op_type else unnamed


def _why_no_implementation(stated: Stated, hint: str | None) -> str:
    skipped, others = stated.skipped, _other_remarks(stated, "")
    said = f"The log says: {others}. " if others else ""
    if advice := advice_for(others):
        return said + advice
    if skipped.for_errors:
        advice = advice_for(skipped.reason) or "Change that op, or its precision."
        return f"{said}Its last tactic was refused: {skipped.reason.rstrip('.')}. {advice}"
    if skipped.for_gpu_memory:
        return f"{said}Its tactics needed more memory than the GPU had free. {for_lack_of('gpu')}"
    if skipped.for_memory or hint:
        return f"{said}Its tactics needed more workspace than they had. {for_lack_of('workspace')}"
    if said:
        return f"{said}Change that op or its precision, or try a later version."
    return "Read the lines before that error. Try a larger workspace, no precision constraints, or a later version."


def _missing_profile(sign: str) -> str:
    if inputs := sign.partition("shape profiles provided:")[2].strip():
        return (
            f"onnxruntime was given shapes for some dynamic inputs, and none for: {inputs}. Add them to "
            f"{PROFILE_OPTIONS}, also if they are inner tensors."
        )
    return "The model has dynamic inputs and no shapes were given. Add a profile."


def unfinished(build: LoggedBuild) -> Finding:
    timeline = build.timeline
    place = build.stuck_in[:200] if build.stuck_in else f"the phase '{build.phase}'" if build.phase else ""
    if not place and (build.partial or build.stated.exit_status == 0):
        return Finding("unfinished", "These lines do not show whether an engine was built.")
    sentences = [f"The log ends {f'in {place}' if place else 'before the engine was built'}."]
    layer = next((it for it in timeline.layers if it.name == build.stuck_in), None)
    if layer and layer.seconds >= 1:
        sentences.append(f"That layer has taken {format_seconds(layer.seconds)} so far.")
    if build.layers_done and build.layers_done[0] < build.layers_done[1]:
        sentences.append("{:,} of {:,} layers are done.".format(*build.layers_done))
    if forecast := timeline.forecast:
        sentences.append(f"The build is about {forecast.done:.0%} of the way to {format_seconds(forecast.seconds)}.")
    if build.known_stopped:
        sentences.append("It was stopped there.")
    elif (layer and layer.work == "compiler") or (build.stuck_in or "").startswith("{ForeignNode"):
        sentences.append("A ForeignNode compiles in silence, so the log cannot tell a long compile from a kill.")
    else:
        sentences.append("It was either stopped there or is still running; --follow watches a running build.")
    return Finding("unfinished", " ".join(sentences))
