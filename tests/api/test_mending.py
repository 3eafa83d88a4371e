"""Models that TensorRT-RTX refuses, from the command to the engine."""

import json

import numpy as np
import onnx
import pytest

import buildprof
from benchmarks import refused_models as cases
from benchmarks.mends import example_for
from benchmarks.small_net import Net
from buildprof.graph.mends import col2im
from buildprof.graph.mends.checked import mended_variant
from tests.support import codes, run_chain, run_delivered


def message(result, code):
    return next(it["message"] for it in result.report["findings"] if it["code"] == code)


def assert_like_the_twin(make, folder):
    twin, feeds = make(fixed=True), example_for(make())
    delivered = onnx.load(folder / "onnx" / "model.onnx")
    assert (delivered.graph.input, delivered.graph.output) == (twin.graph.input, twin.graph.output)
    np.testing.assert_allclose(run_delivered(folder, feeds)["result"], run_chain([twin], feeds)["result"], atol=1e-4)


@pytest.mark.parametrize("make", cases.MENDED)
def test_each_case_is_mended_and_matches_its_twin(make, variant_of):
    feeds = example_for(make())
    shapes = ",".join(f"{name}:{'x'.join(map(str, it.shape))}" for name, it in feeds.items())
    variant = mended_variant(variant_of(make(), opt=shapes), ["ScatterElements"], {})
    assert not variant.unchecked and ("onnxruntime refuses" in variant.account()) == (make in cases.INVALID)
    actual, expected = (run_chain([it], feeds)["result"] for it in (variant.model.source, make(fixed=True)))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def prefixed(make):
    return onnx.compose.add_prefix(make(), f"{make.__name__}_")


def all_in_one():
    """Each case's nodes, side by side."""
    models = [make() if make is cases.if_paired_states else prefixed(make) for make in cases.MENDED]
    parts = {
        part: [it for model in models for it in getattr(model.graph, part)]
        for part in ("node", "input", "output", "initializer")
    }
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(onnx.GraphProto(name="all", **parts), opset_imports=opsets, ir_version=9)


def test_mending_goes_on_until_every_case_builds_and_the_recipe_does_it_again(saved, tmp_path):
    model = saved(all_in_one())
    shapes = "mixed_ints_concat_frame:1x3x8x8,sequence_split_tokens:2x6x16"
    result = buildprof.diagnose(model, out=tmp_path / "run", shapes=shapes)
    assert result.outcome == "built" and len(result.engines) == 1
    assert "In the source: " in message(result, "model_mended") and "step_failed" not in codes(result.report)
    recipe = json.loads((tmp_path / "run" / "recipe.json").read_bytes())
    assert [it["transform"] for it in recipe["transforms"]] == ["Mend"]
    (tmp_path / "run" / "onnx" / "model.onnx").unlink()
    assert buildprof.build(tmp_path / "run" / "recipe.json", out=tmp_path / "again").outcome == "built"


def test_a_mode_input_is_pinned_only_with_permission(saved, tmp_path):
    np.savez(tmp_path / "in.npz", **example_for(cases.if_mode_input()))
    model, flags = saved(cases.if_mode_input()), {"shapes": "chunk:1x32,memory:1x8", "inputs": tmp_path / "in.npz"}
    refused = buildprof.diagnose(model, out=tmp_path / "refused", simplify=False, **flags)
    assert refused.outcome == "failed" and "--allow values" in message(refused, "not_mended")
    assert refused.report["bottleneck"]["trial"] == 1 and "onnxruntime" not in message(refused, "build_failed")
    result = buildprof.diagnose(model, out=tmp_path / "run", allow="values", **flags)
    assert "'rate' is 48000" in message(result, "contract_changed")
    assert_like_the_twin(cases.if_mode_input, tmp_path / "run")


def test_the_op_that_stops_a_mended_model_is_named(saved, tmp_path):
    n = Net()
    x = n.op("Transpose", n.input("pixels", [4, 4], onnx.TensorProto.UINT8))
    model = saved(n.model(n.op("Det", n.op("Cast", x, to=onnx.TensorProto.FLOAT)), []))
    result = buildprof.diagnose(model, out=tmp_path / "run")
    assert result.outcome == "failed" and "'/Det_2' (Det)" in message(result, "parse_failed")


def test_a_mend_that_changes_the_outputs_is_set_aside(saved, tmp_path, monkeypatch):
    right = col2im.mend
    monkeypatch.setattr(col2im, "mend", lambda node, draft: [draft.add("Neg", *right(node, draft))])
    result = buildprof.diagnose(saved(cases.col2im_patches()), out=tmp_path / "run")
    assert result.outcome == "failed" and "mend_set_aside" in codes(result.report)


def test_a_mend_is_kept_where_the_model_only_magnifies_its_rounding(variant_of):
    n = Net()
    spectrum = n.op("DFT", n.input("frames", [1, 20, 1]), axis=1)
    model = n.model(n.op("Sin", n.op("Mul", spectrum, n.real(1e7))), [1, 20, 2])
    assert "magnifies" in mended_variant(variant_of(model), [], {}).account()


def test_two_engines_read_a_size_that_the_data_decide_between_them(saved, tmp_path):
    examples = [example_for(cases.resize_by_durations()) | {"logits": np.full(8, it, np.float32)} for it in (0, 9, -2)]
    np.savez(tmp_path / "in.npz", **examples[0])
    model = saved(cases.resize_by_durations())
    result = buildprof.diagnose(model, out=tmp_path / "run", inputs=tmp_path / "in.npz")
    assert len(result.engines) == 2 and "from 1 to 80" in message(result, "contract_changed")
    manifest = json.loads((tmp_path / "run/manifest.json").read_bytes())
    assert [it["name"] for it in (*manifest["inputs"], *manifest["outputs"])] == ["logits", "voice", "result"]
    (size,) = (it for it in manifest["pieces"][1]["inputs"] if it["shape_tensor"])
    assert manifest["pieces"][1]["data_sizes"] == [size["name"]] and size["profiles"][0]["max"] == [80]
    for feeds in examples:
        pieces = sorted((tmp_path / "run/onnx").glob("*.onnx"))
        np.testing.assert_allclose(run_chain(pieces, feeds)["result"], run_chain([model], feeds)["result"], atol=1e-5)
    assert buildprof.build(tmp_path / "run/recipe.json", out=tmp_path / "again").outcome == "built"
    short = buildprof.diagnose(model, out=tmp_path / "short", inputs=tmp_path / "in.npz", max_data_size=39)
    assert short.outcome == "failed" and "40 to 40" in message(short, "data_size_out_of_range")


def test_a_model_that_builds_is_not_touched(saved, tmp_path):
    result = buildprof.diagnose(saved(cases.squeeze_if()), out=tmp_path / "run")
    assert result.report["result"]["step"] == "as given" and "model_mended" not in codes(result.report)
