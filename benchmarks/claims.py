"""Tests a report's top finding: a model is built as it is given, and again without the nodes that were blamed.

python -m benchmarks.claims MODEL.onnx RUN DIR RESULT.json LIMIT [FLAG ...]     as benchmarks.wait --confirm runs it

The finding is that of the first build's log. If that names no nodes, it is the one in RUN. Where RUN stopped the user's
build, its figure is a lower bound, and holds if no less is saved.
"""

import sys
from pathlib import Path

from buildprof.bottleneck.from_log import slowest_and_its_like
from buildprof.bottleneck.layer_nodes import with_model_nodes
from buildprof.graph.io.load import load_model
from buildprof.graph.io.weights import save_model
from buildprof.graph.variant import Variant
from buildprof.store.journal import read_run

from .latency import scratch_space
from .running import Run, diagnose
from .timed import save
from .wait_steps import shape_flags

AS_GIVEN = '[[step]]\nname = "as given"\nmodel = "original"\n'
_LEFT_OUT = ("--shapes", "--min-shapes", "--opt-shapes", "--max-shapes", "--budget", "--deadline")


def top_finding(run, model):
    """What it is, its nodes, and its seconds."""
    found = run.report["bottleneck"]
    if not (found and found["costs"]):
        return "none", [], None
    if found["verdict"] != "layers":
        top = found["costs"][0]
        return top["what"] + " (lower bound)" * (top["basis"] == "lower_bound"), top["nodes"], top["seconds"]
    timed = with_model_nodes(read_run(run.folder / "events.jsonl").explained.result.timeline.layers, model)
    layers = slowest_and_its_like(timed, {name: node.op_type for name, node in model.nodes.items()})
    what = f"{len(layers)} layers like {' + '.join(layers[0].nodes)}"
    return what, [node for it in layers for node in it.nodes], sum(it.seconds for it in layers)


def main(path, searched, folder, result, limit, *flags):
    path, folder = Path(path), Path(folder)
    folder.mkdir(exist_ok=True)
    (strategy := folder / "as-given.toml").write_text(AS_GIVEN)
    no_search = ["--strategy", strategy, "--cold", "--deadline", limit]
    whole, model = diagnose(path, folder / "whole", *flags, *no_search, "--budget", 1), load_model(path, hashed=False)
    what, nodes, claimed = top_finding(whole, model)
    if not nodes and Path(searched, "report.json").exists():
        what, nodes, claimed = top_finding(Run(Path(searched)), model)
    if not nodes:
        return save(Path(result), {"what": "none that names nodes"})
    with scratch_space() as scratch:
        variant = Variant(model, read_run(whole.folder / "events.jsonl").start.profiles, scratch)
        rest = variant.subgraph(set(range(len(variant.flow))).difference(variant.positions_of(nodes)))
        save_model(rest.model, smaller := folder / "without.onnx")
    others = [
        it for before, it in zip(("", *flags), flags, strict=False) if it not in _LEFT_OUT and before not in _LEFT_OUT
    ]
    shapes = shape_flags({name: it.points for name, it in rest.profiles[0].items()})
    without = diagnose(smaller, folder / "without", *others, *shapes, *no_search, "--budget", limit)
    return save(Path(result), {"what": what, "claimed": claimed, "saved": whole.build_seconds - without.build_seconds})


if __name__ == "__main__":
    main(*sys.argv[1:])
