"""Whether diagnose names what is costly in every block, and whether its ranges hold the truth. On TensorRT-RTX.

python -m benchmarks.block_costs [KIND ...]

Each model is built plainly to its end, and then diagnosed with a quarter of that time as its budget, and --locate.
"""

import sys
import tempfile
from pathlib import Path

import onnx

from buildprof.examples.builder import GraphBuilder
from buildprof.examples.patterns import LENGTH, WIDTH, gather_add, resize_chain, transformer

from .plain import time_plain_build
from .running import diagnose, header, row
from .slow_models import newton, shuffle_add, unbind_stack, wide_concat

# Each construct is sized to cost about three times a plain block. Then the depths of its models.
CONSTRUCTS = {
    "plain": (None, 0, (16, 20, 24, 24, 24, 24, 24, 28, 32, 40, 48, 56)),
    "dynamic": (None, 0, (12, 16, 20, 24, 28)),
    "gather_add": (gather_add, 13, (12, 16)),
    "resize": (resize_chain, 1, (8, 12)),
    "newton": (newton, 15, (8, 14)),
    "shuffle_add": (shuffle_add, 13, (8, 14)),
    "unbind_stack": (unbind_stack, 96, (8, 12)),
    "wide_concat": (wide_concat, 96, (8, 12)),
}


def model_with(construct, size, layers, shape=(1, LENGTH, WIDTH)):
    """Its nodes have no telling names."""
    g, x, planted = GraphBuilder(anonymous=True), "x", set()
    for _ in range(layers):
        x, first = transformer(g, x, 1), len(g.nodes)
        x = construct(g, x, size) if construct else x
        planted.update(node.name for node in g.nodes[first:])
    return g.model(x, shape), planted


def judged(kind, layers, folder, times):
    construct, size, _ = CONSTRUCTS[kind]
    shape = ("batch", "length", WIDTH) if kind == "dynamic" else (1, LENGTH, WIDTH)
    proto, planted = model_with(construct, size, layers, shape)
    onnx.save(proto, path := folder / "model.onnx")
    times[kind, layers] = truth = times.get((kind, layers)) or time_plain_build(path, 120)[0]
    found = diagnose(path, folder / "run", "--budget", truth / 4, "--jobs", 2, "--locate").report["bottleneck"]
    top = found["costs"][0] if found["costs"] else {"what": "nothing", "nodes": []}
    is_first = len(planted.intersection(top["nodes"])) > len(top["nodes"]) / 2
    holds = found["low"] <= truth <= found["high"] if found["low"] is not None else None
    figures = (*found["costs"], *found["regions"])
    bounds = [it["seconds"] if it["basis"] == "lower_bound" else it["low"] or 0 for it in figures]
    stated = f"{found['low']} to {found['high']}" if found["low"] is not None else f"over {max(bounds, default=0)}"
    row(
        kind,
        layers,
        top["what"][:60],
        is_first if planted else "",
        f"{truth:.1f}",
        stated,
        "" if holds is None else holds,
    )
    return is_first if planted else None, holds, max(bounds, default=0) <= truth


if __name__ == "__main__":
    header("construct", "blocks", "ranked first", "is the construct", "plain s", "stated s", "holds it")
    with tempfile.TemporaryDirectory() as name:
        times = {}
        rows = [
            judged(kind, it, Path(name), times) for kind in sys.argv[1:] or CONSTRUCTS for it in CONSTRUCTS[kind][2]
        ]
    for what, column in zip(("constructs first", "ranges hold", "bounds hold"), zip(*rows, strict=True), strict=True):
        print(f"{what}: {column.count(True)} of {len(column) - column.count(None)}")
