from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from buildprof.examples.builder import GraphBuilder, value
from buildprof.examples.catalogue import plain_transformer
from buildprof.examples.patterns import LENGTH, WIDTH
from buildprof.graph.fp16.broken_nodes import kept_in_fp32, nodes_to_keep
from buildprof.graph.fp16.converter import Fp16Converter
from buildprof.graph.fp16.kept_layers import nodes_a_builder_would_break
from buildprof.graph.rewrites.apply import rewritten
from buildprof.graph.scratch import TransformError
from buildprof.graph.variant import Variant
from buildprof.graph.walk import all_graphs, all_nodes
from buildprof.schema.settings import Settings, with_layers_in_fp32
from buildprof.store.models import ModelStore
from buildprof.transforms.share_blocks import ShareBlocks
from buildprof.util.subprocess_call import Subprocess
from buildprof.validate.given_inputs import given_input
from buildprof.validate.user_inputs import Sample
from tests.support import mlp, model_of, noise, parse, run_chain

FLOAT_MIN = float(np.finfo(np.float32).min)


@pytest.fixture
def converting(variant_of):
    """A variant whose files are converted, and the findings about that."""

    def open_variant(proto, **saving):
        plain, findings = variant_of(proto, **saving), []
        fp16_converter = Fp16Converter(plain.model, plain.scratch.folder, lambda event: findings.append(event.finding))
        return Variant(plain.model, plain.profiles, replace(plain.scratch, fp16_converter=fp16_converter)), findings

    return open_variant


def run_in_fp16(pieces, feeds):
    """With ONNX's own evaluator: onnxruntime's CPU kernels widen FP16, and so would hide an overflow."""
    tensors = dict(feeds)
    for piece in pieces:
        model = onnx.load(piece.build_input.path)
        onnx.checker.check_model(model, full_check=True)
        outputs = ReferenceEvaluator(model).run(None, {it.name: tensors[it.name] for it in model.graph.input})
        tensors.update(zip((it.name for it in model.graph.output), outputs, strict=True))
    return tensors["y"]


def types_written(piece, op_type):
    graph = onnx.shape_inference.infer_shapes(onnx.load(piece.build_input.path)).graph
    values = [value for it in all_graphs(graph) for value in (*it.value_info, *it.output)]
    types = {it.name: it.type.tensor_type.elem_type for it in values}
    return {types[node.output[0]] for node in all_nodes(graph) if node.op_type == op_type}


def assert_close(proto, pieces, x, tolerance=5e-3):
    expected, actual = run_chain([proto], {"x": x})["y"], run_in_fp16(pieces, {"x": x})
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def test_products_run_in_fp16_between_float_ends_under_the_users_names(converting):
    proto = plain_transformer(2)
    variant, findings = converting(proto)
    piece = variant.whole()
    assert types_written(piece, "MatMul") == {TensorProto.FLOAT16}
    assert list(piece.model.proto.graph.input) == list(proto.graph.input)
    assert list(piece.model.proto.graph.output) == list(proto.graph.output)
    users = {node.name for node in proto.graph.node}
    assert users < piece.model.nodes.keys()
    assert all(piece.model.origins[name] and users.issuperset(piece.model.origins[name]) for name in piece.model.nodes)
    assert [(it.code, it.severity) for it in findings] == [("fp16_converted", "note")]
    assert_close(proto, [piece], noise(1, LENGTH, WIDTH))


def normalized(g, x, kind):
    x = g("MatMul", x, g.weight(WIDTH, WIDTH))
    square = g("Mul", x, x) if kind == "rms" else g("Pow", x, g.floats(2))
    root = g("Sqrt", g("Add", g("ReduceMean", square, axes=[-1]), g.floats(1e-12)))
    return mlp(g, g("Mul", x, g("Div", g.floats(1), root)) if kind == "rms" else g("Div", x, root), 1)


@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_a_normalization_survives_large_and_zero_rows_wherever_it_is_cut(converting, kind):
    proto = model_of(normalized, kind)
    variant, _ = converting(proto)
    x = 2000 * noise(1, LENGTH, WIDTH)
    x[0, 0] = 0
    assert_close(proto, [variant.whole()], x)
    for cut in range(1, len(variant.flow)):
        assert_close(proto, variant.pieces([cut]), x)


def masked(g, x, fill):
    mask = g("Mul", g("Cast", g("Less", x, g.floats(0)), to=TensorProto.FLOAT), g.floats(fill))
    scores = g("Add", g("MatMul", x, g.weight(WIDTH, WIDTH)), g("Identity", mask if fill < 0 else g("Neg", mask)))
    return g("MatMul", g("Softmax", scores), g.weight(WIDTH, WIDTH))


@pytest.mark.parametrize("fill", [FLOAT_MIN, -1e9, 1e9])
def test_a_mask_keeps_its_meaning_even_on_a_row_that_is_all_masked(converting, fill):
    proto = model_of(masked, fill)
    variant, _ = converting(proto)
    x = noise(1, LENGTH, WIDTH)
    x[0, 0] = -1
    assert types_written(variant.whole(), "MatMul") == {TensorProto.FLOAT16}
    assert_close(proto, [variant.whole()], x)
    assert_close(proto, variant.pieces(range(1, len(variant.flow))), x)


def test_an_open_ended_clip_does_not_keep_the_rest_in_float(converting):
    proto = model_of(lambda g, x: mlp(g, g("Clip", x, g.floats(0), g.floats(-FLOAT_MIN)), 2))
    piece = converting(proto)[0].whole()
    assert types_written(piece, "MatMul") == {TensorProto.FLOAT16}
    assert_close(proto, [piece], noise(1, LENGTH, WIDTH))


def test_positions_angles_and_resize_scales_keep_their_digits(converting):
    proto = parse("""
        g (float[1, 1, 3, 3000] x) => (float[1, 1, 3, 1000] y)
        <float[4] scales = {1, 1, 1, 0.33334}, int64 zero = {0}, int64 one = {1}, int64 n = {3000}, float k = {977.7}> {
            steps = Range(zero, n, one)
            positions = Cast<to = 1>(steps)
            waves = Cos(positions)
            angles = Mul(x, k)
            turned = Sin(angles)
            mixed = Mul(turned, waves)
            y = Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(mixed, , scales)
        }""")
    piece = converting(proto)[0].whole()
    assert TensorProto.FLOAT16 in types_written(piece, "Resize")
    assert_close(proto, [piece], noise(1, 1, 3, 3000))


def test_a_branch_reads_converted_tensors_and_an_output_is_also_read(converting):
    g = GraphBuilder()
    hidden, weight = mlp(g, "x", 1), g.weight(WIDTH, WIDTH)
    then, otherwise = (g.subgraph(lambda op=op: [value(g(op, hidden, weight))]) for op in ("MatMul", "Add"))
    chosen = g("If", g.constant(True), then_branch=then, else_branch=otherwise)
    proto = g.model(g("Add", g("MatMul", chosen, weight), hidden), [1, LENGTH, WIDTH])
    proto.graph.output.append(value(hidden, shape=[1, LENGTH, WIDTH]))
    piece = converting(proto)[0].whole()
    assert types_written(piece, "MatMul") == {TensorProto.FLOAT16, TensorProto.FLOAT}
    assert_close(proto, [piece], noise(1, LENGTH, WIDTH))


@pytest.mark.parametrize("external", [False, True])
def test_large_weights_become_fp16_unless_they_hold_a_mask(converting, external):
    g = GraphBuilder()
    causal = g.floats(np.triu(np.full((512, 512), FLOAT_MIN), 1))
    scores = g("Add", g("MatMul", "x", g.weight(512, 512)), causal)
    proto = g.model(g("MatMul", g("Softmax", scores), g.weight(512, 512)), [512, 512])
    original = onnx.ModelProto.FromString(proto.SerializeToString())
    variant, _ = converting(proto, save_as_external_data=external)
    piece = variant.whole()
    file = onnx.load(piece.build_input.path, load_external_data=False)
    onnx.load_external_data_for_model(file, str(piece.build_input.weights_home))
    saved = {it.name: it.data_type for it in file.graph.initializer}
    assert saved.pop(causal) == TensorProto.FLOAT
    assert list(saved.values()) == [TensorProto.FLOAT16] * 2
    onnx.save(file, piece.build_input.path)
    assert_close(original, [piece], noise(512, 512))


def test_pieces_are_verified_exactly_although_their_files_are_rounded(converting):
    variant, _ = converting(model_of(mlp, 4))
    pieces = variant.pieces([6])
    variant.verify(pieces)
    other, _ = converting(model_of(mlp, 4, seed=1))
    with pytest.raises(TransformError, match="do not match"):
        variant.verify([pieces[0], other.pieces([6])[1]])


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ("h = Cast<to = 10>(x)\n y = Cast<to = 1>(h)", "fp16_in_model", "already"),
        ("q = QuantizeLinear(x, s)\n y = DequantizeLinear(q, s)", "fp16_not_converted", "modelopt.onnx.quantization"),
        ("h = Plugin(x)\n y = Relu(h)", "fp16_not_converted", "modelopt.onnx.autocast"),
    ],
)
def test_what_is_not_converted_is_built_as_it_is_with_the_reason(converting, body, code, words):
    variant, findings = converting(parse(f"g (float[4] x) => (float[4] y) <float s = {{0.1}}> {{ {body} }}"))
    assert variant.whole().build_input.path == variant.model.source
    assert [it.code for it in findings] == [code]
    assert words in findings[0].message


def masked_blocks(g, x):
    mask = g("Mul", g("Cast", g("Less", x, g.floats(0)), to=TensorProto.FLOAT), g.floats(FLOAT_MIN))
    for _ in range(9):
        scores = g("Add", g.linear(g("LayerNormalization", x, g.weight(WIDTH)), WIDTH, WIDTH), mask)
        x = g("Add", x, g("MatMul", g("Softmax", scores), g.weight(WIDTH, WIDTH)))
    return x


def rolled(variant, name):
    return rewritten(variant, name, list(variant.model.nodes)).variant


@pytest.mark.parametrize("name", ["roll-into-scan", "roll-into-loop"])
def test_a_rolled_body_is_converted_with_its_weights_and_its_mask_keeps_its_meaning(converting, name):
    proto = model_of(masked_blocks)
    variant, findings = converting(proto)
    piece = rolled(variant, name).whole()
    assert [it.code for it in findings] == ["fp16_converted"]
    assert types_written(piece, "MatMul") == {TensorProto.FLOAT16}
    assert types_written(piece, "Softmax") == types_written(piece, "LayerNormalization") == {TensorProto.FLOAT}
    stacks = [it for it in piece.model.proto.graph.initializer if list(it.dims[1:]) == [WIDTH, WIDTH]]
    assert [it.data_type for it in stacks] == [TensorProto.FLOAT16] * 2
    x = noise(1, LENGTH, WIDTH)
    x[0, 0] = -1
    if name == "roll-into-scan":
        assert_close(proto, [piece], x)
    else:  # ONNX's evaluator takes a Loop with no condition to have no steps
        actual, expected = (run_chain([it], {"x": x})["y"] for it in (piece.build_input.path, proto))
        np.testing.assert_allclose(actual, expected, atol=0.02)


def amplified(g, x, blocks):
    """Each factor fits FP16, and so the graph does not show that their product does not."""
    for _ in range(blocks):
        huge = g("Mul", g("MatMul", g("Mul", x, g.floats(3000)), g.weight(WIDTH, WIDTH)), g.floats(3000))
        x = mlp(g, g("Div", g("Div", huge, g.floats(3000)), g.floats(3000)), 1)
    return x


def to_keep(variant, x, *, converted):
    inputs = [given_input(variant.model, Sample({"x": x}), variant.scratch)]
    return variant.scratch.call(nodes_to_keep, variant.model.source, inputs, [], 0.05, converted)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["whole", "pieces", "rolled"])
def test_nodes_that_overflow_on_real_values_are_found_and_kept(converting, form):
    proto, x = model_of(amplified, 9), noise(1, LENGTH, WIDTH)
    variant, _ = converting(proto)
    assert not np.isfinite(run_in_fp16([variant.whole()], {"x": x})).all()
    nodes = to_keep(variant, x, converted=True)
    assert {"/Mul_1", "/Div", "/Mul_17", "/Div_16"} <= set(nodes) and not any("Tanh" in name for name in nodes)
    assert "'/Mul_1' (Mul)" in kept_in_fp32(nodes, variant.model).message
    scratch = replace(variant.scratch, fp16_converter=variant.scratch.fp16_converter.keeping(nodes))
    safer = Variant(variant.model, variant.profiles, scratch)
    pieces = [rolled(safer, "roll-into-scan").whole()] if form == "rolled" else safer.pieces([3] * (form == "pieces"))
    assert TensorProto.FLOAT16 in types_written(pieces[-1], "Tanh")
    assert_close(proto, pieces, x, 2e-2)


def test_a_builders_flag_is_blamed_only_where_rounding_breaks_the_model(variant_of):
    x = 2000 * noise(1, LENGTH, WIDTH)
    assert to_keep(variant_of(model_of(masked_blocks)), x / 2000, converted=False) == []
    variant = variant_of(model_of(normalized, "layer"))
    kept = [variant.model.nodes[name].op_type for name in to_keep(variant, x, converted=False)]
    assert kept == ["Pow", "ReduceMean", "Add", "Sqrt", "Div"]


def test_a_converter_that_runs_out_of_memory_leaves_the_model_and_says_how_to_convert(converting):
    variant, findings = converting(model_of(mlp, 1))
    starved = Subprocess(memory=1 << 20)
    piece = Variant(variant.model, variant.profiles, replace(variant.scratch, subproc=starved)).whole()
    starved.close()
    assert piece.build_input.path == variant.model.source
    assert [it.code for it in findings] == ["fp16_not_converted"]
    assert "ran out of memory" in findings[0].message
    assert "--keep_io_types" in findings[0].message


def test_a_builder_with_the_flag_is_told_to_keep_in_every_twin_what_one_needs(variant_of):
    variant = variant_of(plain_transformer(6))
    variant.scratch = replace(variant.scratch, has_fp16_flag=True)
    softmaxes = [name for name, node in variant.model.nodes.items() if node.op_type == "Softmax"]
    made = ModelStore(variant, None).materialize((ShareBlocks("refit"),), (softmaxes[4],))
    twin = next(piece for piece in made.pieces if piece.tensors)
    built = {node.name: node.op_type for node in onnx.load(twin.build_input.path, load_external_data=False).graph.node}
    assert [built[name] for name in twin.fp32_layers] == ["Softmax"]
    settings = with_layers_in_fp32(Settings(fp16=True), twin.fp32_layers)
    assert settings.precision_constraints == "obey" and dict(settings.layer_precisions) == {twin.fp32_layers[0]: "fp32"}


def test_a_builder_is_kept_from_narrowing_squares_and_angles_but_not_attention(variant_of):
    proto = parse(
        """g (float[4, 8] x, int64[4, 1] positions, bool[4, 8] seen) => (float[4, 8] y)
        <float two = {2}, float tiny = {1e-6}, float lowest = {-3e38}, float zero = {0},
         float[1, 8] rates = {1, 2, 3, 4, 5, 6, 7, 8}, float[8] gain = {1, 2, 3, 4, 5, 6, 7, 8}> {
            squares = Pow(x, two)
            mean = ReduceMean<axes = [-1]>(squares)
            safe = Add(mean, tiny)
            root = Sqrt(safe)
            normal = Div(x, root)
            places = Cast<to = 1>(positions)
            angles = MatMul(places, rates)
            table = Cos(angles)
            turned = Mul(normal, table)
            mask = Where(seen, zero, lowest)
            scores = Add(turned, mask)
            shares = Softmax(scores)
            y = LayerNormalization(shares, gain)
        }"""
    )
    model = variant_of(proto).model
    kept = [model.nodes[name].output[0] for name in nodes_a_builder_would_break(model)]
    assert kept == ["squares", "mean", "safe", "root", "normal", "places", "angles", "table"]
