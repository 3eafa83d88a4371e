"""Large weights inside the model's own file are used where they lie."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from buildprof import InputError
from buildprof.graph.io.load import load_model
from buildprof.graph.io.weights import array_of, data_file_of, extent_of, place, save_for_a_trial, save_model
from buildprof.graph.reference.weight_arrays import weight_arrays
from buildprof.graph.shared_blocks.twin_weights import OwnWeights
from tests.support import noise, parse

SHAPE = (1100, 2001)


def model_with(*arrays):
    proto = parse("g (float[1] x) => (float[?] y) { y = Sum(x) }")
    for number, array in enumerate(arrays):
        proto.graph.initializer.append(numpy_helper.from_array(array, f"w{number}"))
        proto.graph.node[0].input.append(f"w{number}")
    return proto


@pytest.mark.parametrize("kind", ["FLOAT", "FLOAT16", "BFLOAT16", "INT8", "INT4", "DOUBLE"])
def test_they_are_not_held_in_memory_and_are_saved_inline_again(tmp_path, kind):
    values = (3 * noise(*SHAPE)).clip(-7, 7).astype(helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(kind)))
    onnx.save(proto := model_with(noise(3), values), tmp_path / "m.onnx")
    model = load_model(tmp_path / "m.onnx")
    assert not model.weights["w1"].raw_data and not model.has_data_files
    assert array_of(model.weights["w1"], model.source).tobytes() == values.tobytes()
    (fed,) = weight_arrays([model.weights["w1"]], model.source)
    assert fed.flags.aligned and np.array_equal(fed, values.astype(fed.dtype))
    assert (fed.dtype == np.float32) == ("FLOAT" in kind)

    file = save_for_a_trial(model, tmp_path / "out" / "m.onnx")
    assert file.weights_home is None and not data_file_of(file.path).exists()
    assert onnx.load(file.path, load_external_data=False).graph.initializer == proto.graph.initializer


def test_a_file_that_ends_inside_a_weight_is_named_as_truncated(tmp_path):
    (tmp_path / "m.onnx").write_bytes(model_with(noise(*SHAPE)).SerializeToString()[: 2 << 20])
    with pytest.raises(InputError, match="truncated"):
        load_model(tmp_path / "m.onnx")


def test_a_scratch_file_becomes_the_delivered_data_file(tmp_path):
    arrays = [noise(*SHAPE) + shift for shift in range(3)]
    onnx.save(model_with(*arrays), tmp_path / "m.onnx")
    model, before = load_model(tmp_path / "m.onnx"), (tmp_path / "m.onnx").read_bytes()
    first, second, third = model.weights.values()
    own = OwnWeights({"w0": [first], "w1": [second, third]}, model.source, tmp_path / "own.weights")
    own.written()
    assert extent_of(own.tensors["w0"], model.source).path == model.source
    piece = dataclasses.replace(model, weights=own.tensors, has_data_files=True)

    save_model(piece, tmp_path / "out" / "piece.onnx", own.file)
    assert not own.file.exists() and (tmp_path / "m.onnx").read_bytes() == before
    saved = onnx.load(tmp_path / "out" / "piece.onnx").graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(saved[0]), arrays[0])
    np.testing.assert_array_equal(numpy_helper.to_array(saved[1]), np.hstack(arrays[1:]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_weight_that_several_threads_read_arrives_whole(tmp_path, dtype):
    values = np.random.default_rng(0).standard_normal((1031, 9001), np.float32).astype(dtype)
    (tmp_path / "data").write_bytes(bytes(64) + values.tobytes())
    weight = TensorProto(name="w", data_type=helper.np_dtype_to_tensor_dtype(values.dtype), dims=values.shape)
    place(weight, "data", 64, values.nbytes)
    assert np.array_equal(weight_arrays([weight], tmp_path / "model.onnx")[0], values.astype(np.float32))
