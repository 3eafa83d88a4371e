"""Writes a model without the nodes that a report blames most, for benchmarks.wait --confirm to build.

python -m benchmarks.claims MODEL.onnx RUN WITHOUT.onnx CLAIM.json

CLAIM.json gets the finding, its seconds, and the shapes that WITHOUT.onnx takes.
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
from .running import Run
from .timed import save


def top_finding(run, record, model):
    """What it is, its nodes, its seconds, and whether those are only a lower bound."""
    found = run.report["bottleneck"]
    if not (found and found["costs"]):
        return "none", [], None, False
    if found["verdict"] != "layers":
        top = found["costs"][0]
        return top["what"], top["nodes"], top["seconds"], top["basis"] == "lower_bound"
    result = record.explained.result
    timed = with_model_nodes(result.timeline.layers, model)
    layers = slowest_and_its_like(timed, {name: node.op_type for name, node in model.nodes.items()})
    what = f"{len(layers)} layers like {' + '.join(layers[0].nodes)}"
    return what, [node for it in layers for node in it.nodes], sum(it.seconds for it in layers), result.cut_short


def main(path, folder, without, claim):
    model = load_model(Path(path), hashed=False)
    record = read_run(Path(folder, "events.jsonl"))
    what, nodes, claimed, is_a_bound = top_finding(Run(Path(folder)), record, model)
    if not nodes:
        return save(Path(claim), {"what": "none that names nodes"})
    with scratch_space() as scratch:
        variant = Variant(model, record.start.profiles, scratch)
        rest = variant.subgraph(set(range(len(variant.flow))).difference(variant.positions_of(nodes)))
        save_model(rest.model, Path(without))
    shapes = {name: dict(zip(("min", "opt", "max"), it.points, strict=True)) for name, it in rest.profiles[0].items()}
    return save(Path(claim), {"what": what, "claimed": claimed, "is_a_bound": is_a_bound, "shapes": shapes})


if __name__ == "__main__":
    main(*sys.argv[1:])
