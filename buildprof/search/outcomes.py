"""What the user is told when an attempt, or the whole search, has ended."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from buildprof.bottleneck.failures import describe_failure, error_text
from buildprof.buildlog.findings.builds import profile_findings
from buildprof.graph.fp16.broken_nodes import kept_in_fp32
from buildprof.graph.mends.checked import MendedVariant
from buildprof.graph.model import Model
from buildprof.graph.reference.validity import why_onnxruntime_rejects
from buildprof.schema.events import Found, Outcome, StepSkipped
from buildprof.schema.findings import Finding
from buildprof.schema.reporter import Reporter
from buildprof.util.child_process import killed_from_outside
from buildprof.util.units import format_bytes

from .agenda import Agenda
from .attempts import Attempt
from .evidence import Evidence, Skip
from .strategy import GIVES_UP

_WHEN_ENGINES_DIFFER = (
    "No engine gave the model's outputs, so none was delivered; they are kept in work/. Keep the layers that overflow "
    "in FP32 with --layer-precisions, check on real data with --inputs, or accept the error with --tolerance."
)
_WHEN_ENGINES_DO_NOT_RUN = (
    "No engine ran to its end, so none was delivered; they are kept in work/. See that the model accepts every shape "
    "from --min-shapes to --max-shapes, and give real data with --inputs if it cannot take made-up values."
)
WHEN_ENGINES_ARE_UNPROVEN = (
    "No engine could be shown to compute your model, so none was delivered; they are kept in work/. Run this where "
    "the engines and onnxruntime both can, or take an engine unchecked with --tolerance inf."
)
_IN_OUR_COPY = "That is an error in buildprof's own copy of the model."


def advice_on_wrong_engines(attempts: Sequence[Attempt]) -> str:
    checks = [it.check for it in attempts if it.outcome == "wrong" and it.check]
    return _WHEN_ENGINES_DO_NOT_RUN if all(it.status == "failed" for it in checks) else _WHEN_ENGINES_DIFFER


def report_ending(attempt: Attempt, seen: Evidence, reporter: Reporter) -> None:
    """A cure's failure is never the model's."""
    label, worst = attempt.label, attempt.worst
    if worst and attempt.is_whole:
        for finding in profile_findings(worst.timeline):
            reporter.emit(Found(finding))
    if attempt.outcome == "wrong":
        reporter.report("engine_wrong", f"The engine of '{label}' was set aside. {attempt.reason}")
    elif attempt.outcome == "unproven":
        reporter.report("engine_unproven", f"The engine of '{label}' was set aside. {attempt.reason}")
    elif attempt.outcome == "transform_failed" and attempt.pieces:
        reporter.report("cure_rejected", f"What '{label}' made was set aside: {attempt.reason.rstrip('.')}.")
    elif attempt.outcome != "failed" or not worst or attempt is seen.failure or attempt is seen.failed_conversion:
        return  # a failure of the last two kinds is told in the end, when it is known whose it is
    elif killed_from_outside(worst.error):
        reporter.report("builder_killed", f"The step '{label}' was left. {error_text(worst)}.")
    elif attempt.step.action == "mend" or (attempt.is_the_users and seen.mended):
        return  # the next mend may get past this
    elif not attempt.proposal.limit_of and (seen.is_a_copy(attempt) or not seen.failure):
        copy = f" {_IN_OUR_COPY}" if seen.is_a_copy(attempt) else ""
        made = "fails too" if seen.failure else "made the build fail"
        reporter.report("step_failed", f"The step '{label}' {made} ({error_text(worst)}), and was left.{copy}")


def report_kept_nodes(winner: Attempt, original: Model, reporter: Reporter) -> None:
    kept = winner.plan.kept_in_fp32
    if kept and not set(kept).issuperset(original.origins):  # or else it was not converted at all
        reporter.emit(Found(kept_in_fp32(kept, original)))


def _report_the_conversion(seen: Evidence, reporter: Reporter) -> None:
    if not ((failed := seen.failed_conversion) and failed.worst):
        return
    own, error = seen.attempts_of(failed.step)[-1], error_text(failed.worst)
    lead = f"buildprof's FP16 conversion of the model does not build ({error})"
    if own.outcome == "failed":
        rest = "No time was left to build your own file." if own is failed else "Nor does your own file."
        reporter.report("step_failed", f"{lead}. {rest}", "warning" if own is failed else "note")
        return
    blame = ", and your own file does: the conversion is at fault" if own.is_built else ""
    remedy = "For FP16, export the model in it (model.half() in PyTorch), and give that file without --fp16."
    reporter.report("fp16_conversion_failed", f"{lead}{blame}. So --fp16 was not applied. {remedy}")


def _report_the_mends(seen: Evidence, reporter: Reporter) -> None:
    last = next((it for it in reversed(seen.attempts) if seen.mended and it.plan.transforms == seen.mended), None)
    if not (last and isinstance(last.variant, MendedVariant)):
        return
    if last.outcome == "failed" and last.worst and not seen.best and last is not seen.failure:
        reporter.report("step_failed", f"The mended model fails too ({error_text(last.worst)}). {_IN_OUR_COPY}")
    else:
        reporter.report("model_mended", last.variant.account())


def _described(told: Attempt, seen: Evidence) -> Finding:
    assert told.worst and told.variant
    is_refused = told.outcome == "failed" and not killed_from_outside(told.worst.error)
    is_mended = bool(seen.mended) and told.plan.transforms == seen.mended
    if is_refused and seen.is_a_copy(told) and not is_mended:
        message = (
            f"The step '{told.label}' built buildprof's own copy of the model, and that fails "
            f"({error_text(told.worst)}). To learn whether your file builds, use the default strategy."
        )
        return Finding("copy_failed", message, "error")
    invalid = why_onnxruntime_rejects(told.variant if is_mended else seen.original, seen.examples) if is_refused else ""
    kind = seen.options.builder.kind
    return describe_failure(told.worst, told.variant.model, builder=kind, onnxruntime_error=invalid)


def _report_that_no_step_applies(seen: Evidence, agenda: Agenda, reporter: Reporter) -> None:
    reasons = []
    for step in agenda.steps:
        skip, last = agenda.skipped.get(step.name, Skip()), next(reversed(seen.attempts_of(step)), None)
        ended = last and (last.reason or (last.worst and f"its build fails ({error_text(last.worst)})"))
        reason = (skip.reason or ended or (skip.finding and skip.finding.message) or "it has nothing to try").rstrip(
            "."
        )
        if not (skip.reason or (last and last.worst)):
            reporter.emit(StepSkipped(step.name, reason))
        reasons.append(f"'{step.name}': {reason}.")
    remedy = "A larger budget would not change that. The default strategy also builds the model as given."
    reporter.report("no_step_applied", f"No step of the strategy gave an engine. {' '.join(reasons)} {remedy}", "error")


def conclude(seen: Evidence, agenda: Agenda, reporter: Reporter) -> Outcome:
    misses, best = seen.misses, seen.best
    _report_the_conversion(seen, reporter)
    _report_the_mends(seen, reporter)
    short = next((it for it in misses if it.outcome == "out_of_memory"), None)
    limit, used = seen.options.settings.workspace_bytes, best and best.plan.settings.workspace_bytes
    if best and limit and used and used > limit and not best.step.from_command:
        message = f"The engine has a workspace of {format_bytes(used)}, since {format_bytes(limit)} is too little."
        reporter.report("contract_changed", message)
        short = None
    if told := (not best and seen.failure) or short:
        finding = _described(told, seen)
        reporter.emit(Found(replace(finding, severity="warning") if best or not seen.failure else finding))
    if best and best.step.concedes:
        reporter.report("contract_changed", f"As --allow permits, the engine {GIVES_UP[best.step.concedes]}.")
    if best:
        for loss in filter(None, (it.gives_up for it in best.plan.transforms)):
            reporter.report("contract_changed", loss)
        report_kept_nodes(best, seen.original.model, reporter)
        return "built" if best.fits else "over_budget"
    outcomes = {attempt.outcome for attempt in seen.attempts}
    if not misses and seen.seconds_left > 0 and outcomes <= {"transform_failed", "failed"}:
        _report_that_no_step_applies(seen, agenda, reporter)
        return "failed"
    still_slow = bool(misses) and all(it.outcome in ("too_slow", "dropped") for it in misses)
    if not still_slow and "wrong" in outcomes:
        reporter.report("no_right_engine", advice_on_wrong_engines(seen.attempts), "error")
    elif "unproven" in outcomes:
        reporter.report("no_checked_engine", WHEN_ENGINES_ARE_UNPROVEN, "error")
    nothing_works = seen.failure or (not still_slow and not outcomes.isdisjoint(("wrong", "unproven")))
    return "failed" if nothing_works else "over_budget"
