"""Shapes at which a graph cannot work out are neither guessed nor accepted. onnxruntime is the judge of that."""

import numpy as np
import onnx
import pytest

from buildprof.graph.io.load import load_model
from buildprof.graph.shapes.runnable import runnable_profiles
from buildprof.schema.shapes import parse_profiles
from buildprof.util.errors import InputError
from tests.support import parse, run_chain

LENGTH = "s = Shape(x)  one = Constant<value_int = 1>()  zero = Constant<value_int = 0>()  n = Gather(s, one)"
POSITIONS = f"{LENGTH}  at = Range(zero, n, one)  [lookup] p = Gather(w, at)  y = Add(x, p)"
POOL = "p = MaxPool<kernel_shape = [2], strides = [3], pads = [1, 1], ceil_mode = 1>(x)"
SLICED = """n = Shape<start = 1, end = 2>(x)  zero = Constant<value_ints = [0]>()
    p = Slice(w, zero, n, zero)  [add] y = Add(x, p)"""


def reshaped(*target, then="y = Relu(r)"):
    return f"to = Constant<value_ints = {list(target)}>()  [flat] r = Reshape(x, to)  {then}"


@pytest.fixture
def opened(saved):
    def model(dims, body, weight=(1,)):
        proto = parse(f"g (float[{dims}] x) => (float[] y) {{ {body} }}")
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(weight, np.float32), "w"))
        return load_model(saved(proto))

    return model


def assert_runs(model, profile):
    for dims in profile["x"].points:
        assert run_chain([model.source], {"x": np.ones(dims, np.float32)})["y"].size


@pytest.mark.parametrize(
    ("dims", "body", "weight", "shapes", "named"),
    [
        ("batch, 4, 8", reshaped(1, 32), (1,), "1x4x8", "Reshape 'flat'"),
        ("?, 4, 8", reshaped(6, 32), (1,), "6x4x8", "Reshape 'flat'"),
        ("batch, 4, 8", reshaped(1, -1, then="y = MatMul(r, w)"), (32, 5), "1x4x8", "Reshape 'flat'"),
        ("batch, length, 8", reshaped(0, 20, 2, 4), (1,), "1x20x8 / 1x20x8 / 4x20x8", "Reshape 'flat'"),
        ("batch, length, 8", reshaped(2, 20, 8), (1,), "2x20x8", "Reshape 'flat'"),
        ("1, 3, height, width", reshaped(1, 3, 1024), (1,), "1x3x32x32", "Reshape 'flat'"),
        ("batch, length, 8", POSITIONS, (100, 8), "1x1x8 / 1x64x8 / 4x100x8", "Gather 'lookup'"),
        ("batch, length, 8", SLICED, (40, 8), "1x1x8 / 1x40x8 / 4x40x8", "Add 'add'"),
        ("batch, 8", "[join] y = Concat<axis = 1>(x, w)", (1, 2), "1x8", "Concat 'join'"),
        ("batch, 8", "a = Constant<value_ints = [0]>()  [drop] y = Squeeze(x, a)", (1,), "1x8", "Squeeze 'drop'"),
    ],
)
def test_a_guess_falls_back_to_what_runs(opened, dims, body, weight, shapes, named):
    model = opened(dims, body, weight)
    (profile,), (narrowed, guessed) = runnable_profiles(model, [])
    assert str(profile["x"]) == shapes and shapes in guessed.message
    assert narrowed.code == "shapes_narrowed" and named in narrowed.message
    assert_runs(model, profile)


@pytest.mark.parametrize(
    ("body", "weight", "high", "cause"),
    [
        (reshaped(1, 32), (1,), "x:12x4x8", "Reshape 'flat' cannot turn 12x4x8 into 1x32"),
        (POSITIONS, (2048, 8), "x:1x4096x8", "Gather 'lookup' reads entry 4095 of a table that has 2048"),
        (SLICED, (512, 8), "x:1x513x8", "Add 'add' cannot broadcast 1x513x8 with 512x8"),
    ],
)
def test_the_users_own_range_is_refused(opened, body, weight, high, cause):
    with pytest.raises(InputError, match=f"its max shapes: with {high}, the {cause}. Give shapes"):
        runnable_profiles(opened("batch, length, 8", body, weight), parse_profiles(None, None, "x:1x4x8", high))


def test_shapes_are_asked_for_where_no_guess_runs(opened):
    with pytest.raises(InputError, match=r"could not guess .* Reshape 'flat' .* --shapes"):
        runnable_profiles(opened("batch, 8", reshaped(1, 7)), [])


@pytest.mark.parametrize(
    ("body", "weight"),
    [
        (reshaped(-1, 8), (1,)),
        (reshaped(0, 0, 2, 4), (1,)),
        (reshaped(1, -1), (1,)),
        (POSITIONS, (128, 8)),
        (SLICED, (128, 8)),
        # By ONNX's formula there are 4 windows. Runtimes drop the last, which holds only padding.
        (f"{POOL}  to = Constant<value_ints = [0, 0, 3, 1]>()  y = Reshape(p, to)", (1,)),
    ],
)
def test_a_model_that_runs_keeps_the_usual_guess(opened, body, weight):
    model = opened("batch, length, 8", body, weight)
    (profile,), findings = runnable_profiles(model, [])
    assert (str(profile["x"]), len(findings)) == ("1x1x8 / 1x64x8 / 4x128x8", 1)
    assert_runs(model, profile)


def test_a_node_that_no_output_needs_refuses_nothing(opened):
    (profile,), _ = runnable_profiles(opened("batch, 8", reshaped(1, 8, then="y = Relu(x)")), [])
    assert profile["x"].max == (4, 8)


@pytest.mark.parametrize("body", ["y = Reshape(x)", "y = Expand(x)", "y = Gather(x)", 'y = Gather<axis = "a">(x, x)'])
def test_a_malformed_node_is_left_to_the_parser(opened, body):
    (profile,), _ = runnable_profiles(opened("batch, 8", body), [])
    assert profile["x"].max == (4, 8)


def test_guesses_follow_the_shapes_that_were_given(saved):
    model = load_model(saved(parse("g (float[a, b] x, float[c, d] z) => (float[] y) { y = Concat<axis = 0>(x, z) }")))
    (profile,), _ = runnable_profiles(model, parse_profiles(None, "x:1x8", "x:2x100", "x:8x512"))
    assert [dims[1] for dims in profile["z"].points] == [8, 100, 512]


@pytest.mark.parametrize(("covered", "past"), [(16, 0), (48, 32), (200, 184)])
def test_a_cache_is_as_long_as_the_given_mask_leaves_room_for(saved, covered, past):
    inputs = "float[1, length] x, float[1, total] mask, float[1, past] past_keys"
    model = load_model(
        saved(parse(f"g ({inputs}) => (float[] y) {{ k = Concat<axis = 1>(past_keys, x)  y = Mul(k, mask) }}"))
    )
    (profile,), _ = runnable_profiles(model, parse_profiles(f"x:1x16,mask:1x{covered}", None, None, None))
    assert profile["past_keys"].points == ((1, past),) * 3


def patch_embedding(tokens, extra, channels):
    """An image of any size becomes patches and `extra` tokens, to which a fixed table of positions is added."""
    proto = parse(f"""g (float[batch, channels, height, width] x) => (float[] y) {{
        p = Conv<strides = [16, 16]>(x, kernel)  to = Constant<value_ints = [0, 8, -1]>()  rows = Reshape(p, to)
        pads = Constant<value_ints = [0, 0, {extra}, 0, 0, 0]>()  all = Pad(rows, pads)  y = Add(all, table) }}""")
    for name, dims in (("kernel", (8, channels, 16, 16)), ("table", (1, 8, tokens))):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(dims, np.float32), name))
    return proto


@pytest.mark.parametrize(("side", "extra", "channels"), [(384, 1, 3), (256, 2, 3), (512, 5, 3), (384, 1, 1)])
def test_an_images_size_is_found_from_its_table_of_positions(saved, side, extra, channels):
    model = load_model(saved(patch_embedding((side // 16) ** 2 + extra, extra, channels)))
    (profile,), _ = runnable_profiles(model, [])
    assert (profile["x"].min, profile["x"].max) == ((1, channels, side, side), (4, channels, side, side))
    assert_runs(model, profile)


@pytest.mark.parametrize("tokens", range(590, 620, 7))
def test_a_search_that_finds_no_size_does_not_drift_to_absurd_ones(saved, tokens):
    with pytest.raises(InputError, match="could not guess"):
        runnable_profiles(load_model(saved(patch_embedding(tokens, 1, 3))), [])
