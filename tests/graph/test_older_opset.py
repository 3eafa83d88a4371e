"""Opset 18's reductions, for a parser that ignores their axes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.support import noise, parse, run_chain

MODEL = """g (float[2, 4, 6] x) => (float[2, 2, 1] y) <int64[1] last = {{-1}}, int64[6] pads = {{0, 0, 1, 0, 0, 1}}> {{
    a, b = Split <axis = 1, num_outputs = 2> (x)
    mean = ReduceMean <noop_with_empty_axes = 0> (a, last)
    padded = Pad(b, pads)
    other = {}
    top = ReduceMax(other, last)
    y = Add(mean, top)
}}"""


def built(variant_of, proto):
    variant = variant_of(proto)
    variant.scratch = replace(variant.scratch, builder_misreads_new_opsets=True)
    return onnx.load(variant.whole().build_input.path)


@pytest.mark.parametrize("opset", [18, 21])
def test_axes_become_attributes_of_a_valid_model_that_computes_the_same(variant_of, opset):
    proto, feeds = parse(MODEL.format("Relu(padded)"), opset), {"x": noise(2, 4, 6)}
    onnx.checker.check_model(lowered := built(variant_of, proto), full_check=True)
    assert [len(it.input) for it in lowered.graph.node if it.op_type.startswith("Reduce")] == [1, 1]
    np.testing.assert_array_equal(run_chain([lowered], feeds)["y"], run_chain([proto], feeds)["y"])


@pytest.mark.parametrize("node", ["Mish(padded)", "Pad(b, pads, , last)"])
def test_a_model_with_no_older_form_is_left_as_it_is(variant_of, node):
    assert built(variant_of, parse(MODEL.format(node), 18)).opset_import[0].version == 18


@pytest.mark.parametrize("part", ["start = 1", "end = -1", "start = -2, end = 2"])
def test_part_of_a_shape_is_sliced_from_the_whole(variant_of, part):
    proto, feeds = parse(f"g (float[2, 4, 6] x) => (int64[n] y) {{ y = Shape <{part}> (x) }}"), {"x": noise(2, 4, 6)}
    lowered = built(variant_of, proto)
    assert [(it.op_type, len(it.attribute)) for it in lowered.graph.node] == [("Shape", 0), ("Slice", 0)]
    np.testing.assert_array_equal(run_chain([lowered], feeds)["y"], run_chain([proto], feeds)["y"])
