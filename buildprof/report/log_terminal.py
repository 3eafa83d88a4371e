"""A saved log's account for the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from buildprof.schema.logs import ExplainedBuild, LogAccount, LoggedBinding, LoggedBuild
from buildprof.schema.settings import Settings, describe
from buildprof.schema.shapes import format_dims
from buildprof.schema.timeline import WORK_NAMES, LayerTime, Phase
from buildprof.util.units import counted, figure, format_bytes, format_seconds, listed, shortened

from .phrases import STATUS_WORDS, cached_kernels
from .summary import by_importance
from .terminal import finding_line, plain

_LAYERS_SHOWN = 8
_PHASES_SHOWN = 14
_BUILDS_IN_FULL = 3
_NAME_LENGTH = 110
_WORK_NAMES = {"libraries": "loading libraries", **{str(kind): name for kind, name in WORK_NAMES.items()}}
_TOOLS = {"trtexec": "trtexec", "polygraphy": "Polygraphy", "onnxruntime": "onnxruntime", "python": "TensorRT's API"}


def print_account(console: Console, account: LogAccount) -> None:
    lines: list[Text] = []
    for build in account.builds:
        number = f"Build {build.result.number}: " if len(account.builds) > 1 else ""
        lines.append(_headline(number, build.logged))
        if len(account.builds) <= _BUILDS_IN_FULL or build is account.focus:
            lines += [*_details(build), Text()]
    if lines[-1].plain:
        lines.append(Text())
    lines += map(finding_line, by_importance(account.findings))
    if account.next_command:
        lines += [plain(account.next_step), plain(f"  {account.next_command}", "cyan")]
    console.print(*lines, sep="\n", soft_wrap=True)


def _headline(number: str, build: LoggedBuild) -> Text:
    stated = build.stated
    outcome = "unfinished" if build.status == "stopped" else STATUS_WORDS[build.status]
    if build.status == "stopped" and not build.phase and (build.partial or stated.exit_status == 0):
        outcome = "outcome not logged"
    time_taken = figure(build.seconds or 0, "lower_bound" if build.partial and build.finished else "measured")
    untold = build.seconds is None or (build.partial and not build.seconds)
    took = "" if untold else f" {'in' if build.finished else 'after'} {time_taken}"
    took = took.replace("0.00 s", "under a second")
    builder = f"{'TensorRT-RTX' if stated.rtx else 'TensorRT'} {stated.version or 'of unstated version'}"
    where = f", on {stated.gpu}" if stated.gpu else ""
    colour = "green" if build.finished else "yellow" if build.status == "stopped" else "red"
    ending = plain(f"{number}{outcome}{took}" if number else f"{outcome.capitalize()}{took}", f"bold {colour}")
    return ending + plain(f" ({builder}, through {_TOOLS[stated.tool]}{where})")


def _details(explained: ExplainedBuild) -> Iterator[Text]:
    build, stated, timeline = explained.logged, explained.logged.stated, explained.logged.timeline
    changes = describe(explained.settings.changes_from(Settings()))
    sizes = {"peak host": build.peak_host_bytes, "peak GPU": build.peak_gpu_bytes}
    sizes |= {name: stated.sizes.get(name, 0) for name in ("weights", "engine", "activations", "scratch")}
    skipped = stated.skipped
    skips = {"for want of workspace": skipped.for_memory - skipped.for_gpu_memory}
    skips |= {"for want of free GPU memory": skipped.for_gpu_memory, "for errors": skipped.for_errors}
    rows = {
        "Model": stated.model,
        "Subgraph": stated.subgraph,
        "Settings": changes or ("the defaults" if stated.command else "not in the log"),
        "Shapes": "; ".join(", ".join(f"{name} {it}" for name, it in each.items()) for each in explained.profiles),
        "Bindings": _bindings(build),
        "Timing cache": _cache(build),
        "Memory": ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size),
        "Skipped": ", ".join(f"{counted(count, 'tactic')} {why}" for why, count in skips.items() if count),
        "Generation": " + ".join(map(format_seconds, stated.generation_seconds)) if not build.stamped else "",
    }
    for name, value in rows.items():
        if value:
            yield plain(f"  {name:<13}", "dim") + plain(value)
    least = max(0.001, (build.seconds or 0) / 200)
    phases = [phase for phase in timeline.phases if phase.seconds >= least][:_PHASES_SHOWN]
    yield from _table("Phases", [(it.seconds, _phase(it)) for it in phases])
    work = sorted(((seconds, _WORK_NAMES[kind]) for kind, seconds in build.work.items()), reverse=True)
    yield from _table("Kinds of work", [row for row in work if row[0] >= least])
    if build.layers_timed:
        layers = timeline.layers[:_LAYERS_SHOWN]
        yield from _table("Slowest layers", [(it.seconds, _layer(it)) for it in layers if it.seconds])
        ops = [op for op in explained.bottleneck.ops if op.seconds >= least and op.op_type != "(unnamed layer)"]
        if len(ops) > 1:
            yield from _table("Slowest op types", [(op.seconds, f"{op.op_type} x{op.count}") for op in ops[:5]])
    elif timeline.layers:
        yield plain("  Layers with the most tactics", "bold")
        for layer in sorted(timeline.layers, key=lambda it: -it.tactics)[:_LAYERS_SHOWN]:
            yield plain(f"  {layer.tactics:>10,}  {shortened(layer.name, _NAME_LENGTH)}")
    if not build.verbose and (silence := max(timeline.silences, key=lambda it: it.seconds, default=None)):
        yield from _table("Longest silence", [(silence.seconds, f"after: {shortened(silence.name, _NAME_LENGTH)}")])


def _table(title: str, rows: list[tuple[float, str]]) -> Iterator[Text]:
    if rows:
        yield plain(f"  {title}", "bold")
    for seconds, text in rows:
        yield plain(f"  {format_seconds(seconds):>10}  {text}")


def _phase(phase: Phase) -> str:
    return "  " * phase.depth + (phase.name if phase.finished else f"{phase.name} (unfinished)")


def _layer(layer: LayerTime) -> str:
    notes = [f"{counted(layer.tactics, 'tactic')} in {counted(layer.formats, 'format')}"]
    if len(layer.precisions) > 1:
        each = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in layer.precisions.items())
        notes = [f"compiled once per precision: {each}"]
    if layer.nodes and (len(layer.name) > _NAME_LENGTH or not all(node in layer.name for node in layer.nodes)):
        notes.append(f"{'includes' if layer.work == 'compiler' else 'nodes:'} {listed(layer.nodes, 3)}")
    return "\n".join([shortened(layer.name, _NAME_LENGTH), *(" " * 16 + note for note in notes)])


def _bindings(build: LoggedBuild) -> str:
    def one(binding: LoggedBinding) -> str:
        shape = format_dims([None if dim < 0 else dim for dim in binding.shape]) if binding.shape else ""
        return f"{binding.name} {shape}".strip()

    bindings, counts = build.stated.bindings.values(), build.stated.counts
    inputs, outputs = ([one(it) for it in bindings if it.direction == side] for side in ("input", "output"))
    if inputs and outputs:
        return f"{listed(inputs)} -> {listed(outputs)}"
    return f"{counted(counts[0], 'input')}, {counted(counts[1], 'output')}" if counts else listed(inputs)


def _cache(build: LoggedBuild) -> str:
    cache = build.timeline.cache
    counts = {"entries loaded": cache.loaded, "hits": cache.hits, "entries added": cache.added}
    parts = [build.stated.cache_mode, "rejected" if cache.rejected else "", *cached_kernels(cache)]
    return ", ".join(filter(None, [*parts, *(f"{it:,} {name}" for name, it in counts.items() if it is not None)]))
