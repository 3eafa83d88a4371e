"""report.md: a summary to paste into an issue, or to append to a CI job's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from buildprof.schema.run import Run
from buildprof.schema.settings import Settings, describe
from buildprof.util.units import counted, figure, format_bytes, format_seconds, listed, shortened

from .phrases import CHECK_WORDS, basis_of, change_of, describe_error, format_latency, printable, status_of, time_of
from .summary import Summary, by_importance

_MOST_ROWS = 8
_MOST_TRIALS = 20
_LONGEST_NAME = 100
# An underscore inside a word is no emphasis, and names are full of those.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def render_markdown(run: Run, summary: Summary) -> str:
    return "\n\n".join(filter(None, (*_answers(run, summary), *_tables(run), _footer(run)))) + "\n"


def _answers(run: Run, summary: Summary) -> Iterator[str]:
    yield f"### {_text(summary.headline)}"
    yield _text(summary.comparison)
    answers = {summary.question: summary.cause, "What was done": summary.cure, "Cost": summary.cost}
    lines = [f"- **{question}:** {_text(answer)}" for question, answer in answers.items() if answer]
    if nodes := run.bottleneck.nodes:
        lines.insert(1, f"- **Nodes:** {listed([_code(node) for node in nodes], _MOST_ROWS)}")
    if summary.sources:
        lines.insert(1, f"- **Source:** {'; '.join(map(_code, summary.sources))}")
    if summary.check:
        lines.append(f"- **Check:** {_text(summary.check)}")
    findings = (it for it in by_importance(run.findings) if it.message != summary.cause)
    lines += [f"- **{it.severity.capitalize()}:** {_text(it.message)}" for it in findings]
    yield "\n".join(lines)
    for step in summary.steps:
        fence = _fence(step.command, 3)
        yield f"{step.purpose}\n\n{fence}\n{printable(step.command)}\n{fence}"


def _tables(run: Run) -> Iterator[str]:
    found = run.bottleneck
    if any(it.nodes for it in found.costs):
        costs = [(_text(it.what), figure(it.seconds, it.basis, it.low, it.high)) for it in found.costs[:_MOST_ROWS]]
        yield _table(("What", "Build time"), costs)
    if not found.regions:
        ops = [(_text(it.op_type), f"{it.count:,}", figure(it.seconds, it.basis)) for it in found.ops[:_MOST_ROWS]]
        yield _table(("Op type", "Count", "Build time"), ops)
    if run.explained:
        slowest = [it for it in run.explained.result.timeline.layers[:_MOST_ROWS] if it.seconds]
        layers = [(_code(it.name).replace("|", "\\|"), figure(it.seconds, basis_of(it))) for it in slowest]
        yield _table(("Layer", "Build time"), layers)
    builds = [
        (_text(it.start.label), _text(change_of(run, it)), status_of(run, it.result), time_of(it.result))
        for _, it in sorted(run.trials.items())
        if it.start.role in ("whole", "piece")
    ][:_MOST_TRIALS]
    yield _table(("Trial", "Changes", "Result", "Time"), builds)
    if others := len(run.trials) - len(builds):
        yield f"report.html has {counted(others, 'more trial')}."
    checks = [
        (
            _text(it.label),
            format_seconds(it.build_seconds) if it.build_seconds else "",
            format_latency(it.latency_ms) if it.latency_ms else "",
            format_bytes(it.gpu_memory_bytes) if it.gpu_memory_bytes else "",
            ", ".join(filter(None, (CHECK_WORDS[it.status], describe_error(it)))),
        )
        for it in run.checks
        if it.status != "not_run"
    ]
    yield _table(("Engine", "Build time", "Latency", "GPU memory", "Outputs"), checks)


def _footer(run: Run) -> str:
    start = run.start
    model = start.model.name + (f" ({counted(start.model.nodes, 'node')})" if start.model.nodes else "")
    parts = (model, str(start.builder), describe(start.settings.changes_from(Settings())))
    return f"buildprof {_text('; '.join(filter(None, (start.buildprof, *parts))))}"


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows)) if rows else ""


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _one_line(text))


def _code(name: str) -> str:
    name = shortened(_one_line(name), _LONGEST_NAME)
    fence, pad = _fence(name, 1), " " if "`" in name else ""
    return f"{fence}{pad}{name}{pad}{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
