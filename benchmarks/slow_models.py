"""Models that build slowly or fail, each with its true cause.

python -m benchmarks.slow_models KIND OUT.onnx [--seed S] [--size N]
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import TensorProto

from buildprof.examples.builder import GraphBuilder, value
from buildprof.examples.patterns import LENGTH, WIDTH, gather_add, resize_chain, transformer


def unbind_stack(g, x, n):
    """cat([parts[i] for i in order]) after split(1)."""
    h, order = g("MatMul", x, g.weight(WIDTH, n)), g.rng.permutation(n)
    parts = g.multi("Split", [h], n, axis=2)
    return g("Add", x, g("MatMul", g("Concat", *(parts[k] for k in order), axis=2), g.weight(n, WIDTH)))


def wide_concat(g, x, n):
    """One Concat of n slices."""
    h = g("MatMul", x, g.weight(WIDTH, n))
    parts = [g("Slice", h, g.ints([k]), g.ints([k + 1]), g.ints([2])) for k in g.rng.permutation(n)]
    return g("Add", x, g("MatMul", g("Concat", *parts, axis=2), g.weight(n, WIDTH)))


def newton(g, x, n):
    """n Newton steps for a square root."""
    a = y = g("Add", g("Abs", x), g.floats(1))
    for _ in range(n):
        y = g("Mul", g("Add", y, g("Div", a, y)), g.floats(0.5))
    return y


def irregular(g, x, n):
    """n steps like newton's, but no two runs of them alike."""
    a = y = g("Add", g("Abs", x), g.floats(1))
    for _ in range(n):
        y = g(str(g.rng.choice(["Add", "Max", "Min", "Mul"])), y, g(str(g.rng.choice(["Div", "Add", "Mul"])), a, y))
        if g.rng.random() < 0.6:
            y = g(str(g.rng.choice(["Sqrt", "Sigmoid", "Tanh"])), y)
    return y


def shuffle_add(g, x, n):
    """n times x = x + channel_shuffle(x), written with Reshape and Transpose."""
    for step in range(n):
        groups = (2, 4, 8)[step % 3]
        mixed = g("Transpose", g.reshape(x, -1, groups, LENGTH // groups, WIDTH), perm=[0, 2, 1, 3])
        x = g("Add", x, g.reshape(mixed, -1, LENGTH, WIDTH))
    return x


def lstm_unrolled(g, x, n):
    """An LSTMCell in a Python loop."""
    wi, wh, b = g.weight(WIDTH, 4 * WIDTH), g.weight(WIDTH, 4 * WIDTH), g.weight(4 * WIDTH)
    h = c = g("ReduceMean", x, axes=[1], keepdims=0)
    outs = []
    for t in range(n):
        z = g("Add", g("Gemm", g("Gather", x, g.ints(t % LENGTH), axis=1), wi, b), g("MatMul", h, wh))
        i, f, u, o = g.multi("Split", [z], 4, axis=1)
        c = g("Add", g("Mul", g("Sigmoid", f), c), g("Mul", g("Sigmoid", i), g("Tanh", u)))
        h = g("Mul", g("Sigmoid", o), g("Tanh", c))
        outs.append(g("Unsqueeze", h, g.ints([1])))
    return g("Add", x, g("ReduceMean", g("Concat", *outs, axis=1), axes=[1]))


def interleaved(g, x, n):
    """gather_add beside a healthy branch, their nodes alternating in the file."""
    side = x
    for _ in range(n):
        x = gather_add(g, x, 1)
        side = g("Tanh", g("MatMul", side, g.weight(WIDTH, WIDTH)))
    return g("Sub", x, side)


def in_branch(g, x, n):
    """gather_add inside an If, between two layers."""
    then = g.subgraph(lambda: [value(g("Tanh", gather_add(g, g.linear(x, WIDTH, WIDTH), n)))])
    otherwise = g.subgraph(lambda: [value(g("Relu", x))])
    return g("If", g("Greater", g("ReduceMax", x, keepdims=0), g.floats(0)), then_branch=then, else_branch=otherwise)


def in_loop(g, x, n):
    """resize_chain inside a Loop."""
    step, going, state = (g.name("t") for _ in range(3))
    body = g.subgraph(
        lambda: [value(g("Identity", going), TensorProto.BOOL, []), value(g("Tanh", resize_chain(g, state, n)))],
        [value(step, TensorProto.INT64, []), value(going, TensorProto.BOOL, []), value(state)],
    )
    return g("Loop", g.ints(3), g.constant(True), x, body=body)


def gather_linear(g, x, n):
    """A decoy: gather_add with a Linear after every step, which is quick."""
    for _ in range(n):
        x = g.linear(gather_add(g, x, 1), WIDTH, WIDTH)
    return x


def topk(g, x, n):
    best, _ = g.multi("TopK", [g.reshape(x, 1, -1), g.ints([n])], 2)
    return g("Add", x, g("ReduceMean", best))


def moe_nonzero(g, x, n):
    """Mixtral-style routing to n experts."""
    h = g.reshape(x, -1, WIDTH)
    route, out = g("ArgMax", g.linear(h, WIDTH, n), axis=1, keepdims=0), h
    for expert in range(n):
        rows = g("Transpose", g("NonZero", g("Equal", route, g.ints(expert))), perm=[1, 0])
        y = g.linear(g("Relu", g.linear(g("GatherND", h, rows), WIDTH, WIDTH)), WIDTH, WIDTH)
        out = g("ScatterND", out, rows, y)
    return g("Reshape", out, g("Shape", x))


def duration_resize(g, x, n):
    """A speech model's length regulator, then a Resize by n of its data-dependent length."""

    def unsqueeze(v, axis):
        return g("Unsqueeze", v, g.ints([axis]))

    lengths = g("Clip", g("Round", g("ReduceSum", g("Sigmoid", x), g.ints([0, 2]), keepdims=0)), g.floats(1))
    durations = g("Cast", lengths, to=TensorProto.INT64)
    ends = g("CumSum", durations, g.ints(0))
    frames = unsqueeze(g("Range", g.ints(0), g("Gather", ends, g.ints(-1)), g.ints(1)), 0)
    begun = g("GreaterOrEqual", frames, unsqueeze(g("Sub", ends, durations), 1))
    inside = g("And", begun, g("Less", frames, unsqueeze(ends, 1)))
    h = g("MatMul", g("Transpose", x, perm=[0, 2, 1]), g("Cast", inside, to=TensorProto.FLOAT))
    return g("Add", x, g("ReduceMean", g("Resize", h, "", g.floats([1, 1, n]), mode="nearest"), keepdims=0))


@dataclass(frozen=True)
class Needle:
    pattern: Callable
    size: int
    blame: tuple[str, ...] = ()  # the op types that must be named; the pattern's other nodes may be
    innocent: tuple[str, ...] = ()  # op types in the pattern that must not be


@dataclass(frozen=True)
class Kind:
    expect: str  # a verdict, or "failed"
    needles: tuple[Needle, ...] = ()
    layers: int = 10
    shape: tuple = (1, LENGTH, WIDTH)


GATHERS = Needle(gather_add, 17, ("Gather", "Add"))
RESIZES = Needle(resize_chain, 18, ("Resize",))
UNBINDING = Needle(unbind_stack, 1024, ("Split", "Concat"))
KINDS = {
    "needle_gather_add": Kind("region", (GATHERS,)),
    "needle_unbind_stack": Kind("region", (UNBINDING,)),
    "needle_resize_chain": Kind("region", (RESIZES,)),
    "needle_newton": Kind("region", (Needle(newton, 256, ("Div", "Add", "Mul")),)),
    "needle_lstm_unrolled": Kind(
        "region", (Needle(lstm_unrolled, 256, ("Gemm", "MatMul", "Split", "Sigmoid", "Mul")),)
    ),
    "needle_wide_concat": Kind("region", (Needle(wide_concat, 1024, ("Concat",)),)),
    "needle_shuffle_add": Kind("region", (Needle(shuffle_add, 18, ("Transpose", "Reshape", "Add")),)),
    "needle_irregular": Kind("region", (Needle(irregular, 400, ("Add", "Div", "Mul", "Max", "Min")),)),
    "needle_interleaved": Kind("region", (Needle(interleaved, 18, ("Gather", "Add"), ("MatMul", "Tanh")),)),
    "needle_in_branch": Kind("region", (Needle(in_branch, 18, ("Gather",)),)),
    "needle_in_loop": Kind("region", (Needle(in_loop, 12, ("Resize",)),)),
    "needle_dynamic": Kind("region", (GATHERS,), layers=6, shape=("batch", LENGTH, WIDTH)),
    "two_gather_resize": Kind("region", (GATHERS, RESIZES)),
    "two_unbind_gather": Kind("region", (UNBINDING, GATHERS)),
    "no_culprit": Kind("spread", layers=80),
    "transformer": Kind("none"),
    "needle_gather_linear": Kind("none", (Needle(gather_linear, 17),)),
    "needle_topk": Kind("failed", (Needle(topk, 4096, ("TopK",)),)),
    "needle_moe_nonzero": Kind("failed", (Needle(moe_nonzero, 4, ("NonZero",)),)),
    "needle_duration_resize": Kind("failed", (Needle(duration_resize, 2, ("CumSum", "Range")),)),
}


@dataclass(frozen=True)
class Truth:
    must: frozenset[str]  # recall is judged on these
    may: frozenset[str]  # and precision on these


def _with_bodies(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_bodies(attribute.g.node)


def make(name, seed=0, size=None, layers=None):
    """The model, with its needles at random depths in a healthy transformer, and the truth about it."""
    kind, g, chooser = KINDS[name], GraphBuilder(seed, anonymous=True), random.Random(seed)
    layers = kind.layers if layers is None else layers
    depths = [chooser.randint(1, layers - 1) for _ in kind.needles]
    x, done, must, may = "x", 0, set(), set()
    for depth, needle in zip(sorted(depths), kind.needles, strict=True):
        x, done = transformer(g, x, depth - done), depth
        first = len(g.nodes)
        x = needle.pattern(g, x, size or needle.size)
        nodes = list(_with_bodies(g.nodes[first:]))
        must |= {node.name for node in nodes if node.op_type in needle.blame}
        may |= {node.name for node in nodes if node.op_type not in needle.innocent}
    return g.model(transformer(g, x, layers - done), kind.shape), Truth(frozenset(must), frozenset(may))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int)
    arguments = parser.parse_args()
    onnx.save(make(arguments.kind, arguments.seed, arguments.size)[0], arguments.out)
