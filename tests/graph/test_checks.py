"""Where a changed graph is compared with the model, on which inputs, and how closely."""

import numpy as np
import pytest
from onnx import numpy_helper

from buildprof.examples.builder import GraphBuilder, value
from buildprof.graph.reference.check_points import check_points
from buildprof.graph.reference.validity import why_onnxruntime_rejects
from buildprof.graph.scratch import Mismatch
from buildprof.trt_worker.run import load_arrays
from buildprof.util.leftovers import NAMED_BY_A_RUN
from tests.graph.blocks import finished
from tests.support import parse, run_chain

TWO = "g (float[a] x, float[b] z) => (float[?] y) <int64[1] zero = {0}, int64[1] eight = {8}> { %s }"
RANGES = ("x:8,z:8", "x:16,z:16", "x:64,z:64")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("y = Identity(x)", "n = Shape(x)\n r = Mod(n, eight)\n m = Sub(n, r)\n y = Slice(x, zero, m)"),
        ("y = Identity(x)", "n = Shape(z)\n y = Slice(x, zero, n)"),
        ("y = Identity(z)", "n = Shape(x)\n y = Slice(z, zero, n)"),
        ("y = Add(x, z)", "s = Add(x, z)\n n = Shape(x)\n r = Mod(n, eight)\n y = Slice(s, r, n)"),
    ],
)
def test_what_is_right_only_at_min_opt_and_max_is_refused(variant_of, right, wrong):
    variant, same, other = (variant_of(parse(TWO % it), *RANGES) for it in (right, right, wrong))
    assert variant.verify([same.whole()]) is None
    with pytest.raises(Mismatch):
        variant.verify([other.whole()])


DECODER = parse("""g (float[b, n, 4] x, int64[b, total] mask, float[b, 2, past, 4] past_key) =>
    (float[b, 2, ?, 4] present, float[b, 2, ?, 4] y)
    <int64[1] one = {1}, int64[2] ends = {1, 3}, float hundred = {100}> {
    head = Unsqueeze(x, one)
    heads = Concat <axis = 1> (head, head)
    keys = Add(heads, hundred)
    present = Concat <axis = 2> (past_key, keys)
    seen = Cast <to = 1> (mask)
    rows = Unsqueeze(seen, ends)
    flat = Mul(present, rows)
    y = ReduceMax <axes = [2]> (flat)
}""")


def test_a_decoder_gets_a_cache_that_it_wrote_itself_and_a_mask_over_all_tokens(variant_of):
    variant = variant_of(DECODER)
    points = check_points(variant.model, variant.profiles)
    inputs = variant.scratch.check_inputs(variant.model, points)
    assert len(inputs) == len(points) > 3 and all(it.expected for it in inputs)
    for given in (load_arrays(str(it.inputs)) for it in inputs):
        assert (given["past_key"] > 98).all()
        assert given["mask"].shape[1] == given["past_key"].shape[2] + given["x"].shape[1]


def magnifying(gain, *, swapped=False):
    """`swapped` sums each product in another order, which only rounds differently."""
    g, x, order = GraphBuilder(), "x", np.arange(64)[:: -1 if swapped else 1]
    for _ in range(7):
        weight = g.rng.standard_normal((64, 64)) / 8
        x = g("MatMul", g("Gather", x, g.constant(order), axis=1), g.floats(weight[order]))
        x = g("Sin", g("Mul", x, g.floats(gain)))
    return finished(g, [value("x", shape=[64, 64])], {"y": (g("Mul", x, g.floats(2)), [64, 64])})


def test_a_model_that_magnifies_rounding_is_judged_by_how_far_that_moves_it(variant_of):
    variant, swapped = variant_of(magnifying(5)), magnifying(5, swapped=True)
    (given,) = variant.scratch.check_inputs(variant.model, check_points(variant.model, variant.profiles))
    moved = run_chain([swapped], load_arrays(str(given.inputs)))["y"]
    assert not np.allclose(moved, load_arrays(str(given.expected))["y"], rtol=1e-3, atol=1e-3)
    assert variant.verify([variant_of(swapped).whole()]) is None


@pytest.mark.parametrize(("gain", "tensor"), [(1, -1), (1, 2), (5, 2)])
def test_a_constant_that_is_off_by_a_hundredth_is_not_taken_for_rounding(variant_of, gain, tensor):
    changed = magnifying(gain)
    constants = [*changed.graph.initializer, *(it.attribute[0].t for it in changed.graph.node if not it.input)]
    constant = [it for it in constants if not it.dims][tensor]
    constant.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(constant) * np.float32(1.01), constant.name))
    with pytest.raises(Mismatch):
        variant_of(magnifying(gain)).verify([variant_of(changed).whole()])


def test_a_heavy_chain_is_refused_at_small_shapes_alone(variant_of, monkeypatch):
    right = "s = Neg(x)\n t = Relu(s)\n y = Neg(t)"
    wrong = "s = Neg(x)\n t = Relu(s)\n n = Shape(t)\n r = Mod(n, eight)\n u = Neg(t)\n y = Slice(u, r, n)"
    text = "g (float[a] x) => (float[?] y) <int64[1] eight = {8}> { %s }"
    variant, other = (variant_of(parse(text % it), "x:8", "x:512", "x:4096") for it in (right, wrong))
    monkeypatch.setattr("buildprof.graph.variant._MOST_WEIGHT_BYTES_FOR_ALL_SHAPES", -1)
    assert variant.verify(variant.pieces([1])) is None
    with pytest.raises(Mismatch):
        variant.verify(other.pieces([1]))
    made = [load_arrays(it)["x"].size for it in variant.scratch.folder.glob("check-input-*/inputs.npz")]
    assert made and max(made) < 512


def test_the_validity_checks_files_can_be_cleared_after_a_kill(variant_of):
    variant = variant_of(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }"))
    assert why_onnxruntime_rejects(variant, [{"x": np.ones(4, np.float32)}]) == ""
    (saved,) = variant.scratch.folder.rglob("*.npz")
    assert NAMED_BY_A_RUN.fullmatch(saved.relative_to(variant.scratch.folder).as_posix())
