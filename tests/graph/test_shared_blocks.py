"""Cutting a model into a stem, twins and a head. Every chain is run, and compared with the whole model."""

import dataclasses
import itertools
import tracemalloc
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from buildprof.bottleneck.subgraphs import subgraphs_of
from buildprof.examples.builder import GraphBuilder, value
from buildprof.examples.patterns import transformer
from buildprof.graph.fp16.converter import Fp16Converter
from buildprof.graph.io.weights import save_model
from buildprof.graph.partition.subgraphs import Subgraph
from buildprof.graph.scratch import TransformError
from buildprof.graph.shared_blocks.block_cuts import cut_at_blocks
from buildprof.graph.shared_blocks.pieces import shared_pieces
from buildprof.graph.structure.block_layout import layout_of
from buildprof.store.models import ModelStore
from buildprof.transforms.share_blocks import ShareBlocks
from tests.graph.blocks import (
    WIDTH,
    decoder,
    feed_forward,
    finished,
    length_of,
    norm,
    quantized,
    stack,
    with_4_bit_weights,
)
from tests.support import model_of, noise, run_chain

SHAPES = (f"x:1x2x{WIDTH}", f"x:2x4x{WIDTH}", f"x:3x9x{WIDTH}")
CACHED = [f"x:1x{new}x{WIDTH},positions:1x{new},past*:1x{old}x{WIDTH}" for new, old in ((1, 1), (2, 6), (8, 16))]
FEEDS = {"x": noise(2, 5, WIDTH)}
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
REFIT = ShareBlocks("refit")


def shared(variant, how=REFIT):
    return ModelStore(variant, None).materialize((how,))


def pattern_of(pieces):
    """A letter for each file to build, in running order."""
    letters = {}
    return "".join(letters.setdefault(it.build_input.digest, chr(ord("a") + len(letters))) for it in pieces)


def twins_of(pieces):
    commonest = Counter(it.build_input.digest for it in pieces).most_common(1)[0][0]
    return [it for it in pieces if it.build_input.digest == commonest]


def template_of(piece):
    proto = onnx.load(piece.build_input.path, load_external_data=False)
    onnx.load_external_data_for_model(proto, str(piece.build_input.weights_home))
    return proto


def weights_of(piece):
    def read(it):
        data = np.fromfile(it.file, np.uint8, it.bytes, offset=it.offset).tobytes()
        return TensorProto(name=it.name, data_type=types[it.name], dims=it.shape, raw_data=data)

    types = {it.name: it.data_type for it in piece.model.used_weights}
    return {it.name: read(it) for it in piece.twin.weights()} if piece.twin else {}


def run_pieces(pieces, feeds, overlooked=None):
    """As engines would be: the file that is built, given each twin's own weights."""
    tensors = dict(feeds)
    for piece in pieces:
        proto, weights = template_of(piece), weights_of(piece)
        for tensor in proto.graph.initializer:
            if tensor.name in weights and (piece, tensor.name) != overlooked:
                tensor.CopyFrom(weights.pop(tensor.name))
        given = {it.name: tensors[piece.tensors.get(it.name, it.name)] for it in piece.model.inputs}
        results = run_chain([proto], given | {name: numpy_helper.to_array(it) for name, it in weights.items()})
        tensors.update((piece.tensors.get(it.name, it.name), results[it.name]) for it in proto.graph.output)
    return tensors


def assert_right(proto, pieces, feeds=FEEDS, tolerance=1e-5):
    expected, got = run_chain([proto], feeds), run_pieces(pieces, feeds)
    for output in proto.graph.output:
        np.testing.assert_allclose(got[output.name], expected[output.name], atol=tolerance, rtol=tolerance)


def cached_feeds(proto):
    """At lengths that are not among the profile's."""
    random = np.random.default_rng(0)
    pasts = {it.name: random.standard_normal((1, 7, WIDTH)).astype(np.float32) for it in proto.graph.input[2:]}
    return {"x": noise(1, 3, WIDTH), "positions": np.arange(7, 10)[None], **pasts}


def in_fp16(variant):
    fp16_converter = Fp16Converter(variant.model, variant.scratch.folder, lambda event: None)
    variant.scratch = dataclasses.replace(variant.scratch, fp16_converter=fp16_converter)
    return variant


def gated(g, x):
    return feed_forward(g, x, activation="Sigmoid")


def widening(g, x):
    return g("Relu", g("MatMul", x, g.weight(WIDTH, 2 * WIDTH)))


def wide(g, x):
    return feed_forward(g, x, 2 * WIDTH)


def shifted(by):
    return lambda g, x: feed_forward(g, g("Gather", x, g.ints(np.roll(np.arange(WIDTH), by)), axis=2))


def scaled(by):
    return lambda g, x: feed_forward(g, g("Div", x, g.floats(by)))


def stretched(by):
    def block(g, x):
        longer = g("Resize", x, "", g("Concat", g.floats([1, 1]), g.floats([by]), axis=0))
        return feed_forward(g, g("Slice", longer, g.ints([0]), g.ints([WIDTH]), g.ints([2])))

    return block


def in_windows(folded):
    def block(g, x):
        width = g.ints([WIDTH]) if folded else g("Slice", g("Shape", x, start=2), g.ints([0]), g.ints([1]))
        fp16 = g.ints([WIDTH // 2]) if folded else g("Div", width, g.ints([2]))
        scale = g.floats([4]) if folded else g("Sqrt", g("Cast", fp16, to=TensorProto.FLOAT))
        parts = g("Softmax", g("Div", g("Reshape", x, g("Concat", g.ints([0, -1]), fp16, axis=0)), scale))
        return feed_forward(g, g("Reshape", parts, g("Concat", g.ints([0, -1]), width, axis=0)))

    return block


def without_a_norm(g, x):
    return g("Add", x, g("Mul", g.linear(g("Tanh", g.linear(x, WIDTH, 2 * WIDTH)), 2 * WIDTH, WIDTH), g.weight(WIDTH)))


@pytest.mark.parametrize("weights", ["refit", "inputs"])
@pytest.mark.parametrize(
    ("blocks", "pattern"),
    [
        pytest.param([feed_forward] * 4, "abbbbc", id="alike"),
        pytest.param([feed_forward, gated] * 3, "abcbcbcd", id="alternating ops"),
        pytest.param([shifted(1), shifted(2)] * 3, "abcbcbcd", id="alternating indices"),
        pytest.param([stretched(2), stretched(3)] * 2, "abcbcd", id="alternating sizes"),
        pytest.param([*[feed_forward] * 3, widening, *[wide] * 4], "abbbcdddde", id="stages"),
        pytest.param([without_a_norm, *[feed_forward] * 3], "abbbc", id="another first block"),
        pytest.param([in_windows(True), in_windows(False), in_windows(False)], "abbbc", id="the first one folded"),
        pytest.param([scaled(it) for it in (1, 2, 3)], "abbbc", id="a scalar of its own"),
        pytest.param([quantized] * 3, "abbbc", id="Q/DQ"),
    ],
)
def test_each_kind_of_block_is_one_file_to_build(variant_of, blocks, pattern, weights):
    made = shared(variant_of(proto := stack(*blocks), *SHAPES), ShareBlocks(weights))
    assert pattern_of(made.pieces) == pattern
    assert_right(proto, made.pieces)


@pytest.mark.parametrize("seed", range(3))
def test_names_and_the_order_of_nodes_do_not_matter(variant_of, seed):
    proto = decoder(4)
    nodes = list(proto.graph.node)
    np.random.default_rng(seed).shuffle(nodes)
    for node in nodes:
        node.name = ""
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    pieces = shared(variant_of(proto, *CACHED)).pieces
    assert pattern_of(pieces) == "abbbbc"
    assert_right(proto, pieces, cached_feeds(proto))


@pytest.mark.parametrize("fp16", [False, True], ids=["as given", "converted"])
@pytest.mark.parametrize(
    "habit",
    [{}, {"local_every": 3}, {"mask_from_keys": True}, {"lengths_from": 2}, {"copied_cache": True}, {"opset": 23}],
    ids=str,
)
def test_a_cache_goes_in_and_out_of_every_twin_and_shared_tensors_are_computed_once(variant_of, habit, fp16):
    variant = variant_of(proto := decoder(6, **habit), *CACHED)
    made = shared(in_fp16(variant) if fp16 else variant)
    assert pattern_of(made.pieces) == "abbbbbbc"
    for layer, twin in enumerate(twins_of(made.pieces)):
        caches = {name for name in twin.tensors.values() if name.startswith(("past", "present"))}
        assert caches == {f"{side}.{layer}.{kind}" for side in ("past", "present") for kind in "kv"}
        assert {"Range", "Cos", "Where"}.isdisjoint(node.op_type for node in twin.model.nodes.values())
    assert_right(proto, made.pieces, cached_feeds(proto), 2e-2 if fp16 else 1e-5)


def test_the_cache_may_begin_empty(variant_of):
    made = shared(variant_of(decoder(3), CACHED[0].replace("past*:1x1", "past*:1x0"), *CACHED[1:]))
    assert pattern_of(made.pieces) == "abbbc" and made.verify() is None


def test_two_towers_each_have_their_twins(variant_of):
    g = GraphBuilder()
    towers = [g("MatMul", "x", g.weight(WIDTH, WIDTH)) for _ in range(2)]
    for _ in range(4):
        towers = [feed_forward(g, towers[0]), gated(g, towers[1])]
    shape = ["batch", "length", WIDTH]
    proto = finished(g, [value("x", shape=shape)], {"y": (g("Mul", *towers), shape)})
    pieces = shared(variant_of(proto, *SHAPES)).pieces
    assert pattern_of(pieces) == "abbbbcdddde"
    assert_right(proto, pieces)


def test_a_converted_model_keeps_16_bits_between_its_twins(variant_of):
    made = shared(in_fp16(variant_of(stack(*[feed_forward] * 3), *SHAPES)))
    (output,) = template_of(twins_of(made.pieces)[0]).graph.output
    assert output.type.tensor_type.elem_type == TensorProto.FLOAT16 and made.verify() is None


@pytest.mark.parametrize("fp16", [False, True], ids=["as given", "converted"])
def test_shapes_that_cannot_be_inferred_are_measured(variant_of, fp16):
    def branching(g, x):
        then, other = (g.subgraph(lambda op=op: [value(g(op, x))]) for op in ("Abs", "Neg"))
        return g("If", g("Greater", length_of(g, x), g.ints(3)), then_branch=then, else_branch=other)

    variant = variant_of(proto := stack(branching, widening, *[wide] * 3), *SHAPES)
    model = (in_fp16(variant) if fp16 else variant).as_built(Subgraph(variant.model, variant.profiles)).model
    cuts = cut_at_blocks(model, variant.profiles, 1, lambda: variant.table)
    variant = variant.reordered(cuts.flow, cuts.table)
    variant.scratch = dataclasses.replace(variant.scratch, fp16_converter=None)
    pieces = shared_pieces(variant, cuts, REFIT)
    assert pattern_of(pieces) == "abbbc"
    assert_right(proto, pieces, tolerance=2e-2 if fp16 else 1e-5)


def test_for_a_builder_with_an_fp16_flag_only_what_twins_hand_on_is_bound_in_16_bits(variant_of):
    proto = model_of(transformer, 3)
    pieces = shared(variant_of(proto), ShareBlocks("refit", fp16_between=True, entry_casts=True)).pieces
    sides = {}
    for piece in pieces:
        for it in (*piece.model.inputs, *piece.model.proto.graph.output):
            sides.setdefault(piece.tensors.get(it.name, it.name), set()).add(it.name in piece.fp16)
    assert sides.pop("x") == sides.pop("y") == {False} and list(sides.values()) == [{True}] * 4
    assert_right(proto, pieces, {"x": noise(1, 64, 64)}, 1e-4)


def test_weights_that_an_exporter_merged_come_apart(variant_of):
    proto = stack(*[feed_forward] * 4)
    norms = [node for node in proto.graph.node if node.op_type == "LayerNormalization"]
    norms[1].input[1] = norms[1].input[2] = norms[0].input[1]
    norms[3].input[2] = "alias"
    proto.graph.node.insert(0, helper.make_node("Identity", [norms[2].input[2]], ["alias"]))
    pieces = shared(variant_of(proto, *SHAPES)).pieces
    assert pattern_of(pieces) == "abbbbc"
    assert_right(proto, pieces)


def test_several_blocks_go_in_a_piece_and_the_rest_go_to_the_head(variant_of):
    pieces = shared(variant_of(proto := decoder(5), *CACHED), ShareBlocks("refit", 2)).pieces
    assert pattern_of(pieces) == "abbc"
    assert_right(proto, pieces, cached_feeds(proto))


def test_a_template_holds_no_weight_of_the_model_and_any_that_a_refit_misses_spoils_the_output(variant_of):
    proto = stack(*[feed_forward] * 3)
    pieces = shared(variant_of(proto, *SHAPES)).pieces
    twin, right = twins_of(pieces)[1], run_chain([proto], FEEDS)["y"]
    assert {it.raw_data for it in template_of(twin).graph.initializer}.isdisjoint(
        it.raw_data for it in proto.graph.initializer
    )
    assert len(weights_of(twin)) == 7
    for name in weights_of(twin):
        assert np.abs(run_pieces(pieces, FEEDS, (twin, name))["y"] - right).max() > 0.02 * right.max()


def test_retraining_keeps_each_kind_and_its_template(variant_of):
    first, second = (shared(variant_of(decoder(3, seed=seed), *CACHED)).pieces for seed in (0, 1))
    assert [it.twin.kind for it in first] == [it.twin.kind for it in second]
    assert template_of(first[1]).graph == template_of(second[1]).graph
    other_shapes = shared(variant_of(decoder(3), *CACHED[:2], CACHED[2].replace("16", "32"))).pieces
    assert other_shapes[1].twin.kind != first[1].twin.kind


def test_a_q_and_its_dq_keep_one_scale_and_a_constant_zero(variant_of):
    graph = template_of(twins_of(shared(variant_of(stack(*[quantized] * 3), *SHAPES)).pieces)[0]).graph
    writers, constants = {it.output[0]: it for it in graph.node}, {it.name: it for it in graph.initializer}
    dequantizers = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    assert len({node.input[1] for node in dequantizers}) == 4
    for node in dequantizers:
        assert node.input[1:] == writers[node.input[0]].input[1:]
        assert not numpy_helper.to_array(constants[node.input[2]]).any()


@pytest.mark.parametrize("saving", [{}, EXTERNAL], ids=["inline", "external"])
def test_4_bit_weights(variant_of, saving):
    pieces = shared(variant_of(stack(*[with_4_bit_weights] * 3, opset=21), *SHAPES, **saving)).pieces
    assert pattern_of(pieces) == "abbbc"
    assert_right(stack(*[with_4_bit_weights] * 3, opset=21), pieces)


def test_bf16_blocks(variant_of):
    proto = decoder(3)
    for tensor in (it for it in proto.graph.initializer if it.data_type == TensorProto.FLOAT):
        narrow = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
        tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
    for it in (it.type.tensor_type for it in (*proto.graph.input, *proto.graph.output)):
        it.elem_type = TensorProto.BFLOAT16 if it.elem_type == TensorProto.FLOAT else it.elem_type
    proto.opset_import[0].version = 22
    made = shared(variant_of(proto, *CACHED))
    assert pattern_of(made.pieces) == "abbbc" and made.verify() is None
    assert {it.dtype for it in made.pieces[1].twin.weights()} == {"bfloat16"}


def test_external_weights_stay_where_they_are_and_are_never_all_in_memory(variant_of, tmp_path):
    def large():
        g, x = GraphBuilder(), "x"
        for _ in range(24):
            x = feed_forward(g, x, 256)
        return finished(g, [value("x", shape=[1, 4, 256])], {"y": (norm(g, x, 256), [1, 4, 256])})

    variant = variant_of(large(), **EXTERNAL)
    size = (variant.model.source.parent / "weights.bin").stat().st_size
    tracemalloc.start()
    pieces = shared(variant).pieces
    stored = [it for piece in twins_of(pieces) for it in piece.twin.weights()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(twins_of(pieces)) == 24 and peak < size / 4
    assert {it.file for it in stored if it.bytes > 1 << 16} == {str(variant.model.source.parent / "weights.bin")}
    assert sum(it.stat().st_size for it in variant.scratch.folder.iterdir()) < size / 8
    assert_right(large(), pieces, {"x": noise(1, 4, 256)}, 1e-4)
    save_model(pieces[5].model, tmp_path / "piece.onnx")
    assert {it.name: it.raw_data for it in onnx.load(tmp_path / "piece.onnx").graph.initializer}.items() >= {
        name: it.raw_data for name, it in weights_of(pieces[5]).items()
    }.items()


def test_every_blocks_output_may_be_one_of_the_models(variant_of):
    g = GraphBuilder()
    states = list(itertools.accumulate(range(4), lambda x, _: feed_forward(g, x), initial="x"))[1:]
    shape = ["batch", "length", WIDTH]
    inputs = [value("x", shape=shape), value("unread", shape=[1])]
    proto = finished(g, inputs, {f"h{at}": (it, shape) for at, it in enumerate(states)})
    pieces = shared(variant_of(proto, *SHAPES), ShareBlocks("refit", fp16_between=True)).pieces
    assert len(twins_of(pieces)) >= 3 and not any(it.fp16 for it in pieces)
    assert "unread" in {piece.tensors.get(it.name, it.name) for piece in pieces for it in piece.model.inputs}
    assert_right(proto, pieces, FEEDS | {"unread": noise(1)})


@pytest.mark.parametrize(
    ("proto", "shapes"), [(decoder(7, local_every=2), CACHED), (model_of(transformer, 5), ())], ids=["cache", "plain"]
)
def test_blocks_that_the_verdict_calls_alike_are_twins(variant_of, proto, shapes):
    variant = variant_of(proto, *shapes)
    alike = max((it for it in subgraphs_of(variant.structure) if it.period), key=lambda it: len(it.positions))
    assert len(twins_of(shared(variant).pieces)) >= alike.count > 2
    assert layout_of(variant.flow).share_repeated > 0.7


@pytest.mark.parametrize(
    ("blocks", "reason"),
    [([feed_forward] * 2, "no run of repeated blocks"), ([shifted(it) for it in range(4)], "more than their weights")],
)
def test_a_model_without_twins_says_so(variant_of, blocks, reason):
    with pytest.raises(TransformError, match=reason):
        shared(variant_of(stack(*blocks), *SHAPES))


@pytest.mark.parametrize("saved", [{}, EXTERNAL], ids=["inline", "external"])
def attending(scale, *, scores_are_read_again=False):
    def block(g, x):
        query, key, values = (g("MatMul", norm(g, x), g.weight(WIDTH, WIDTH)) for _ in range(3))
        scores = g("MatMul", query, g("Transpose", key, perm=[0, 2, 1]))
        weights = g("Softmax", scale(g, scores))
        weights = g("Add", weights, g("Tanh", scores)) if scores_are_read_again else weights
        return feed_forward(g, g("Add", x, g("MatMul", weights, values)))

    return block


SCALES = {
    "divided": lambda g, scores: g("Div", scores, g.floats(4)),
    "multiplied": lambda g, scores: g("Mul", g.floats([0.25]), scores),
    "twice": lambda g, scores: g("Mul", g("Div", scores, g.floats(8)), g.floats(3)),
    "by each layer's own": lambda g, scores: g("Mul", scores, g.floats(g.rng.uniform(0.1, 0.5))),
}


def op_before_softmax(piece):
    nodes = template_of(piece).graph.node
    scores = next(it.input[0] for it in nodes if it.op_type == "Softmax")
    return next(it.op_type for it in nodes if scores in it.output)


@pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)
def test_a_refitted_block_has_no_constant_between_the_products_of_its_attention(variant_of, scale):
    pieces = shared(variant_of(proto := stack(*[attending(scale)] * 3), *SHAPES)).pieces
    assert op_before_softmax(twins_of(pieces)[0]) == "MatMul"
    assert_right(proto, pieces)


@pytest.mark.parametrize(
    "block",
    [
        attending(SCALES["divided"], scores_are_read_again=True),
        attending(lambda g, scores: g("Div", g.floats(0.01), scores)),
    ],
)
def test_what_is_no_scale_of_the_scores_alone_stays_where_it_is(variant_of, block):
    pieces = shared(variant_of(proto := stack(*[block] * 3), *SHAPES)).pieces
    assert op_before_softmax(twins_of(pieces)[0]) == "Div"
    assert_right(proto, pieces, tolerance=1e-3)


def test_for_classic_tensorrt_sines_are_taken_of_flat_tensors(variant_of):
    def block(g, x):
        return feed_forward(g, g("Mul", g("Sin", normed := norm(g, x)), g("Cos", normed)))

    pieces = shared(variant_of(proto := stack(*[block] * 3), *SHAPES), ShareBlocks("refit", entry_casts=True)).pieces
    nodes = template_of(twins_of(pieces)[0]).graph.node
    writers = {it.output[0]: it.op_type for it in nodes}
    assert [writers[it.input[0]] for it in nodes if it.op_type in ("Sin", "Cos")] == ["Flatten"] * 2
    assert_right(proto, pieces)


def test_a_division_of_whole_numbers_is_no_scale(variant_of):
    def block(g, x):
        whole = g("Cast", g("Mul", norm(g, x), g.floats(3)), to=TensorProto.INT64)
        scores = g("Div", g("MatMul", whole, g("Transpose", whole, perm=[0, 2, 1])), g.ints(64))
        return feed_forward(g, g("MatMul", g("Softmax", g("Cast", scores, to=TensorProto.FLOAT)), x))

    assert_right(proto := stack(*[block] * 3), shared(variant_of(proto, *SHAPES)).pieces)


def test_names_on_the_tensors_of_attributes_do_not_tell_twins_apart(variant_of):
    """PyTorch writes them once a model is over 2 GiB."""

    def pattern(g, x):
        for _ in range(3):
            x = feed_forward(g, x, WIDTH)
            one = numpy_helper.from_array(np.ones(1, np.float32), f"{x}_attr::value")
            x = g("Add", x, g("ConstantOfShape", g("Shape", x), value=one))
        return x

    assert len(twins_of(shared(variant_of(stack(pattern), *SHAPES, **EXTERNAL)).pieces)) == 3
