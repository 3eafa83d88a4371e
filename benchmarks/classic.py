"""Any ONNX file on classic TensorRT: a plain Polygraphy build beside diagnose, both from a cold timing cache.

python -m benchmarks.classic MODEL.onnx --out DIR --fp16 [--builder-python PYTHON]

It needs a GPU, and Polygraphy in the builder's Python. Builds that DIR already holds are not repeated, so a second
run only times the engines again.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgspec

import buildprof
from buildprof.builder.workers import BuilderChoice, Workers
from buildprof.engines.accuracy import tolerance_for
from buildprof.engines.cases import sample_points, sampled_case
from buildprof.engines.proving import Timing, prove
from buildprof.graph.loading import load_model
from buildprof.graph.profiles import complete_profiles
from buildprof.graph.workshop import Workshop
from buildprof.processes.helper import Helper
from buildprof.records.shapes import parse_profiles
from buildprof.records.units import parse_size

from .running import header, row


def plain_build(arguments, settings, profile):
    """The build's seconds, those from the start of its process, and whether it ended."""
    saved = arguments.out / "plain.json"
    if not saved.exists():
        options = {name: getattr(settings, name) for name in ("fp16", "tf32", "workspace_bytes")}
        constraints = None if settings.precision_constraints == "none" else settings.precision_constraints
        options |= {"precision_constraints": constraints, "shapes": msgspec.to_builtins(profile)}
        script, engine = Path(__file__).with_name("polygraphy_build.py"), arguments.out / "plain.engine"
        command, began = [arguments.builder_python, script, arguments.model, engine, json.dumps(options)], time.time()
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=arguments.limit, check=True)
            seconds = float(done.stdout.split()[-1])
        except subprocess.TimeoutExpired:
            seconds = arguments.limit
        saved.write_text(json.dumps([seconds, time.time() - began, engine.exists()]))
    return json.loads(saved.read_text())


def finished(folder, job):
    if not (folder / "report.json").exists():
        job()
    return buildprof.Result(folder, json.loads((folder / "report.json").read_text(encoding="utf-8")))


def delivered_at(folder):
    """Of the engine that the run ended with, which is the one that is timed."""
    events = map(json.loads, (folder / "events.jsonl").read_text(encoding="utf-8").splitlines())
    return max(event["at"] for event in events if event["event"] == "delivered")


def checks(arguments, model, profiles, settings, engines):
    """Every engine on the same inputs, in turn: the middle of five rounds, and one round as a CUDA graph."""
    choice = BuilderChoice("tensorrt", arguments.builder_python)
    with closing(Workers(choice)) as workers, closing(Helper(None)) as helper, tempfile.TemporaryDirectory() as scratch:
        workshop = Workshop(Path(scratch), helper, math.inf)
        cases = [sampled_case(model, point, workshop, math.inf) for point in sample_points(profiles)]
        print(workers.builder(math.inf), end="\n\n")
        ask, tolerance = workers.take().result().ask, tolerance_for(settings, model)

        def timed(rounds, *, cuda_graph):
            timing = Timing(300, cuda_graph)
            results = [
                [plans and prove(ask, "", plans, model, cases, tolerance, timing) for plans in engines]
                for _ in range(rounds)
            ]
            return [
                it[0] and sorted(it, key=lambda it: it.latency_ms)[rounds // 2] for it in zip(*results, strict=True)
            ]

        return timed(5, cuda_graph=False), timed(1, cuda_graph=True)


def latency(check, baseline):
    if not check:
        return "killed"
    if "without a CUDA graph" in check.note:
        return "cannot be captured"
    return f"{check.latency_ms:.2f}" + (f" ({check.latency_ms / baseline.latency_ms:.2f}x)" if baseline else "")


def main(arguments):
    workspace = arguments.workspace and parse_size(arguments.workspace, "--workspace")
    settings = buildprof.Settings(
        fp16=arguments.fp16, tf32=arguments.tf32, precision_constraints=arguments.constraints, workspace_bytes=workspace
    )
    model = load_model(arguments.model)
    profiles, _ = complete_profiles(model, parse_profiles(arguments.shapes, None, None, None))
    arguments.out.mkdir(parents=True, exist_ok=True)
    plain, plain_wall, ended = plain_build(arguments, settings, profiles[0])

    run, again = arguments.out / "diagnose", arguments.out / "recipe"
    shared = {"builder_python": arguments.builder_python, "cold": True, "progress": True}
    limits = {"budget": plain / 3, "deadline": arguments.deadline, "first": arguments.first}
    asked = {"shapes": arguments.shapes, "settings": settings, "builder": "tensorrt", **limits, **shared}
    found = finished(run, lambda: buildprof.diagnose(arguments.model, out=run, **asked))
    if not found.engines:
        sys.exit(f"diagnose found no engine: see {run / 'report.html'}")
    # A time that owes nothing to the cache is a cold time already.
    warm = found.report["result"]["warm_timing_cache"]
    runs = [found, finished(again, lambda: buildprof.build(run, out=again, **shared))] if warm else [found]

    plans = [[arguments.out / "plain.engine"] * ended, *(it.engines for it in runs)]
    timed, graphed = checks(arguments, model, profiles, settings, plans)
    builds = [plain, *(it.report["result"]["build_seconds"] for it in runs)]
    names = ("plain Polygraphy", f"diagnose: {found.report['result']['step']}", "its recipe, cold")
    header("", "build s", "times faster", "engine at s", "latency ms", "as a CUDA graph", "output error")
    ready = [plain_wall, *(delivered_at(it.folder) for it in runs)]
    for name, seconds, at, check, graph in zip(names, builds, ready, timed, graphed, strict=False):
        measured = (latency(check, timed[0]), latency(graph, graphed[0]), check.error if check else "")
        row(name, f"{seconds:.1f}", f"{plain / seconds:.1f}", f"{at:.0f}", *measured)
    if (mapped := found.report["bottleneck"].get("mapped_share")) is not None:
        print(f"\n{mapped:.1%} of the profiled tactic time is mapped to ONNX nodes.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--builder-python", default=sys.executable)
    parser.add_argument("--shapes")
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--no-tf32", dest="tf32", action="store_false")
    parser.add_argument("--precision-constraints", dest="constraints", default="none")
    parser.add_argument("--workspace")
    parser.add_argument("--limit", type=float, default=3600, help="seconds after which the plain build is killed")
    parser.add_argument("--deadline", help="for diagnose")
    parser.add_argument("--first", action="store_true", help="for diagnose")
    main(parser.parse_args())
