"""Models that a plain conversion to FP16 breaks. ONNX's own evaluator judges what is delivered, in real 16 bits."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import buildprof
from buildprof.api.lifecycle import validator
from buildprof.examples.builder import GraphBuilder, value
from tests.support import codes, noise, run_chain

WIDTH = 16


def finished(g, inputs, result, shape, opset=17):
    g.nodes.append(helper.make_node("Identity", [result], ["y"], "last"))
    graph = helper.make_graph(g.nodes, "case", inputs, [value("y", shape=shape)], g.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def head(g, x):
    return g("MatMul", x, g.weight(WIDTH, 4))


def float_token_ids(g, before=lambda g, x: x):
    """As Keras exports take them."""
    rows = g("Gather", g.floats(noise(30_000, WIDTH)), g("Cast", before(g, "x"), to=TensorProto.INT32))
    ids = np.random.default_rng(0).integers(0, 29_000, (1, 8)).astype(np.float32)
    return finished(g, [value("x", shape=[1, 8])], head(g, rows), [1, 8, 4]), {}, ids, "'/Cast"


def shifted_token_ids(g):
    return float_token_ids(g, lambda g, x: g("Add", g("Reshape", x, g.constant(np.int64([1, -1]))), g.floats(3)))


def small_variance(g):
    x = g("Conv", "x", g.floats(noise(WIDTH, WIDTH, 1, 1) * 1e-4))
    x = g("BatchNormalization", x, *(g.floats(np.full(WIDTH, it)) for it in (1, 0, 0, 1e-8)), epsilon=1e-12)
    x = head(g, g("Transpose", x, perm=[0, 2, 3, 1]))
    return finished(g, [value("x", shape=[4, WIDTH, 2, 2])], x, [4, 2, 2, 4]), {}, noise(4, WIDTH, 2, 2), "'/BatchNorm"


def sum_at_max_length(g):
    x = g("Add", g("MatMul", "x", g.weight(WIDTH, WIDTH)), g.floats(40))
    count = g("Cast", g("Gather", g("Shape", "x"), g.constant(np.int64([1]))), to=TensorProto.FLOAT)
    mean = g("Div", g("ReduceSum", x, g.constant(np.int64([1])), keepdims=0), count)
    shapes = {f"{point}_shapes": f"x:1x{size}x{WIDTH}" for point, size in (("min", 1), ("opt", 128), ("max", 2048))}
    model = finished(g, [value("x", shape=[1, "length", WIDTH])], head(g, mean), [1, 4])
    return model, shapes, noise(1, 2048, WIDTH), "'/ReduceSum"


def large_offset(g):
    """The difference is small, and all its digits are lost before it is taken."""
    x = g("Sub", g("Add", g("MatMul", "x", g.weight(WIDTH, WIDTH)), g.floats(3000)), g.floats(3000.5))
    return finished(g, [value("x", shape=[8, WIDTH])], head(g, x), [8, 4]), {}, noise(8, WIDTH), "'/Sub"


CASES = [float_token_ids, shifted_token_ids, small_variance, sum_at_max_length, large_offset]


@pytest.mark.parametrize(
    ("case", "real"), [*((it, None) for it in CASES), (float_token_ids, np.s_[:]), (sum_at_max_length, np.s_[:, :5])]
)
def test_what_fp16_breaks_stays_in_fp32_and_is_named(saved, tmp_path, case, real):
    proto, shapes, x, culprit = case(GraphBuilder())
    if real:
        np.savez(tmp_path / "real.npz", x=x[real])
    settings, inputs = buildprof.Settings(fp16=True), real and tmp_path / "real.npz"
    result = buildprof.diagnose(saved(proto), out=tmp_path / "run", settings=settings, inputs=inputs, **shapes)
    delivered = onnx.load(result.folder / "onnx/model.onnx")
    (actual,), expected = ReferenceEvaluator(delivered).run(None, {"x": x}), run_chain([proto], {"x": x})["y"]
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())
    said = " ".join(it["message"] for it in result.report["findings"] if it["code"].startswith("fp16_"))
    assert culprit in said
    weights = {it.name: it for it in delivered.graph.initializer}
    assert [it.data_type for it in weights.values() if it.dims[:] == [WIDTH, 4]] == [TensorProto.FLOAT16]


def test_a_cache_that_is_written_in_place_keeps_its_type(saved, tmp_path):
    g, shape = GraphBuilder(), [1, 2, 8, WIDTH]
    update = g("MatMul", "x", g.weight(WIDTH, WIDTH))
    g.nodes.append(helper.make_node("TensorScatter", ["cache", update, "at"], ["present"], "write"))
    inputs = [value("x", shape=[1, 2, 1, WIDTH]), value("cache", shape=shape), value("at", TensorProto.INT64, [1])]
    proto = finished(g, inputs, head(g, "present"), [1, 2, 8, 4], opset=24)
    proto.graph.output.append(value("present", shape=shape))
    result = buildprof.diagnose(saved(proto), out=tmp_path / "run", settings=buildprof.Settings(fp16=True))
    assert result.report["result"]["step"] == "as given" and "fp16_converted" in codes(result.report)


def test_the_emulation_needs_no_engine_and_is_done_once(saved, tmp_path, monkeypatch):
    emulate, validate, emulated, early = validator.validate_in_16_bits, validator.Validator.validate, [], []

    def checked_first(self, attempt):
        early.append(self.check_onnx(attempt))
        return validate(self, attempt)

    monkeypatch.setattr(validator, "validate_in_16_bits", lambda *given: emulated.append(given) or emulate(*given))
    monkeypatch.setattr(validator.Validator, "validate", checked_first)
    proto = large_offset(GraphBuilder())[0]
    buildprof.diagnose(saved(proto), out=tmp_path / "run", settings=buildprof.Settings(fp16=True))
    assert early[0].wrong and early[0].overflowing and early[-1] is None
    assert len(emulated) == len(early)


def test_large_inline_weights_are_delivered_inline(saved, tmp_path):
    g, x = GraphBuilder(), noise(2, 64)
    proto = g.model(g.linear(g("Tanh", g.linear("x", 64, 5000)), 5000, 64), [2, 64])
    result = buildprof.diagnose(saved(proto), out=tmp_path / "run", settings=buildprof.Settings(fp16=True))
    delivered = onnx.load(result.folder / "onnx/model.onnx", load_external_data=False)
    large = [it for it in delivered.graph.initializer if len(it.dims) == 2]
    assert large and all(it.raw_data and it.data_type == TensorProto.FLOAT16 for it in large)
    np.testing.assert_allclose(run_chain([delivered], {"x": x})["y"], run_chain([proto], {"x": x})["y"], atol=0.02)
