"""What is proved of sizes, against what onnxruntime gives at every one."""

import itertools
import operator

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from buildprof.graph.partition.subgraphs import Subgraph, with_entry_casts
from buildprof.graph.shapes.size_algebra import Algebra
from buildprof.graph.shapes.size_bounds import evaluated
from buildprof.graph.shapes.tensor_table import table_without_running
from tests.graph.resizing import RESIZING, resizing_model
from tests.graph.test_every_size import FEEDS, SHAPES, session
from tests.support import noise, parse

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}, int64[1] eight = {8}, int64 three = {3},
    int64[1] long = {2048}>"""
RANGE = ("x:1x4,other:1x4", "x:2x8,other:2x8", "x:4x16,other:4x16")


def assert_true_of_every_run(variant, table, feeds):
    proto = onnx.load(variant.model.source)
    names = [name for name in table.tensors if name in variant.flow.position]
    proto.graph.ClearField("output")
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnx.save(proto, path := variant.scratch.folder / "all.onnx")
    running = session(path)
    for each in feeds:
        sizes = {}
        for name, array in (each | dict(zip(names, running.run(names, each), strict=True))).items():
            tensor = table.tensors[name]
            assert tensor.range_in(0).holds(array.shape) or not tensor.in_range, name
            for dim, size in zip(tensor.dims, array.shape, strict=True):
                assert size == (dim if isinstance(dim, int) else sizes.setdefault(dim, size)), name


@pytest.mark.parametrize("first", RESIZING)
def test_what_is_proved_holds_at_every_size(variant_of, first):
    for second in list(RESIZING)[list(RESIZING).index(first) % 4 :: 4]:
        variant = variant_of(resizing_model([first, second], crop=True), *SHAPES)
        table, complete = table_without_running(variant.flow, variant.profiles)
        assert complete or "doubled_if_odd" in (first, second)
        assert_true_of_every_run(variant, table, FEEDS[::2])


def table_of(variant_of, nodes, opset=17):
    header = "g (float[a, n] x, float[b, m] other) => (float y)"
    text = f"{header} {CONSTANTS} {{ s = Shape(x) n = Gather(s, one) {nodes} y = ReduceSum<keepdims = 0>(z) }}"
    variant = variant_of(parse(text, opset), *RANGE)
    assert not variant.table.not_run
    return variant.table.tensors


STEP = "body = b (int64 i, bool on, float[?, ?] was) => (bool go, float[?, ?] now) {{ go = Identity(on) now = {} }}"


@pytest.mark.parametrize(
    ("nodes", "dims"),
    [
        ("z = Concat<axis = 0>(x, other) ", (None, "n")),
        ("z = Slice(x, zero, long, one)", ("a", "n")),
        ("z = Slice(x, zero, eight, one)", ("a", None)),
        ("z = Add(x, other)", (None, "n")),  # either batch may be 1, but neither length
        ("f = Reshape(x, rest) t = Concat<axis = 0>(rest, n) z = Reshape(f, t)", ("a", "n")),
        ("t = Concat<axis = 1>(x, x) z, u = Split<axis = 1>(t)", ("a", "n")),
        ('z = Einsum<equation = "ij,kl->ik">(x, other)', ("a", "b")),
        (f'z = Loop<{STEP.format("Neg(was)")}>(three, "", x)', ("a", "n")),
        (f'z = Loop<{STEP.format("Concat<axis = 1>(was, x)")}>(three, "", x)', (None, None)),
    ],
)
def test_a_size_is_an_inputs_only_where_the_graph_proves_it(variant_of, nodes, dims):
    found = table_of(variant_of, nodes)["z"].dims
    assert tuple(dim if dim in ("a", "b", "n", "m") else None for dim in found) == dims


def test_inputs_axes_are_equal_only_if_a_node_that_always_runs_needs_it(variant_of):
    joined = "Concat<axis = 0>(x, other)"
    assert table_of(variant_of, f"z = {joined}")["other"].dims == ("b", "n")
    branches = f"""then_branch = p () => (float[?, ?] r) {{ r = {joined} }},
        else_branch = q () => (float[?, ?] t) {{ t = Neg(x) }}"""
    assert table_of(variant_of, f"c = Equal(n, eight) z = If<{branches}>(c)")["other"].dims == ("b", "m")


def test_a_size_that_is_largest_between_min_and_max_is_out_of_range(variant_of):
    tensor = table_of(
        variant_of, "four = Constant<value = int64[1] {4}>() k = Mod(n, four) z = Slice(x, zero, k, one)"
    )["z"]
    assert {shape[1] for shape in tensor.shapes} == {0} and not tensor.fixed and not tensor.in_range


def test_batches_that_are_broadcast_together_are_not_equal_but_bar_no_cut(variant_of):
    nodes = "t = Add(x, other) k = Gather(s, zero) to = Concat<axis = 0>(k, rest) z = Reshape(t, to)"
    tensor = table_of(variant_of, nodes)["z"]
    assert tensor.dims[1] != "n" and tensor.in_range


def test_an_op_with_no_rule_is_bounded_by_samples_but_not_fixed(variant_of):
    text = """<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]> g (float[n, 4] x) => (float[n, 4] y) {
        w = Constant<value = float[4, 4] {1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7}>()
        z = com.microsoft.FusedMatMul(x, w) y = Neg(z) }"""
    proto = onnx.parser.parse_model(text)
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, None))
    variant = variant_of(proto, "x:1x4", "x:2x4", "x:5x4")
    tensor = variant.table.tensors["z"]
    assert tensor.in_range and not {"n", 4} & set(tensor.dims) and variant.planner.allowed[1]
    assert_true_of_every_run(variant, variant.table, [{"x": noise(rows, 4)} for rows in range(1, 6)])
    assert variant_of(proto, "x:2x4", "x:2x4", "x:2x4").table.tensors["z"].dims == (2, 4)


OPERATIONS = {
    **{it.__name__: (lambda _, a, b, it=it: it(a, b), it) for it in (operator.add, operator.sub, operator.mul)},
    "least": (Algebra.least, np.minimum),
    "most": (Algebra.most, np.maximum),
    "less": (lambda it, a, b: it.is_negative(a - b), lambda a, b: np.less(a, b).astype(int)),
    "quotient": (lambda it, a, b: it.quotient(a, it.most(b, 1)), lambda a, b: a // np.maximum(b, 1)),
}
EXPRESSIONS = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-4, 8),
    lambda inner: st.tuples(st.sampled_from([*OPERATIONS, "quotient"]), inner, inner),
    max_leaves=10,
)


@settings(max_examples=400)
@given(EXPRESSIONS)
def test_simplifying_a_size_changes_none_of_its_values(expression):
    algebra = Algebra(1)
    symbols = {"n": algebra.symbol("n", (0, 4, 12)), "m": algebra.symbol("m", (2, 4, 8))}
    grid = dict(zip("nm", np.array(list(itertools.product(range(13), range(2, 9)))).T, strict=True))

    def both(it):
        if not isinstance(it, tuple):
            return symbols.get(it, it), grid.get(it, it) + 0 * grid["n"]
        (symbolic, plain), (sizes, values) = OPERATIONS[it[0]], zip(*map(both, it[1:]), strict=True)
        return symbolic(algebra, *sizes), plain(*values)

    size, values = both(expression)
    assert np.all(evaluated(size, {symbols[name].atom: grid[name] for name in grid}) == values)
    assert algebra.bounds(size) == (values.min(), values.max())
    assert algebra.in_range(size) == ((values[0], values[-1]) == (values.min(), values.max()))


def test_entry_casts_leave_a_cache_that_is_updated_in_place(variant_of):
    text = """g (float[1, 8, 4] cache, float[1, 1, 4] new, int64[1] at) => (float[1, 8, 4] y) {
        y = TensorScatter(cache, new, at) }"""
    variant = variant_of(parse(text, 24))
    scatter = with_entry_casts(Subgraph(variant.model, variant.profiles)).model.proto.graph.node[-1]
    assert scatter.input[0] == "cache" and scatter.input[1] != "new"


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_an_export_in_either_precision_gets_entry_casts_that_keep_its_types(variant_of, kind):
    variant = variant_of(parse(f"g ({kind}[2, 4] x) => ({kind}[2, 4] y) {{ y = Relu(x) }}", 17))
    proto = with_entry_casts(Subgraph(variant.model, variant.profiles)).model.proto
    assert [it.op_type for it in proto.graph.node] == ["Cast", "Where", "Relu"]
    onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
