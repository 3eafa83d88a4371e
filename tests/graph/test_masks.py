"""A mask of FP32's lowest value, in the pieces of an FP16 build."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from buildprof.examples.builder import GraphBuilder, value
from buildprof.graph.scratch import NotCompared
from buildprof.store.models import ModelStore
from buildprof.transforms.partition import Partition
from buildprof.transforms.share_blocks import ShareBlocks
from tests.graph.blocks import WIDTH, feed_forward, finished, norm

LOWEST, LENGTH, LARGE_SCALE = np.finfo(np.float32).min, 64, 1e6


def scalar(g):
    return g("Mul", g("Sigmoid", "padding"), g.floats(LOWEST))


def table(g):
    return g("Add", g("Sigmoid", "padding"), g.floats(np.triu(np.full((LENGTH, LENGTH), LOWEST), 1)))


def filled(g):
    full = g("ConstantOfShape", g("Shape", "padding"), value=numpy_helper.from_array(np.float32([LOWEST])))
    return g("Mul", g("Sigmoid", "padding"), full)


def masked(make_mask, scale=LARGE_SCALE):
    g = GraphBuilder()
    mask, x = make_mask(g), g("Div", "x", g.floats(scale))
    for _ in range(4):
        h = g("MatMul", norm(g, x), g.weight(WIDTH, WIDTH))
        scores = g("Add", g("MatMul", h, g("Transpose", h, perm=[0, 2, 1])), mask)
        x = feed_forward(g, g("Add", x, g("MatMul", g("Softmax", scores), h)))
    shape = [1, LENGTH, WIDTH]
    return finished(g, [value("x", shape=shape), value("padding", shape=[1, 1, LENGTH])], {"y": (x, shape)})


def extremes(pieces):
    graphs = [onnx.load(piece.build_input.path).graph for piece in pieces]
    tensors = [it for graph in graphs for it in graph.initializer]
    tensors += [it.t for graph in graphs for node in graph.node for it in node.attribute if it.HasField("t")]
    values = np.concatenate([numpy_helper.to_array(it).ravel() for it in tensors])
    return values.min(), values.max()


@pytest.mark.parametrize("make_mask", [scalar, table, filled])
@pytest.mark.parametrize("transform", [ShareBlocks("refit"), Partition((30,))], ids=["shared", "split"])
@pytest.mark.parametrize(("fp16", "least"), [(True, -65504), (False, LOWEST)])
def test_only_a_mask_is_clamped_and_only_for_fp16(variant_of, make_mask, transform, fp16, least):
    variant = variant_of(masked(make_mask))
    variant.scratch = dataclasses.replace(variant.scratch, has_fp16_flag=fp16)
    made = ModelStore(variant, None).materialize((transform,))
    assert extremes(made.pieces) == (least, LARGE_SCALE) and made.verify() is None
    assert extremes([variant.whole()]) == (LOWEST, LARGE_SCALE)


@pytest.mark.parametrize("tables", [True, False])
def test_a_mask_that_all_twins_read_is_handed_on_in_16_bits(variant_of, tables):
    how = ShareBlocks("refit", fp16_between=True, fp16_tables=tables)
    stem, twin, *_ = ModelStore(variant_of(masked(scalar)), None).materialize((how,)).pieces
    assert len(stem.fp16) == 1 + tables and stem.fp16 <= {twin.tensors[name] for name in twin.fp16}


def biased(bias_of):
    def make_mask(g):
        return bias_of(g, g("Abs", g("Mul", "padding", g.floats(60_000))))

    return masked(make_mask, 1)


@pytest.mark.parametrize(
    "bias_of",
    [
        lambda g, seconds: g("Neg", g("Div", seconds, g.floats(86_400))),
        lambda g, seconds: g("Div", g("Mul", seconds, g.floats(50_000)), g.floats(-2e9)),
        lambda g, seconds: g("Mul", g("Add", g("Mul", seconds, seconds), g.floats(-1.7e9)), g.floats(1e-9)),
        lambda g, seconds: g("Mul", g("Div", g("Div", seconds, g.floats(60_000)), g.floats(60_000)), g.floats(-86_400)),
    ],
)
@pytest.mark.parametrize("transform", [ShareBlocks("refit"), Partition((30,))], ids=["shared", "split"])
def test_a_large_quantity_before_a_softmax_is_no_mask(variant_of, bias_of, transform):
    variant = variant_of(biased(bias_of))
    exact = ModelStore(variant, None).materialize((transform,))
    variant.scratch = dataclasses.replace(variant.scratch, has_fp16_flag=True)
    made = ModelStore(variant, None).materialize((transform,))
    assert [it.model.proto for it in made.pieces] == [it.model.proto for it in exact.pieces] and made.verify() is None


@pytest.mark.parametrize("transform", [ShareBlocks("refit"), Partition((30,))], ids=["shared", "split"])
def test_pieces_whose_clamped_mask_changes_a_result_are_left_for_a_run_to_judge(variant_of, transform):
    def hiding_all(g):
        return g("Where", g("Less", "padding", g.floats(2)), g.floats(LOWEST), g.floats(0))

    variant = variant_of(masked(hiding_all, 1))
    variant.scratch = dataclasses.replace(variant.scratch, has_fp16_flag=True)
    with pytest.raises(NotCompared, match="masks in FP16's range"):
        ModelStore(variant, None).materialize((transform,)).verify()
