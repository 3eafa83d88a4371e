import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import slow_models
from buildprof.examples.builder import GraphBuilder
from buildprof.examples.patterns import gather_add, transformer
from buildprof.graph.rewrites import resize_as_matmul
from buildprof.graph.rewrites.apply import rewritten
from buildprof.graph.scratch import TransformError
from buildprof.graph.walk import all_nodes
from tests.support import assert_same_output, mlp, model_of, noise, run_chain


def rewrite(variant, name):
    return rewritten(variant, name, [node.name for node in variant.flow.data_nodes if node.op_type != "Identity"])


def op_types(attempt):
    return [node.op_type for node in attempt.variant.model.nodes.values()]


def path_of(attempt):
    return attempt.variant.whole().build_input.path


def stacked(g, x, n):
    """torch.stack of rows, some from unbind and some from indexing."""
    rows = [g("Squeeze", part, g.ints([1])) for part in g.multi("Split", [x], 64, axis=1)]
    picks = [rows[k] if k % 2 else g("Gather", x, g.ints(k - 64), axis=1) for k in g.rng.permutation(n)]
    return g("Concat", *(g("Unsqueeze", row, g.ints([1])) for row in picks), axis=-2)


def drifting(g, x, n):
    """A recurrence that never settles, so that every step and every step's own constant shows."""
    a, b = x, g("Neg", x)
    for step in range(n):
        a, b = g("Add", g("Sin", b), g.floats(step)), g("Mul", g("Cos", a), x)
    return g("Sub", a, b)


def gated(g, x, n):
    """Three products of one tensor, of which two differ in width and one is batched."""
    for _ in range(n):
        wide, narrow, batched = (g("MatMul", x, g.weight(*dims)) for dims in ((64, 64), (64, 1), (1, 64, 64)))
        x = g("Add", g("Mul", g("Tanh", wide), g("Sigmoid", narrow)), g("Sin", batched))
    return x


def weightless(g, x, n):
    for _ in range(n):
        x = g("Exp", g("Sin", x))
    return x


@pytest.mark.parametrize(
    ("name", "pattern", "size", "gone", "new"),
    [
        ("concat-as-gather", slow_models.unbind_stack, 40, "Split", "Gather"),
        ("concat-as-gather", slow_models.wide_concat, 40, "Slice", "Gather"),
        ("concat-as-gather", stacked, 64, "Unsqueeze", "Gather"),
        ("concat-as-tree", slow_models.wide_concat, 70, None, "ReduceSum"),
        ("fences", gather_add, 10, None, "ReduceSum"),
        ("fences", slow_models.shuffle_add, 10, None, "ReduceSum"),
        ("roll-into-loop", drifting, 12, "Sin", "Loop"),
        ("roll-into-loop", gather_add, 9, "Gather", "Loop"),
        ("roll-into-loop", slow_models.lstm_unrolled, 10, "Gemm", "Loop"),
        ("roll-into-scan", drifting, 12, "Sin", "Scan"),
        ("roll-into-scan", slow_models.lstm_unrolled, 10, "Gemm", "Scan"),
        ("roll-into-scan", gated, 9, "MatMul", "Scan"),
        ("roll-into-scan", weightless, 9, "Sin", "Loop"),
    ],
)
def test_a_rewrite_keeps_the_outputs(variant_of, name, pattern, size, gone, new):
    proto = model_of(pattern, size, shape=("batch", 64, 64))
    attempt = rewrite(variant_of(proto), name)
    assert gone not in op_types(attempt) and new in op_types(attempt)
    attempt.verify()
    assert_same_output(proto, [path_of(attempt)], (3, 64, 64))


@pytest.mark.parametrize(("kind", "name"), [("needle_in_branch", "fences"), ("needle_in_loop", "resize-as-matmul")])
def test_a_rewrite_reaches_into_a_body(variant_of, kind, name):
    proto, truth = slow_models.make(kind, size=7, layers=2)
    attempt = rewritten(variant_of(proto), name, [it for it in truth.may if it.startswith(("Gather", "Add", "Resize"))])
    attempt.verify()
    assert attempt.variant.model.size > variant_of(proto).model.size
    assert_same_output(proto, [path_of(attempt)])


def test_fences_change_no_bit_even_of_infinities(variant_of):
    proto, x = model_of(gather_add, 7), noise(1, 64, 64)
    x[0, 3, 5] = np.inf
    actual = run_chain([path_of(rewrite(variant_of(proto), "fences"))], {"x": x})["y"]
    np.testing.assert_array_equal(actual, run_chain([proto], {"x": x})["y"])


def test_a_rolled_stack_needs_no_node_for_each_step(variant_of):
    assert len(op_types(rewrite(variant_of(model_of(slow_models.lstm_unrolled, 30)), "roll-into-loop"))) < 15


@pytest.mark.parametrize(("opset", "products"), [(10, 3), (11, 2), (17, 2)])
@pytest.mark.parametrize("name", ["roll-into-scan", "roll-into-loop"])
def test_rolled_products_of_one_tensor_are_joined(variant_of, name, opset, products):
    proto = model_of(gated, 9)
    proto.opset_import[0].version = opset
    attempt = rewrite(variant_of(proto), name)
    assert [node.op_type for node in all_nodes(attempt.variant.model.proto.graph)].count("MatMul") == products
    assert_same_output(proto, [path_of(attempt)])


@given(
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.sampled_from([-0.75, -0.5]),
    st.booleans(),
    st.sampled_from([[9, 14], [3, 4], [2.0, 1.5], [0.6, 2.3]]),
)
def test_every_kind_of_cubic_resize(variant_of, coordinates, coefficient, exclude, target):
    g = GraphBuilder()
    by = ["", g.ints([1, 2, *target])] if isinstance(target[0], int) else [g.floats([1, 1, *target])]
    settings = {"coordinate_transformation_mode": coordinates, "cubic_coeff_a": coefficient, "exclude_outside": exclude}
    proto = g.model(g("Resize", "x", "", *by, mode="cubic", **settings), [1, 2, 6, 7])
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    attempt = rewrite(variant_of(proto), "resize-as-matmul")
    assert "Resize" not in op_types(attempt)
    assert_same_output(proto, [path_of(attempt)], (1, 2, 6, 7))


@pytest.mark.parametrize("name", ["concat-as-gather", "concat-as-tree", "resize-as-matmul", "roll-into-loop"])
def test_a_rewrite_leaves_other_graphs_alone(variant_of, name):
    assert rewrite(variant_of(model_of(transformer, 1)), name) is None


def test_a_wrong_rewrite_is_caught_though_later_layers_hide_it(variant_of, monkeypatch):
    def resized_then_silenced(g, x):
        image = g("Resize", g.reshape(x, 1, 1, 64, 64), "", "", g.ints([1, 1, 80, 80]), mode="cubic")
        return g("Add", mlp(g, x, 1), g("Mul", g("ReduceMean", image, keepdims=0), g.floats(0)))

    right = resize_as_matmul.resize_matrix
    monkeypatch.setattr(resize_as_matmul, "resize_matrix", lambda *arguments: right(*arguments)[::-1])
    with pytest.raises(TransformError, match="do not match"):
        rewritten(variant_of(model_of(resized_then_silenced)), "resize-as-matmul", ["/Resize"]).verify()
