"""The shapes that are taken from sibling models, configs and --inputs."""

import json

import numpy as np
import onnx
import pytest

from buildprof.api.diagnose.surroundings import Surroundings
from buildprof.graph.io.load import load_model
from buildprof.schema.shapes import parse_profiles
from tests.support import parse

ENCODER = """g (float[batch, 8, 600] input_features) => (float[batch, frames, 8] last_hidden_state) {
    pooled = MaxPool<kernel_shape = [2], strides = [2]>(input_features)
    last_hidden_state = Transpose<perm = [0, 2, 1]>(pooled)
}"""
DECODER = "int64[batch, tokens] input_ids, float[batch, heard, 8] encoder_hidden_states"
STEP = (
    "int64[batch, tokens] input_ids, float[batch, 2, past, 4] past_decoder_key, float[batch, 2, ?, 4] past_encoder_key"
)
IMAGE = "float[batch, channels, height, width] pixel_values"


def taking(inputs):
    first = inputs.split("] ")[1].split(",")[0]
    return f"g ({inputs}) => (float[] y) {{ y = Cast<to = 1>({first}) }}"


@pytest.fixture
def found(tmp_path):
    def find(graph, files, name="model.onnx", shapes=None, inputs=None):
        for path, content in {name: graph, **files}.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            if path.endswith(".onnx"):
                onnx.save(parse(content), tmp_path / path)
            else:
                (tmp_path / path).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        if inputs:
            np.savez(tmp_path / "inputs.npz", **inputs)
        around = Surroundings(inputs and tmp_path / "inputs.npz")
        (profile,), findings = around.profiles(load_model(tmp_path / name), parse_profiles(shapes, None, None, None))
        return {name: str(it) for name, it in profile.items()}, {it.code: it.message for it in findings}

    return find


def test_decoders_take_what_the_encoder_gives_and_a_whole_transcript(found):
    files = {"encoder_model.onnx": ENCODER, "config.json": {"max_target_positions": 200}}
    shapes, said = found(taking(DECODER), files)
    assert shapes == {"input_ids": "1x1 / 1x64 / 4x200", "encoder_hidden_states": "1x300x8 / 1x300x8 / 4x300x8"}
    assert "heard 300 (last_hidden_state of encoder_model.onnx)" in said["shapes_found"]
    assert "max_target_positions in config.json" in said["shapes_found"]
    assert "batch" in said["shapes_guessed"] and "heard" not in said["shapes_guessed"]
    assert found(taking(STEP), files)[0] == {
        "input_ids": "1x1 / 1x1 / 4x1",
        "past_decoder_key": "1x2x1x4 / 1x2x64x4 / 4x2x199x4",
        "past_encoder_key": "1x2x300x4 / 1x2x300x4 / 4x2x300x4",
    }


def test_of_two_encoders_that_of_the_decoders_width_counts(found):
    files = {"a_encoder.onnx": ENCODER.replace("8", "4").replace("600", "50"), "b_encoder.onnx": ENCODER}
    assert found(taking(DECODER), files)[0]["encoder_hidden_states"].endswith("4x300x8")


def test_flags_win(found):
    files = {"encoder_model.onnx": ENCODER, "config.json": {"max_target_positions": 200}}
    shapes, _ = found(taking(DECODER), files, shapes="encoder_hidden_states:2x7x8")
    assert shapes == {"input_ids": "2x1 / 2x64 / 2x200", "encoder_hidden_states": "2x7x8"}


@pytest.mark.parametrize(
    ("preprocessor", "expected"),
    [
        ({"size": {"shortest_edge": 800, "longest_edge": 1333}}, "1x3x200x200 / 1x3x800x800 / 4x3x1333x1333"),
        ({"size": {"height": 384, "width": 512}}, "1x3x384x512 / 1x3x384x512 / 4x3x384x512"),
        ({"size": {"shortest_edge": 64}, "do_center_crop": True, "crop_size": 48}, "1x3x48x48 / 1x3x48x48 / 4x3x48x48"),
        (json.dumps({"size": 96}).encode("utf-16"), "1x3x96x96 / 1x3x96x96 / 4x3x96x96"),
        *((bad, "1x3x224x224 / 1x3x224x224 / 4x3x224x224") for bad in (b"{", [1], {"size": -1}, {"size": "large"})),
    ],
)
def test_images(found, preprocessor, expected):
    assert found(taking(IMAGE), {"preprocessor_config.json": preprocessor})[0] == {"pixel_values": expected}


def test_a_vae_works_at_its_denoisers_size(found):
    vae = {"latent_channels": 4, "block_out_channels": [1, 2, 3], "sample_size": 256}
    files = {"unet/config.json": {"sample_size": 24}, "vae/config.json": vae}
    assert found(taking("float[1, 3, h, w] sample"), files, "vae/model.onnx")[0] == {"sample": "1x3x96x96"}
    assert found(taking("float[1, 4, h, w] latent_sample"), files, "vae/model.onnx")[0] == {
        "latent_sample": "1x4x24x24"
    }


def test_a_config_that_the_graph_refutes_gives_way(found):
    graph = """g (int64[1, n] input_ids) => (int64[1, n] y) <int64[1, 3] table = {0, 1, 2}> {
        y = Add(input_ids, table)
    }"""
    shapes, said = found(graph, {"config.json": {"n_positions": 512}})
    assert shapes["input_ids"].endswith("1x3") and "changed so that the model runs" in said["shapes_found"]


def test_the_users_inputs_are_held(found):
    inputs = {"pixel_values": np.zeros((6, 3, 40, 56), np.float32)}
    shapes, said = found(taking(IMAGE), {}, inputs=inputs)
    assert shapes == {"pixel_values": "1x3x40x56 / 6x3x40x56 / 6x3x40x56"}
    assert "width 56 (--inputs)" in said["shapes_found"] and "shapes_guessed" not in said


def test_a_config_that_is_not_json_is_named(found):
    _, said = found(taking(IMAGE), {"preprocessor_config.json": b'{"size": 96,}'})
    assert "preprocessor_config.json" in said["config_unreadable"] and "shapes_guessed" in said
