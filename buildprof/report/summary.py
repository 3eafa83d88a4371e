"""The sentences that open every report: is there an engine, why was it slow, what fixed it, what next."""

from __future__ import annotations

import math
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from buildprof.bottleneck.failures import error_text
from buildprof.graph.rewrites.catalogue import REWRITES
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.events import Advised, Delivery
from buildprof.schema.findings import Bottleneck, Cost, Finding
from buildprof.schema.run import Run
from buildprof.schema.settings import describe
from buildprof.schema.timeline import WORK_NAMES
from buildprof.schema.trials import NOISE, TrialResult
from buildprof.util.units import WIDEST_RANGE, counted, figure, format_seconds, shortened

from .phrases import basis_of, cold_range, describe_check, forecast_of, format_latency, status_of, time_of
from .provider_options import provider_options_advice

ADVICE_ON_A_CULPRIT = "slow_region"  # the code of the note that matters most
_LONGEST_SOURCE = 200
_NOTICEABLY_SLOWER = 1.05
_NOT_THE_MODELS_FAULT = {
    "builder_killed": "the builder was killed from outside",
    "copy_failed": "buildprof's own copy of the model does not build",
    "no_step_applied": "no step of the strategy suits this model",
}


@dataclass(frozen=True)
class Summary:
    headline: str
    check: str
    question: str  # that `cause` answers
    cause: str
    cure: str
    cost: str
    steps: tuple[Advised, ...]
    speed_up: str
    comparison: str  # of the result's build with the user's own
    sources: tuple[str, ...]


def by_importance(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: ("error", "warning", "note").index(finding.severity))


def shell_command(*words: str | Path) -> str:
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)([str(word) for word in words])


def summarize(run: Run, folder: Path) -> Summary:
    delivery, verdict = run.delivery, run.bottleneck.verdict
    slow = verdict != "none" and run.start.command == "diagnose" and run.outcome != "interrupted"
    failed = run.outcome == "failed" or bool(run.explained and run.explained.result.status == "out_of_memory")
    return Summary(
        headline=_log_headline(run) if run.start.command == "log" else _headline(run),
        check=describe_check(check_of(delivery)) if delivery else "",
        question="Why it fails" if failed else "Why it was slow" if slow else "Where the time went",
        cause=_cause(run),
        cure=_cure(run, delivery) if delivery else "",
        cost=_cost(run, delivery) if delivery else "",
        steps=tuple(_next_steps(run, folder)),
        speed_up=_speed_up(run, delivery) if delivery else "",
        comparison=_comparison(run, delivery) if delivery else "",
        sources=tuple(shortened(str(it), _LONGEST_SOURCE) for it in run.bottleneck.sources),
    )


def check_of(delivery: Delivery) -> EngineCheck:
    """A delivery that records no check was not run."""
    return delivery.check or EngineCheck(label=delivery.step, status="not_run")


def time_as_given(run: Run) -> Cost | None:
    """Of the build that the verdict explains: measured if it ended, else the best estimate, else a lower bound."""
    trial = run.explained
    if not trial or trial.start.role != "whole" or not (trial.result.built or trial.result.cut_short):
        return None
    label, result = trial.start.label, trial.result
    found, forecast = run.bottleneck, forecast_of(result)
    ranges = [(found.estimated_seconds, found.low, found.high)]
    if forecast and forecast.seconds > result.seconds * _NOTICEABLY_SLOWER:
        ranges.append((forecast.seconds, forecast.at_least, forecast.at_most))
    for seconds, low, high in ranges if result.cut_short else ():
        if seconds and low and high and result.seconds < (high if high <= WIDEST_RANGE * low else low):
            return Cost(label, (), seconds, "estimated", low, high)
    return Cost(label, (), result.seconds, basis_of(result)) if result.seconds else None


def _own_build(run: Run, delivery: Delivery) -> TrialResult | None:
    """The build that the cure is weighed against, unless that is what was delivered."""
    trial = run.explained
    is_other = trial and trial.start.role == "whole" and all(it.trial != trial.start.number for it in delivery.pieces)
    return trial.result if trial and is_other and (trial.result.built or trial.result.cut_short) else None


def _speed_up(run: Run, delivery: Delivery) -> str:
    """Only of two times that were measured, cold and undisturbed, so that it is the ratio of the figures beside it."""
    own = _own_build(run, delivery)
    is_cold = not delivery.warm_timing_cache and not any(it.result.cached for it in run.trials.values())
    if not own or own.host_was_loaded or not (is_cold and delivery.basis == "measured" and delivery.build_seconds):
        return ""
    gain = own.seconds / delivery.build_seconds
    times = math.floor(10 * gain) / 10 if gain < 10 else int(gain)
    return f"{'' if own.built else 'at least '}{times:,}\u00d7 faster" if gain >= NOISE else ""


def _build_time(delivery: Delivery) -> str:
    return figure(delivery.build_seconds, delivery.basis, delivery.low, delivery.high)


def _comparison(run: Run, delivery: Delivery) -> str:
    words = [] if run.start.budget else [f"The build itself took {_build_time(delivery)}."]
    if own := _own_build(run, delivery):
        ended = "took" if own.built else "was stopped, unfinished, after"
        if own.status == "out_of_memory":
            ended = "ran out of memory after"
        gain = f", so this one is {speed_up}" if (speed_up := _speed_up(run, delivery)) else ""
        whose = "In an earlier run, your" if own.cached else "Your"
        words.append(f"{whose} own build {ended} {format_seconds(own.seconds)}{gain}.")
    return " ".join(words)


def _headline(run: Run) -> str:
    budget, delivery = run.start.budget, run.delivery
    if run.outcome == "failed":
        codes = {finding.code for finding in run.findings}
        built = any(check.wrong for check in run.checks) or not codes.isdisjoint(("cure_rejected", "no_checked_engine"))
        errors = (finding.code for finding in run.findings if finding.severity == "error")
        if not built and (cause := next(filter(None, map(_NOT_THE_MODELS_FAULT.get, errors)), None)):
            return f"No engine: {cause}."
        if not built and "offer" in codes:
            return "No engine: the model builds, but not with these settings and shapes."
        return "No good engine: what was built failed its check." if built else "No engine: the model does not build."
    if run.outcome == "interrupted":
        when = "with an engine already built" if delivery else "before there was an engine"
        return f"The run was interrupted, {when}."
    if delivery is None:
        return f"No engine was built {f'within the {format_seconds(budget)} budget' if budget else 'by the deadline'}."
    what = "an engine" if len(delivery.pieces) == 1 else f"a chain of {len(delivery.pieces)} engines"
    ready = f"Built {what}, ready after {format_seconds(run.waited)}."
    if not budget:
        return ready
    side = "within" if delivery.build_seconds <= budget else "over"
    return f"{ready} The build itself took {_build_time(delivery)}, {side} the {format_seconds(budget)} budget."


def _log_headline(run: Run) -> str:
    results = [trial.result for trial in run.trials.values()]
    if not results:
        return "The log holds no build."
    longest = max(results, key=lambda result: result.seconds)
    if len(results) > 1:
        statuses = ", ".join(f"{n} {word}" for word, n in Counter(status_of(run, it) for it in results).items())
        statuses = "all finished" if all(result.built for result in results) else statuses
        took = f" The longest took {time_of(longest)}." if longest.seconds else ""
        return f"The log holds {len(results)} builds: {statuses}.{took}"
    if longest.built:
        return f"The build finished in {time_of(longest)}." if longest.seconds else "The build finished."
    after = f" after {format_seconds(longest.seconds)}" if longest.seconds else ""
    if longest.status in ("stopped", "timeout"):
        return f"No engine yet: the log ends{after}, with the build unfinished."
    return f"No engine: the build {'ran out of memory' if longest.cut_short else longest.status}{after}."


def _cause(run: Run) -> str:
    """A run that was interrupted before it had a verdict still has its first build's timeline."""
    if why := next((it.message for it in run.findings if it.code == "no_step_applied"), None):
        return why
    found = run.bottleneck
    if not run.explained:
        return found.explanation
    result, interrupted = run.explained.result, run.outcome == "interrupted"
    # An error becomes a finding only when the search has ended.
    if interrupted and run.start.command != "log" and not (result.built or result.cut_short):
        known = "" if found == Bottleneck() else f" {found.explanation}"
        return f"The build {result.status}: {error_text(result)}.{known}"
    if found == Bottleneck() and result.timeline.work:
        main, lead = result.timeline.main_work, "So far, " if interrupted else ""
        return f"{lead}{result.timeline.share(main):.0%} of the first build's time went into {WORK_NAMES[main]}."
    if found.verdict == "layers" and result.cut_short and run.start.command == "diagnose":
        covered = f"This covers only the {format_seconds(result.seconds)} before the build was stopped"
        if (whole := time_as_given(run)) and whole.low:
            covered += f", of {figure(whole.seconds, whole.basis, whole.low, whole.high)} in all"
        return f"{found.explanation} {covered}. --baseline lets it end."
    return found.explanation


def _cure(run: Run, delivery: Delivery) -> str:
    done = []
    if delivery.profiles and delivery.profiles != run.start.profiles:
        done.append("pinned to its opt shapes")
    if any(finding.code == "fp16_converted" for finding in run.findings):
        done.append("converted to FP16")
    if delivery.simplified:
        done.append("simplified")
    if rewrites := [REWRITES[name].did if name in REWRITES else name for name in dict.fromkeys(delivery.rewrites)]:
        done.append(f"rewritten ({'; '.join(rewrites)})")
    done += delivery.also_done
    if changes := delivery.settings.changes_from(run.start.settings):
        done.append(f"built with {describe(changes)}")
    if sharing := delivery.shared_blocks:
        weights = "by a refit" if sharing.weights == "refit" else "as inputs"
        compiled = "none had" if delivery.compiled == 0 else f"only {delivery.compiled} had"
        done.append(
            f"cut into {len(delivery.pieces)} pieces, of which {compiled} to be compiled: "
            f"each repeated block gets its own weights {weights}"
        )
    elif len(delivery.pieces) > 1:
        done.append(f"split into {len(delivery.pieces)} pieces, built with {counted(delivery.jobs, 'job')}")
    return f"The model was {', then '.join(done)}." if done else "The model was built as given, with your settings."


def _cost(run: Run, delivery: Delivery) -> str:
    words = list(_costs(run, delivery))
    if not words and (delivery.simplified or delivery.rewrites):
        words.append("No builder setting was given up, and the inputs, outputs and shapes are the same.")
    own = _own_build(run, delivery)
    if own and own.built and own.seconds < NOISE * delivery.build_seconds:
        took = format_seconds(own.seconds)
        words.append(f"That is no cure: your own build took {took}, which is within a machine's noise.")
    timed = [run.trials[it.trial].result for it in delivery.pieces if it.trial in run.trials]
    if any(result and result.host_was_loaded for result in (*timed, own)):
        words.append("The host was loaded, so these times are longer than on an idle one.")
    return " ".join(words)


def _costs(run: Run, delivery: Delivery) -> Iterator[str]:
    if delivery.profiles and delivery.profiles != run.start.profiles:
        yield "The engine takes no other shapes."
    yield from filter(None, (REWRITES[name].cost for name in dict.fromkeys(delivery.rewrites) if name in REWRITES))
    latency = delivery.check.latency_ms if delivery.check else None
    correct = [(it.latency_ms, it.label) for it in run.checks if it.latency_ms and not it.wrong]
    fastest, label = min(correct, default=(0.0, ""))
    own = _own_build(run, delivery)
    plain = next((it.latency_ms for it in run.checks if own and it.trials == (own.number,) and not it.wrong), None)
    if latency and plain:
        yield f"Its latency is {latency / plain:.2f} times that of your own build ({format_latency(plain)})."
    elif latency and fastest and latency > fastest * _NOTICEABLY_SLOWER:
        yield f"Its latency is {latency / fastest:.2f} times that of '{label}' ({format_latency(fastest)})."
    elif delivery.settings.changes_from(run.start.settings):
        yield "Narrower settings can make an engine run more slowly."
    if check_of(delivery).status == "not_run" and any(name.startswith("roll-into-") for name in delivery.rewrites):
        yield "The loop matches in onnxruntime, but its engine has not been run: check it with buildprof run."
    if len(delivery.pieces) > 1:
        yield "The files in runtime/ run them like one engine, from Python or C++."
    if delivery.shared_blocks:
        yield "While the shapes stay the same, they replay one CUDA graph. With new shapes each run is slower."
    if delivery.cold_seconds and any(it.result.cached and it.start.role == "piece" for it in run.trials.values()):
        yield f"It reused pieces from the cache. Without them, the build takes {format_seconds(delivery.cold_seconds)}."
    elif delivery.cold_seconds and delivery.cold_seconds < _NOTICEABLY_SLOWER * delivery.build_seconds:
        yield "The timing cache was warm, but by the estimate that saved little."
    elif delivery.warm_timing_cache:
        took = figure(delivery.cold_seconds or 0.0, "estimated", *cold_range(delivery))
        cold = f": with an empty one, {took}" if delivery.cold_seconds else ""
        yield f"This time relies on a warm timing cache{cold}."


def _next_steps(run: Run, folder: Path) -> Iterator[Advised]:
    start = run.start
    if run.advice:
        yield from run.advice
    elif start.command == "log":
        model = start.model.name if start.model.nodes else "MODEL.onnx"
        aim = "look for a faster build" if run.outcome == "built" else "find the ops to blame, and a way to an engine"
        yield Advised(f"To {aim}:", shell_command("buildprof", "diagnose", model))
    elif run.outcome == "built":
        if for_onnxruntime := provider_options_advice(run, folder):
            yield Advised(*for_onnxruntime)
        if run.delivery and check_of(run.delivery).status == "not_run":
            yield Advised("To time and check the result on its GPU:", shell_command("buildprof", "run", folder))
        plugins = (word for plugin in start.settings.plugins for word in ("--plugin", plugin))
        command = shell_command("buildprof", "build", folder / "recipe.json", "--out", f"{folder}-rebuilt", *plugins)
        yield Advised("To repeat this build with no search (add --model for retrained weights):", command)
    elif run.outcome == "failed" or start.command == "build":
        when = "Once the cause is mended, add" if run.outcome == "failed" else "To try again, add"
        yield Advised(f"{when} this to the same command:", shell_command("--overwrite", "--out", folder))
    else:
        more_time = run.outcome == "over_budget"
        budget = ["--budget", f"{3 * start.budget:g}s"] if more_time and start.budget else []
        deadline = ["--deadline", f"{3 * start.deadline:g}s"] if more_time and start.deadline else []
        yield Advised(
            "To go on without repeating finished trials, add this to the same command:",
            shell_command("--resume", "--out", folder, *budget, *deadline),
        )
