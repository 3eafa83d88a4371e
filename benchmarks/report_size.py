"""The size of the report on a 50,000-node model, and the time that Chromium takes to open it.

    python -m benchmarks.report_size [--nodes N] [--keep DIR]

No builder takes such a model in a benchmark's time, so the model and its outline are real and the trials are made up:
more of them, with more layers and longer names, than fit in the report.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import onnx
from playwright.sync_api import sync_playwright

from buildprof.api.report import write_reports
from buildprof.examples.builder import GraphBuilder
from buildprof.examples.patterns import LENGTH, WIDTH, transformer
from buildprof.graph.io.load import load_model
from buildprof.graph.summary.outline import outline_of
from buildprof.schema import events
from buildprof.schema.findings import Bottleneck, OpCost
from buildprof.schema.timeline import LayerTime, MemorySample, Phase, Stretch, Timeline
from buildprof.schema.trials import TrialResult
from buildprof.store.journal import read_run

from .running import header, row

MOST_BYTES, MOST_SECONDS = 5_000_000, 2.0
SMALL_RUN = Path(__file__).parents[1] / "reports/mesh/events.jsonl"
BUILDS, PROBES, LAYERS, NODES_IN_A_LAYER = 12, 200, 2000, 8
BLOCKS_IN_A_STAGE = 5


def model_of(nodes, *, anonymous):
    g, x, stage = GraphBuilder(anonymous=anonymous), "x", 0
    while sum(node.op_type != "Constant" for node in g.nodes) < nodes:
        stage += 1
        with g.module("stage_" + str(stage).translate(str.maketrans("0123456789", "abcdefghij"))):  # no two fold
            x = transformer(g, x, BLOCKS_IN_A_STAGE)
    return g.model(x, [1, LENGTH, WIDTH])


def timeline_of(names):
    groups = [tuple(names[at : at + NODES_IN_A_LAYER]) for at in range(0, len(names), NODES_IN_A_LAYER)][:LAYERS]
    layers = [LayerTime(" + ".join(it), "convolution", 1.0, 3, True, 40, 6, it) for it in groups]
    return Timeline(
        phases=(
            Phase("Building engine", 0, 0, len(layers), True),
            *(Phase(f"Phase {at}", 1, at, 1, True) for at in range(len(layers))),
        ),
        layers=tuple(layers),
        work={"convolution": len(layers)},
        stretches=tuple(Stretch(it.name, it.work, at, 1) for at, it in enumerate(layers[:150])),
        memory=tuple(MemorySample(at * len(layers) / 100, (at + 1) << 24, (at + 1) << 22) for at in range(100)),
    )


def record_of(model, bottleneck, outline):
    start = read_run(SMALL_RUN).start
    summary = msgspec.structs.replace(start.model, name="large.onnx", nodes=model.size)
    yield msgspec.structs.replace(start, model=summary)
    timeline = timeline_of(list(model.nodes))
    for number in range(1, BUILDS + PROBES + 1):
        role, detail = ("whole", timeline) if number <= BUILDS else ("probe", Timeline())
        at, seconds = min(number - 1, BUILDS) * LAYERS + number, max(1, len(detail.layers))
        yield events.TrialStarted(number, f"{role} {number}", role, "", None, model.size, start.settings, at=at)
        yield events.TrialFinished(TrialResult(number, "timeout", seconds, timeline=detail), at=at + seconds)
    yield from (events.Blamed(bottleneck), events.Outlined(outline), events.RunFinished("over_budget"))


def timed(work, *arguments):
    began = time.perf_counter()
    return work(*arguments), time.perf_counter() - began


def seconds_to_open(browser, folder):
    """From navigation to the first frame after the script has run; the median of three."""
    times = []
    for _ in range(3):
        page = browser.new_page()
        page.goto((folder / "report.html").as_uri())
        painted = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
        times.append(page.evaluate(painted) / 1000)
        page.close()
    return statistics.median(times)


def measure(browser, folder, nodes, small_seconds, *, anonymous):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model_of(nodes, anonymous=anonymous), folder / "large.onnx")
    model, loading = timed(load_model, folder / "large.onnx")
    names = list(model.nodes)
    seconds = {name: 1 / rank for rank, name in enumerate(names, 1)}
    culprit = tuple(names[nodes // 2 : nodes // 2 + nodes // 10])
    ops = (OpCost("MatMul", nodes, sum(seconds.values()), "measured"),)
    bottleneck = Bottleneck("region", culprit, ops=ops, trial=1, node_seconds=seconds)
    outline, outlining = timed(outline_of, model, bottleneck, seconds, "log")
    (folder / "events.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(record_of(model, bottleneck, outline)))
    _, drawing = timed(write_reports, folder)
    size, opening = (folder / "report.html").stat().st_size, seconds_to_open(browser, folder)
    met = size < MOST_BYTES and opening < MOST_SECONDS
    row(
        f"{model.size:,}, {'anonymous' if anonymous else 'in modules'}",
        f"{outlining:.1f} ({outlining / loading:.1f}x loading it)",
        f"{drawing:.1f}",
        f"{size / 1e6:.1f}",
        f"{opening:.2f} ({opening / small_seconds:.1f}x reports/mesh)",
        "met" if met else "MISSED",
    )
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=50_000)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave the reports")
    options = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        sys.exit("This needs chromium on PATH.")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        root = (options.keep or Path(scratch)).absolute()
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        shutil.copy(SMALL_RUN, scratch)
        small = seconds_to_open(browser, write_reports(Path(scratch)).folder)
        header("nodes", "outlining, s", "drawing, s", "report.html, MB", "opening, s", "under 5 MB and 2 s")
        kinds = {"modules": False, "anonymous": True}
        met = [measure(browser, root / name, options.nodes, small, anonymous=it) for name, it in kinds.items()]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
