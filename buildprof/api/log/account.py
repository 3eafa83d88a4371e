"""From the builds in a log to their settings, the nodes to blame, the findings and the next step."""

from __future__ import annotations

import dataclasses
from pathlib import Path, PureWindowsPath

from msgspec.structs import replace

from buildprof.bottleneck.from_log import blame
from buildprof.bottleneck.layer_nodes import with_foreign_members, with_model_nodes
from buildprof.buildlog.findings.builds import findings_in, slow_start
from buildprof.buildlog.findings.failures import failure
from buildprof.buildlog.findings.machine import fault_outside_the_model
from buildprof.buildlog.findings.provider import provider_findings
from buildprof.buildlog.saved.command import command_of, settings_of, trtexec_words
from buildprof.buildlog.saved.reader import MOST_BUILDS
from buildprof.graph.model import Model
from buildprof.report.summary import shell_command
from buildprof.schema.findings import Bottleneck, Finding
from buildprof.schema.logs import ExplainedBuild, LogAccount, LoggedBuild
from buildprof.schema.trials import TrialResult
from buildprof.util.errors import InputError
from buildprof.util.units import format_seconds

from .follow import LogInput

_QUICK_SECONDS = 60
_LEAST_MAPPED = 0.25  # below this share of named layers, the model is another one


def account_of(log: LogInput, model: Model | None) -> LogAccount:
    logged = log.reader.builds(log.silence)
    if not logged and log.reader.loads_engine:
        raise InputError(f"{log.name} shows an engine being loaded or run, and no build. Give the log of its build.")
    if not logged:
        what = "is damaged, and what could be unpacked is" if log.damaged else "is"
        raise InputError(
            f"{log.name} {what} not a TensorRT build log. Give what trtexec, Polygraphy, onnxruntime or TensorRT's "
            "logger printed, as text and with both streams: COMMAND > build.log 2>&1"
        )
    first = max(1, log.reader.count + 1 - (MOST_BUILDS - 1))
    builds = tuple(_explained(number, build, model) for number, build in enumerate(logged, first))
    unfinished = [build for build in builds if not build.logged.finished]
    focus = unfinished[-1] if unfinished else max(builds, key=lambda build: build.result.seconds)
    findings = findings_in([build.logged for build in builds], first)
    if first > 1:
        findings.append(Finding("builds_left_out", f"Only the last {len(builds):,} builds are shown.", "note"))
    findings += provider_findings(logged, log.reader.sessions)
    if why := log.reader.interleaved:
        message = (
            f"The log seems to hold builds that ran at the same time: {why}. Nothing in its lines says which is "
            "whose, so times and outcomes may be given to the wrong build. Give each build its own log."
        )
        findings.append(Finding("log_interleaved", message))
    if log.wrapped_at_words:
        message = "The log's lines were wrapped between words, and are joined again. A long name may differ by a space."
        findings.append(Finding("log_wrapped", message, "note"))
    if log.damaged:
        findings.append(Finding("log_damaged", "The compressed file is cut short or corrupt. Its start was read."))
    if model and not any(_fits_model(build.logged) for build in builds):
        name = model.source.name
        message = f"Few of the log's layers are named after nodes of {name}. Is it the model that was built?"
        findings.append(Finding("model_mismatch", message))
    return LogAccount(log.name, builds, focus, tuple(findings), *_next_step(focus.logged, log, model))


def _explained(number: int, build: LoggedBuild, model: Model | None) -> ExplainedBuild:
    if model:
        layers = with_model_nodes(build.timeline.layers, model)
        if any(layer.nodes for layer in layers) or len(layers) == 1:
            layers = with_foreign_members(layers, model)
        op_types = {name: model.nodes[name].op_type for layer in layers for name in layer.nodes}
        build = dataclasses.replace(build, timeline=replace(build.timeline, layers=layers), op_types=op_types)
    if not build.stated.model and (command := command_of(build.stated)):
        build.stated.model = command.onnx
    problem = None if build.status in ("built", "stopped") else failure(build)
    result = TrialResult(
        number,
        build.status,
        build.seconds or 0.0,
        build.peak_host_bytes,
        build.timeline,
        error=(" ".join(build.stated.errors)[:3000] or problem.message) if problem else "",
        parsed=not (problem and problem.code in ("parse_failed", "model_unreadable")),
    )
    return ExplainedBuild(build, *settings_of(build.stated), result, _bottleneck(build, result, problem))


def _bottleneck(build: LoggedBuild, result: TrialResult, problem: Finding | None) -> Bottleneck:
    if build.library_seconds > (build.seconds or 0) / 2 and (start := slow_start(build)):
        found = Bottleneck(explanation=start.message)
    elif build.timeline.work:
        found = blame(result, build.op_types, {name: (name,) for name in build.op_types}, fits=False)
    else:
        lack = "has no timestamps" if build.verbose else "is not verbose"
        silence = max((it.seconds for it in build.timeline.silences), default=0)
        longest = f" Its longest silence is {format_seconds(silence)}." if silence else ""
        found = Bottleneck(explanation=f"The log {lack}, so it does not show where the time went.{longest}")
    return replace(found, trial=result.number, explanation=problem.message if problem else found.explanation)


def _fits_model(build: LoggedBuild) -> bool:
    layers = [layer for layer in build.timeline.layers if layer.work != "reformat"]
    return sum(bool(layer.nodes) for layer in layers) >= _LEAST_MAPPED * len(layers)


def _next_step(build: LoggedBuild, log: LogInput, model: Model | None) -> tuple[str, str]:
    stated = build.stated
    words = trtexec_words(stated)
    if stated.rejected_flags:
        return ("Build again without what was rejected:", shell_command(*words)) if words else ("", "")
    if build.status not in ("built", "stopped") and fault_outside_the_model(stated):
        return "", ""
    onnx = str(model.source) if model else stated.model or ""
    if not model and PureWindowsPath(onnx).suffix.lower() != ".onnx":
        if words and not (build.verbose or "--verbose" in words):  # such as a Caffe model
            if not (build.finished or build.phase):
                return "", ""
            return "To see where the time goes, build again with:", shell_command(*words, "--verbose")
        onnx = "MODEL.onnx"
    quick = build.seconds is not None and build.seconds - build.library_seconds < _QUICK_SECONDS and not build.partial
    if build.finished and quick and not log.reader.watched:
        return "", ""
    aim = "look for a faster build" if build.finished else "find the ops to blame, and a way to an engine"
    saved = "Save the log as build.log. Then, to" if log.from_stdin else "To"
    file = Path("build.log") if log.from_stdin else log.path
    return f"{saved} {aim}:", shell_command("buildprof", "diagnose", onnx, "--log", file)
