"""Explaining a log that the user already has."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from buildprof.buildlog.findings.builds import HOW_TO_BE_VERBOSE, findings_of
from buildprof.buildlog.saved.command import command_of
from buildprof.graph.io.load import load_model
from buildprof.graph.model import Model, describe_value
from buildprof.graph.summary.outline import outline_of
from buildprof.report.log_json import SCHEMA, log_data
from buildprof.schema import events
from buildprof.schema.findings import Finding
from buildprof.schema.logs import LogAccount
from buildprof.schema.run import Run
from buildprof.schema.settings import Settings, describe
from buildprof.schema.shapes import Profile
from buildprof.schema.trials import BuilderInfo, TrialResult
from buildprof.store.journal import encoded, replayed
from buildprof.store.run_folder import RunFolder
from buildprof.util.files import StrPath, write_bytes
from buildprof.version import __version__

from ..report import write_reports
from .account import account_of
from .follow import LogInput


class LogJob:
    """Everything that can be refused is checked before the log is read: stdin can be read only once."""

    def __init__(self, log: StrPath, onnx: StrPath | None, out: StrPath | None = None, overwrite: bool = False):
        self.input = LogInput(Path(log))
        self._folder = RunFolder(Path(out)) if out else None
        self._overwrite, self._inputs = overwrite, [Path(path) for path in (log, onnx) if path]
        if self._folder:
            self._folder.check_free(resume=False, overwrite=overwrite, inputs=self._inputs)
        self.model = load_model(Path(onnx)) if onnx else None

    def conclude(self) -> LogAccount:
        """The account of what has been read, with its reports written if there is a folder for them."""
        account = account_of(self.input, self.model)
        if folder := self._folder:
            with folder.claimed(resume=False, overwrite=self._overwrite, inputs=self._inputs):
                folder.remove(folder.log(0).parent.name)
                _write(folder, account, self.model)
        return account

    def run(self) -> LogAccount:
        self.input.read()
        return self.conclude()


def _write(folder: RunFolder, account: LogAccount, model: Model | None) -> None:
    write_bytes(folder.events, encoded(_events(account, model)))
    write_reports(folder.root)


def write_watched(folder: RunFolder, log: LogInput) -> tuple[LogAccount | None, OSError | None]:
    """The account of a watched program, if it built anything, and the error that kept it from being written."""
    account = account_of(log, None) if log.reader.builds() else None
    try:
        if account:
            _write(folder, account, None)
            data = log_data(account)
        else:
            nothing = Finding("no_build_seen", f"The program printed nothing of a TensorRT build; {HOW_TO_BE_VERBOSE}")
            data = {"schema": SCHEMA, "builds": [], "findings": [nothing], "next_command": None}
        with folder.writing("report.json") as partial:
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(data), indent=1) + b"\n")
    except OSError as error:
        return account, error
    return account, None


def explain_log(
    log: StrPath, *, onnx: StrPath | None = None, out: StrPath | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """What `buildprof log --json` prints. `onnx` maps layers to that model's nodes; `out` is a folder for reports."""
    return log_data(LogJob(log, onnx, out, overwrite).run())


def run_from_log(path: StrPath, onnx: StrPath | None = None) -> Run:
    """The log as a run with one trial for each build, in memory."""
    job = LogJob(path, onnx)
    return replayed(_events(job.run(), job.model))


@dataclass(frozen=True)
class LogEvidence:
    """What diagnose takes from a log's last unfinished build, or else from its slowest."""

    model: str | None  # as the log names it, which may be a path on another machine
    settings: Settings
    profiles: tuple[Profile, ...]
    findings: tuple[Finding, ...]
    result: TrialResult  # `stopped`: unfinished, and `seconds` is a lower bound. Seconds are 0 if the log has no times
    builder: BuilderInfo  # that wrote the log; its version is empty if the log does not state it
    states_settings: bool  # False: `settings` are only the defaults


def evidence_from_log(path: StrPath) -> LogEvidence:
    account = LogJob(path, None).run()
    build, stated = account.focus, account.focus.logged.stated
    findings = [it for it in findings_of(build.logged) if it.code not in ("not_verbose", "no_timestamps")]
    findings += [it for it in account.findings if it.code == "log_interleaved"]
    states_settings = bool(stated.command or stated.settings)
    if not states_settings:
        message = "The log does not state its builder settings or shapes. Give them as flags, such as --fp16."
        findings.append(Finding("log_lacks_settings", message))
    command = command_of(stated)
    not_taken = [it for it in command.findings if it.code in ("flag_unsupported", "flag_refused")] if command else []
    findings += [Finding(it.code, it.message) for it in not_taken]
    settings, left_out = _without_files(build.settings)
    if left_out:
        message = f"These are not taken from the log: {describe(left_out)}. Give them as flags if you need them."
        findings.append(Finding("log_files_left_out", message))
    return LogEvidence(
        stated.model, settings, build.profiles, tuple(findings), build.result, _builder(account), states_settings
    )


def _without_files(settings: Settings) -> tuple[Settings, dict[str, Any]]:
    """A log may come from anyone, so it chooses no library to load and no file to write."""
    calibration = settings.calibration_cache
    at_hand = calibration if calibration and os.path.isfile(calibration) else None
    safe = msgspec.structs.replace(settings, plugins=(), timing_cache=None, calibration_cache=at_hand)
    return safe, settings.changes_from(safe)


def _builder(account: LogAccount) -> BuilderInfo:
    stated = account.focus.logged.stated
    return BuilderInfo("rtx" if stated.rtx else "tensorrt", stated.version or "", gpu=stated.gpu)


def _events(account: LogAccount, model: Model | None) -> list[events.AnyEvent]:
    focus, at = account.focus, 0.0
    record: list[events.AnyEvent] = [
        events.RunStarted(
            format=events.FORMAT,
            command="log",
            buildprof=__version__,
            started=datetime.now().astimezone().isoformat(" ", "seconds"),
            system="",
            model=_summary(model),
            builder=_builder(account),
            settings=focus.settings,
            profiles=focus.profiles,
            budget=0,
            deadline=None,
            jobs=1,
            strategy=None,
            command_line=focus.logged.stated.command or "",
        )
    ]
    for build in account.builds:
        number, nodes = build.result.number, model.size if model else 0
        label = f"build {number}"
        record.append(events.TrialStarted(number, label, "whole", label, None, nodes, build.settings, at=at))
        at = round(at + build.result.seconds, 3)
        record.append(events.TrialFinished(build.result, at=at))
    record += [events.Found(finding, at=at) for finding in account.findings]
    record.append(events.Blamed(focus.bottleneck, at=at))
    if model:
        record.append(events.Outlined(outline_of(model, focus.bottleneck, focus.bottleneck.node_seconds, "log"), at=at))
    if account.next_command:
        record.append(events.Advised(account.next_step, account.next_command, at=at))
    outcomes: dict[str, events.Outcome] = {"built": "built", "stopped": "interrupted"}
    return [*record, events.RunFinished(outcomes.get(focus.result.status, "failed"), at=at)]


def _summary(model: Model | None) -> events.ModelSummary:
    if not model:
        return events.ModelSummary("", "", 0, 0, {}, {})
    inputs = {it.name: describe_value(it) for it in model.inputs}
    outputs = {it.name: describe_value(it) for it in model.proto.graph.output}
    return events.ModelSummary(model.source.name, model.source_digest, model.size, model.weight_bytes, inputs, outputs)
