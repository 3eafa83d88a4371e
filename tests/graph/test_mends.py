"""Each mend against onnxruntime, over its op's attributes and shapes."""

import functools
import math
from pathlib import Path

import hypothesis
import numpy as np
import onnxruntime
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from onnx import TensorProto as T
from onnx import helper

from benchmarks.refused_models import choose, drop_if_one, rank_is
from benchmarks.small_net import Net
from buildprof.graph.mends import draft, large_topk
from buildprof.graph.mends.apply import mended
from buildprof.graph.model import Model
from buildprof.graph.walk import all_nodes
from buildprof.schema.shapes import ShapeRange

one_of, flag = st.sampled_from, st.integers(0, 1)
ORT = {"domain": "com.microsoft"}


def given(*strategies):
    return lambda test: hypothesis.settings(max_examples=20)(hypothesis.given(*strategies)(test))


def shapes(low, high, most=4):
    return st.lists(st.integers(1, most), min_size=low, max_size=high)


class Case(Net):
    def __init__(self, opset=18):
        super().__init__()
        self.opset, self.feeds, self.profile = opset, {}, {}

    def fed(self, array, varying=()):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array = array.astype(np.float32) if array.dtype == np.float64 else array
        dims = [f"n{at}" if at in varying else it for at, it in enumerate(array.shape)]
        low, high = (tuple(it if isinstance(it, int) else end for it in dims) for end in (1, 20))
        self.profile[name] = ShapeRange(low, array.shape, high)
        return self.input(name, dims, helper.np_dtype_to_tensor_dtype(array.dtype))

    def noise(self, *shape, varying=()):
        return self.fed(self.random.standard_normal(shape), varying)

    def proto(self, outputs):
        graph = helper.make_graph(
            self.nodes, "g", self.inputs, map(helper.make_empty_tensor_value_info, outputs), self.weights
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def run(self, proto):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.intra_op_num_threads = (
            onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
            1,
        )
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, self.feeds)

    def mend(self, *outputs, refused=()):
        return mended(Model(self.proto(outputs), {}, Path(), "", {}), [self.profile], refused)

    def check(self, *outputs, gone=(), refused=(), expected=None, error=2e-4):
        result = self.mend(*outputs, refused=refused)
        assert result.replaced and not result.declined
        assert not {it.op_type for it in all_nodes(result.model.proto.graph)} & set(gone)
        for new, old in zip(self.run(result.model.proto), expected or self.run(self.proto(outputs)), strict=True):
            assert (new.shape, new.dtype) == (old.shape, old.dtype)
            np.testing.assert_allclose(new, old, atol=error, rtol=error * (old.dtype.kind == "f"))
        return result.model.proto


@given(
    st.lists(
        one_of(["Add", "Sub", "Mul", "Div", "Max", "Concat", "Transpose", "Where", "Cast"]), min_size=1, max_size=4
    )
)
def test_uint8_keeps_its_wraparound(ops):
    c = Case()
    x = c.fed(c.random.integers(0, 256, (3, 3)).astype(np.uint8))
    for op in ops:
        other = c.const(c.random.integers(1, 256, (3, 3)), np.uint8)
        if op == "Cast":
            x = c.op("Cast", c.op("Mul", c.op("Cast", x, to=T.INT64), c.ints(-77)), to=T.UINT8)
        elif op == "Concat":
            x = c.op("Split", c.op("Concat", other, x, axis=0), num_outputs=2, outputs=2)[1]
        elif op == "Where":
            x = c.op("Where", c.op("Less", x, other), x, other)
        else:
            x = c.op(op, x) if op == "Transpose" else c.op(op, x, other)
    proto = c.check(x)
    assert {it.op_type for it in proto.graph.node if "x0" in it.input or x in it.output} == {"Cast"}
    assert sum(it.op_type == "Cast" and it.attribute[0].i == T.UINT8 for it in proto.graph.node) == 1


@given(
    one_of(["Add", "Mul", "Max", "Less", "Equal"]), one_of([("i4", "i8"), ("f2", "f4")]), st.booleans(), st.booleans()
)
def test_mixed_types_lose_no_value(op, types, swapped, constant):
    c = Case()
    narrow, wide = (
        np.array([3, -2, 7], types[0]),
        np.array([2**40 + 1 if types[1] == "i8" else 1e6 + 1, 5, 7], types[1]),
    )
    names, step = [c.fed(narrow), c.const(wide) if constant else c.fed(wide)], -1 if swapped else 1
    function = {"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Less": np.less, "Equal": np.equal}[op]
    c.check(c.op(op, *names[::step]), expected=[function(*[narrow, wide][::step])], error=0)


def test_a_stray_cast_does_not_widen_the_rest_and_an_int32_shape_is_widened():
    c = Case()
    x = c.fed(half := np.ones((2, 2), np.float16))
    y = c.op("Reshape", c.op("Add", c.op("Cast", x, to=T.FLOAT), x), c.const([4], np.int32))
    c.check(y, gone=["Cast"], expected=[2 * half.ravel()])


@given(one_of(["Add", "Mul", "Pow", "MatMul"]), shapes(2, 3))
def test_doubles_become_floats(op, shape):
    c = Case()
    x = c.op("Cast", c.op("Abs", c.noise(*shape)), to=T.DOUBLE)
    y = c.op("Cast", c.op(op, x, c.const(c.random.random(shape[-1]), np.float64)), to=T.FLOAT)
    assert T.DOUBLE not in {it.data_type for it in c.check(y).graph.initializer}


@given(shapes(3, 3, 2), st.integers(1, 2), st.integers(2, 3))
def test_nested_ifs_that_the_shapes_decide(shape, axis, rank):
    c = Case()
    x = c.noise(*shape, varying=[0, 1, 2])
    c.profile[x] = ShapeRange((1, *shape[1:]), tuple(shape), (20, *shape[1:]))  # only the profile fixes them
    x = drop_if_one(c, x, axis, "drop")

    def inner(b):
        return choose(b, rank_is(b, x, 2), "inner", lambda b: b.op("Neg", x), lambda b: b.op("Mul", x, b.real(3)))

    c.check(choose(c, rank_is(c, x, rank), "outer", inner, lambda b: b.op("Tanh", x)), gone=["If"])


def test_an_if_that_differs_between_the_shapes_stays():
    c = Case()
    result = c.mend(drop_if_one(c, c.noise(1, 3, varying=[0]), 0, "drop"))
    assert not result.replaced and "differs between your shapes" in "".join(result.declined.values())


@given(
    shapes(1, 3),
    st.data(),
    one_of(["add", "mul", "min", "max", "none"]),
    one_of(["f4", "i8"]),
    one_of(["nd", "elements", "line"]),
)
def test_scatters(shape, data, reduction, dtype, form):
    c = Case()
    x, count = c.fed((c.random.standard_normal(shape) * 3).astype(dtype)), 1 if reduction == "none" else 5
    if form == "nd":
        depth = data.draw(st.integers(1, len(shape)))
        at = c.fed(c.random.integers(-np.array(shape[:depth]), shape[:depth], (count, 1, depth)))
        op, sizes, more = "ScatterND", [count, 1, *shape[depth:]], {}
    else:
        axis = data.draw(st.integers(-len(shape), len(shape) - 1))
        op, sizes, more = "ScatterElements", [data.draw(st.integers(1, it)) for it in shape], {"axis": axis}
        sizes[axis] = count
        line = [count if at == axis % len(shape) else 1 for at in range(len(shape))]
        at = c.fed(c.random.integers(-shape[axis], shape[axis], line if form == "line" else sizes))
        at = c.op("Expand", at, c.ints(sizes)) if form == "line" else at
    y = c.op(op, x, at, c.fed((c.random.standard_normal(sizes) * 3).astype(dtype)), reduction=reduction, **more)
    assert not c.mend(y).replaced
    c.check(y, refused=[op], gone=[op] * (reduction != "none"))


@pytest.mark.parametrize("reduction", ["add", "max"])
def test_a_large_sum_is_a_matmul_and_another_reduction_is_declined(reduction, monkeypatch):
    monkeypatch.setattr(draft, "MOST_VALUES_IN_A_TABLE", 100)
    c = Case()
    at = c.fed(c.random.integers(0, 4, (9, 1)))
    y = c.op("ScatterND", c.noise(4, 8), at, c.noise(9, 8), reduction=reduction)
    if reduction == "add":
        assert "MatMul" in {it.op_type for it in c.check(y, refused=["ScatterND"]).graph.node}
    else:
        assert "would hold 288 values, and the limit is 100" in "".join(
            c.mend(y, refused=["ScatterND"]).declined.values()
        )


@given(shapes(1, 3), st.integers(1, 3), one_of(["divide", "scalar", "as torch", "in turn"]), st.booleans())
def test_masked_assignment(shape, depth, form, varies):
    c, depth = Case(), min(depth, len(shape)) if form in ("divide", "scalar") else len(shape)
    x, w = c.noise(*shape, varying=[0] * varies), c.noise(*shape[:depth], varying=[0] * varies)

    def places():
        mask = c.op("Greater", w, c.real(0))
        return c.op("Transpose", c.op("NonZero", c.op("Expand", mask, c.op("Shape", w))), perm=[1, 0])

    at = places()
    count = c.op("Shape", at, end=1)
    if form == "scalar":
        new = c.op("Expand", c.real(7), c.op("Concat", count, c.ints(shape[depth:]), axis=0))
    elif form == "in turn":
        new = c.op("Slice", c.noise(math.prod(shape)), c.ints([0]), count)
    else:
        new = c.op("Div", c.op("GatherND", x, places()), c.op("Exp", c.op("GatherND", c.op("Neg", x), at)))
        new = c.op("Slice", c.op("Reshape", new, c.ints([-1])), c.ints([0]), count) if form == "as torch" else new
    c.check(c.op("ScatterND", x, at, new), gone=["NonZero"])


@given(st.integers(-2, 1), flag, one_of(["f4", "i4"]), st.integers(4, 11))
def test_topk_in_turns(axis, largest, dtype, k):
    c = Case()
    scores = c.random.integers(-4, 4, (11, 12)).astype(dtype)  # with ties
    if dtype == "f4":
        scores[scores == 0] = -np.inf if largest else np.inf
    outputs = c.op("TopK", c.fed(scores), c.ints([k]), axis=axis, largest=largest, outputs=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_topk, "MOST_IN_A_TURN", 3)
        assert sum(it.op_type == "TopK" for it in c.check(*outputs).graph.node) == math.ceil(k / 3)


@given(st.lists(st.tuples(*[st.integers(1, 3)] * 4, st.integers(0, 2), st.integers(0, 2)), min_size=2, max_size=3))
def test_col2im(axes):
    c = Case()
    block, dilations, strides, steps, before, after = map(np.array, zip(*axes, strict=True))
    dilations **= len(axes) == 2  # onnxruntime mixes up the channels of a dilated volume
    image = (steps - 1) * strides + dilations * (block - 1) + 1 - before - after
    assume((image > 0).all())
    settings = {
        "dilations": dilations.tolist(),
        "strides": strides.tolist(),
        "pads": [*before.tolist(), *after.tolist()],
    }
    x = c.noise(2, 2 * int(block.prod()), int(steps.prod()), varying=[0])
    c.check(c.op("Col2Im", x, c.ints(image), c.ints(block), **settings), gone=["Col2Im"])


@given(
    st.lists(st.integers(2, 14), min_size=4, max_size=4),
    one_of(["linear", "cubic"]),
    one_of(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"]),
    flag,
    one_of(["scales", "stretch", "not_larger", "not_smaller"]),
)
def test_antialiased_resize(sizes, mode, coordinates, outside, how):
    c = Case(19)
    x = c.noise(2, 3, *sizes[:2], varying=[0])
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "exclude_outside": outside, "antialias": 1}
    if how == "scales":
        y = c.op("Resize", x, "", c.real([1, 1, (sizes[2] + 0.3) / sizes[0], (sizes[3] + 0.3) / sizes[1]]), **settings)
    else:
        y = c.op("Resize", x, "", "", c.ints(sizes[2:]), axes=[2, 3], keep_aspect_ratio_policy=how, **settings)
    (expected,) = c.run(c.proto([y]))
    assume(min(expected.shape) > 1 and all(np.not_equal(expected.shape[2:], sizes[:2])))
    c.check(y, gone=["Resize"])


@given(shapes(2, 3, 7), st.integers(1, 2), one_of([17, 20]), flag, flag, st.none() | st.integers(2, 9), st.data())
def test_dft(shape, parts, opset, inverse, onesided, length, data):
    c, axis = Case(opset), data.draw(st.integers(1, len(shape) - 1))
    assume(not onesided or (parts == 1 + inverse and shape[axis] > 1))
    x, length = c.noise(*shape, parts, varying=[0]), c.ints(length) if length else ""
    inputs, more = ([x, length, c.ints(axis - len(shape) - 1)], {}) if opset == 20 else ([x, length], {"axis": axis})
    c.check(c.op("DFT", *inputs, inverse=inverse, onesided=onesided, **more), gone=["DFT"])


@given(st.integers(2, 9), st.integers(1, 5), flag, one_of(["none", "constant", "input"]))
def test_stft(length, step, onesided, window):
    c = Case()
    x = c.noise(2, 19, 1, varying=[0])
    window = {"none": lambda _: "", "constant": c.weight, "input": c.noise}[window](length)
    c.check(c.op("STFT", x, c.ints(step), window, c.ints(length), onesided=onesided), gone=["STFT"])


@given(shapes(3, 3), one_of(["linear", "nearest"]), one_of(["zeros", "border", "reflection"]), flag)
def test_grid_sample_5d(shape, mode, padding, corners):
    c = Case(20)
    x, grid = c.noise(2, 3, *(it + 1 for it in shape), varying=[0]), c.noise(2, 2, 3, 4, 3, varying=[0])
    y = c.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=corners)
    c.check(y, refused=["GridSample"], gone=["GridSample"])


@given(st.integers(-2, 1), one_of([None, 2, 4, [1, 2, 3]]), flag, st.integers(-2, 1), flag, st.booleans())
def test_sequences(axis, split, keepdims, at, new_axis, varies):
    c = Case()
    x = c.noise(6, 6, varying=[0, 1] * (varies and at >= 0))
    parts = c.op(
        "SplitToSequence", x, *([c.ints(split)] if split else []), axis=axis, keepdims=keepdims or int(bool(split))
    )
    item = c.op("SequenceAt", parts, c.ints(at))
    grown = c.op("SequenceInsert", c.op("SequenceConstruct", item, c.op("Neg", item)), c.op("Exp", item), c.ints(at))
    joined = c.op("ConcatFromSequence", c.op("SequenceErase", grown), axis=-1, new_axis=new_axis)
    c.check(joined, c.op("SequenceLength", grown), gone=["SplitToSequence", "SequenceConstruct", "SequenceAt"])


@given(st.booleans(), st.integers(0, 1))
def test_quantized_types(per_axis, axis):
    c = Case()
    shape = [3] * per_axis
    scale, zero = c.real(c.random.uniform(0.01, 0.02, shape)), c.const(np.full(shape, 128), np.uint8)
    x = c.op("DequantizeLinear", c.op("QuantizeLinear", c.noise(3, 3), scale, zero, axis=axis), scale, zero, axis=axis)
    w = c.op("DequantizeLinear", c.const(c.random.integers(0, 256, (3, 3)), np.uint8), scale, zero, axis=axis)
    bias = c.op("DequantizeLinear", c.const(c.random.integers(-9999, 9999, (3, 3)), np.int32), scale, axis=axis)
    assert {it.data_type for it in c.check(x, w, bias).graph.initializer} == {T.FLOAT, T.INT8}


def _embedding(c, x):
    ids = [c.fed(c.random.integers(0, 2, (2, 3)).astype(np.int32)) for _ in range(2)]
    tables, mask = [c.weight(5, 8) for _ in range(3)], c.const([[1, 1, 0], [1, 1, 1]], np.int32)
    return c.op("EmbedLayerNormalization", *ids, *tables, c.weight(8), c.weight(8), mask, outputs=2, **ORT)


FUSED = [
    lambda c, x: [c.op("Gelu", x, **ORT), c.op("QuickGelu", x, alpha=1.3, **ORT)],
    lambda c, x: [c.op(op, x, c.weight(8), **ORT) for op in ("BiasGelu", "FastGelu")],
    lambda c, x: c.op("SkipLayerNormalization", x, x, *(c.weight(8) for _ in range(3)), outputs=4, **ORT)[::3],
    lambda c, x: [c.op("SkipSimplifiedLayerNormalization", x, x, c.weight(8), c.weight(8), epsilon=0.1, **ORT)],
    lambda c, x: [c.op("SimplifiedLayerNormalization", x, c.weight(3, 8), axis=1, epsilon=0.1)],
    lambda c, x: [c.op("FusedMatMul", x, x, alpha=0.5, **{it: 1}, **ORT) for it in ("transA", "transB")],
    lambda c, x: [c.op("FusedMatMul", x, c.weight(3, 8, 2), transBatchA=1, **ORT)],
    lambda c, x: [
        c.op("FusedGemm", c.noise(2, 8), c.weight(4, 8), transB=1, activation="LeakyRelu", activation_alpha=0.2, **ORT)
    ],
    lambda c, x: [
        c.op("FusedConv", x, c.weight(4, 3, 2), activation="Clip", activation_params=[0.0, 0.3], strides=[2], **ORT)
    ],
    _embedding,
]


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize("make", FUSED)
def test_fused_ops(make, opset):
    c = Case(opset)
    outputs = make(c, c.noise(2, 3, 8))
    c.check(*outputs, gone=[it.op_type for it in c.nodes])


@given(
    st.booleans(),
    one_of([1, 2]),
    one_of([None, [2, 3], [[1, 1, 0], [1, 1, 1]]]),
    flag,
    st.booleans(),
    one_of([0.0, 0.3]),
)
def test_fused_attention(packed, heads, mask, causal, biased, scale):
    c = Case()
    x, mask = c.noise(2, 3, 8, varying=[0, 1]), c.const(mask, np.int32) if mask else ""
    bias, settings = (
        c.weight(2, heads, 3, 3) if biased else "",
        {"num_heads": heads, "unidirectional": causal, "scale": scale},
    )
    if packed:
        y = c.op("Attention", x, c.weight(8, 24), c.weight(24), mask, "", bias, **settings, **ORT)
    else:
        y = c.op("MultiHeadAttention", x, c.op("Neg", x), c.op("Tanh", x), c.weight(24), mask, bias, **settings, **ORT)
    c.check(y, gone=["Attention", "MultiHeadAttention"])


@given(
    one_of(["Mish", "Gelu", "HardSwish", "Celu", "LayerNormalization", "GroupNormalization", "ReduceL2"]), shapes(1, 2)
)
def test_an_op_that_onnx_defines_as_a_function(op, shape):
    c = Case(21)
    inputs = {"LayerNormalization": [shape[-1]], "GroupNormalization": [4, 4]}.get(op, [])
    settings = {"Gelu": {"approximate": "tanh"}, "Celu": {"alpha": 0.5}, "GroupNormalization": {"num_groups": 2}}
    y = c.op(op, c.noise(2, 4, *shape), *map(c.weight, inputs), **settings.get(op, {}))
    assert not c.mend(y).replaced
    c.check(y, refused=[op], gone=[op], error=1e-3)


@given(
    one_of(["nearest", "linear"]),
    one_of(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    one_of(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.lists(one_of([1, 2, 3, 0.5, 0.25, 1.5]), min_size=2, max_size=2).filter(lambda it: it != [1, 1]),
    st.integers(4, 9),
)
def test_resize_as_gathers(mode, coordinates, rounding, scales, length):
    c, settings = Case(), {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    y = c.op("Resize", c.noise(1, 2, 8, length, varying=[3]), "", c.real([1, 1, *scales]), **settings)
    assert not c.mend(y).replaced
    c.check(y, refused=["Resize"], gone=["Resize"])


def assigned_along_an_axis(c, shape, axis, length, *, grid=True, squeezed=True):
    """x[:, at] = x[:, at] / exp(w[at]) + 1, as PyTorch exports it."""
    x, w = c.noise(*shape), c.noise(length, *shape[axis + 1 :])
    row = c.op("NonZero", c.op("Greater", c.noise(length), c.real(-0.3)))
    at = c.op("Squeeze", row, c.ints([0]))
    ranges = [c.op("Range", c.ints(0), c.ints(it), c.ints(1)) for it in shape[:axis]]
    indices = [c.op("Reshape", it, c.ints([-1] + [1] * (axis - place) * grid)) for place, it in enumerate(ranges)]
    together = c.op("Shape", functools.reduce(functools.partial(c.op, "Add"), [*indices, at]))
    columns = [
        c.op("Unsqueeze", c.op("Expand", it, together), c.ints([-1])) for it in (*indices, at if squeezed else row)
    ]
    new = c.op("Add", c.op("Div", c.op("Gather", x, at, axis=axis), c.op("Exp", c.op("Gather", w, at))), c.real(1))
    new = c.op("Reshape", new, c.op("Concat", together, c.ints(shape[axis + 1 :]), axis=0), allowzero=1)
    return c.op("ScatterND", x, c.op("Concat", *columns, axis=-1), new)


@given(shapes(2, 4), st.integers(1, 3), flag, flag)
def test_masked_assignment_along_an_axis(shape, axis, is_short, squeezed):
    c, axis = Case(), min(axis, len(shape) - 1)
    shape[axis] += 3
    c.check(assigned_along_an_axis(c, shape, axis, shape[axis] - is_short, squeezed=squeezed), gone=["NonZero"])


def test_indices_that_pair_up_with_the_masks_are_declined():
    c = Case()
    assert "one axis" in str(c.mend(assigned_along_an_axis(c, [3, 5], 1, 5, grid=False)).declined)


@given(shapes(1, 3, 3), st.integers(1, 2))
def test_a_conv_of_computed_weights_states_its_kernel(kernel, stride):
    c = Case()
    y = c.op("Conv", c.noise(1, 2, *[5] * len(kernel)), c.noise(3, 2, *kernel), strides=[stride] * len(kernel))
    (conv,) = (it for it in c.check(y, refused=["Conv"]).graph.node if it.op_type == "Conv")
    assert helper.get_node_attr_value(conv, "kernel_shape") == kernel


def test_the_axes_that_a_definition_computes_become_a_constant():
    c = Case(opset=23)
    graph = c.check(c.op("RMSNormalization", c.noise(2, 3, 4), c.weight(4)), refused=["RMSNormalization"]).graph
    (mean,) = (it for it in graph.node if it.op_type == "ReduceMean")
    assert mean.input[1] in [it.name for it in graph.initializer]
