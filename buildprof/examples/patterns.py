"""Pieces of networks. Each maps a [batch, LENGTH, WIDTH] tensor to another, and takes a size."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import numpy_helper

from .builder import GraphBuilder

LENGTH, WIDTH, HEADS = 64, 64, 4


def transformer(g: GraphBuilder, x: str, layers: int) -> str:
    """Healthy pre-norm layers, as the TorchScript exporter writes them."""
    for layer in range(layers):
        with g.module(f"layer.{layer}"):
            x = _layer(g, x)
    return x


def _layer(g: GraphBuilder, x: str) -> str:
    def literal(data: Any, dtype: type = np.float32) -> str:
        return g("Constant", value=numpy_helper.from_array(np.asarray(data, dtype)))

    def norm(v: str) -> str:
        centred = g("Sub", v, g("ReduceMean", v, axes=[-1]))
        spread = g("Sqrt", g("Add", g("ReduceMean", g("Pow", centred, literal(2)), axes=[-1]), literal(1e-5)))
        scaled = g("Mul", g("Div", centred, spread), g.floats(1 + g.rng.standard_normal(WIDTH) * 0.02))
        return g("Add", scaled, g.weight(WIDTH))

    def view(v: str, *tail: int) -> str:
        lead = [
            g("Unsqueeze", g("Gather", g("Shape", v), literal(at, np.int64)), literal([0], np.int64)) for at in (0, 1)
        ]
        return g("Reshape", v, g("Concat", *lead, literal(tail, np.int64), axis=0))

    with g.module("attention"):
        h = norm(x)
        query, key, values = (
            g("Transpose", view(g.linear(h, WIDTH, WIDTH), HEADS, WIDTH // HEADS), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = g("Softmax", g("Mul", g("MatMul", query, key), literal(0.25)), axis=-1)
        mixed = view(g("Transpose", g("MatMul", weights, values), perm=[0, 2, 1, 3]), WIDTH)
        x = g("Add", x, g.linear(mixed, WIDTH, WIDTH))
    with g.module("mlp"):
        h = g.linear(norm(x), WIDTH, 2 * WIDTH)
        h = g("Mul", g("Mul", h, g("Add", g("Erf", g("Div", h, literal(2**0.5))), literal(1))), literal(0.5))
        return g("Add", x, g.linear(h, 2 * WIDTH, WIDTH))


def gather_add(g: GraphBuilder, x: str, steps: int) -> str:
    """x = x + x[:, neighbours], as in mesh smoothing. Each step nearly doubles the build time."""
    for _ in range(steps):
        x = g("Add", x, g("Gather", x, g.ints(g.rng.permutation(LENGTH)), axis=1))
    return x


def resize_chain(g: GraphBuilder, x: str, rounds: int) -> str:
    """Bicubic resizes, up and down. Each costs the builder about as much as three transformer layers."""
    image = g.reshape(x, 1, 4, 32, 32)
    for extra in range(rounds):
        for side in (40 + extra, 32):
            image = g("Resize", image, "", "", g.ints([1, 4, side, side]), mode="cubic")
    return g.reshape(image, 1, LENGTH, WIDTH)
