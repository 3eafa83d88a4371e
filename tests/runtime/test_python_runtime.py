"""The Python runtime and the manual's sample, from the shipped files alone."""

import ctypes
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import buildprof
from buildprof.examples.catalogue import plain_transformer
from buildprof.examples.patterns import WIDTH
from buildprof.runtime import buildprof_runtime
from buildprof.runtime.buildprof_runtime import ChainError, load
from buildprof.util.errors import InputError
from tests.runtime import host_gpu
from tests.runtime.manual import sample
from tests.support import noise, parse, run_chain
from tests.trt_worker import host_runtime, host_tensorrt

PIECES = [
    "a (float[n,2] x) => (float[n,2] h, int64[2] size) { h = Neg(x) size = Shape(x) }",
    "b (float[n,2] h, float[p,2] past) => (float[m,2] present) { present = Concat<axis=0>(past, h) }",
    "c (float[m,2] present, int64[2] size) => (float[n,2] y) { sum = ReduceSum(present) y = Expand(sum, size) }",
]


class Tensor(np.ndarray):
    def data_ptr(self):
        return self.ctypes.data if self.size else 0  # as in PyTorch


def empty(shape, dtype):
    return np.empty(shape, dtype).view(Tensor)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    driver, real = host_gpu.Driver(), ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, **more: driver if "cuda" in str(name) else real(name, **more))
    monkeypatch.setitem(sys.modules, "tensorrt", host_gpu.tensorrt(driver))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    buildprof_runtime._tensorrt.cache_clear()
    yield driver
    buildprof_runtime._tensorrt.cache_clear()
    sys.modules.pop("buildprof_runtime", None)


def ship(texts, outputs):
    Path("run/engines").mkdir(parents=True, exist_ok=True)
    pieces = []
    for number, model in enumerate(map(parse, texts)):
        model.doc_string = " ".join(it.name for it in model.graph.input if it.name == "size")
        onnx.save(model, Path("run", engine := f"engines/{number}.engine"))
        sides = {"inputs": model.graph.input, "outputs": model.graph.output}
        pieces.append({"engine": engine} | {side: [{"name": it.name} for it in its] for side, its in sides.items()})
    files = {it["engine"]: buildprof_runtime.stamp_of(Path("run", it["engine"])) for it in pieces}
    manifest = {"builder": {}, "outputs": [{"name": it} for it in outputs], "pieces": pieces, "files": files}
    Path("run/manifest.json").write_text(json.dumps(manifest | {"unused_inputs": ["unused"]}))


@pytest.fixture
def shipped(driver):
    ship(PIECES, ["y", "present"])
    shutil.copytree(Path(buildprof_runtime.__file__).parent, "run/runtime")


def bind(chain, **arrays):
    for name, array in arrays.items():
        if name not in chain.outputs:
            chain.set_input_shape(name, array.shape)
        chain.set_tensor_address(name, array.view(Tensor).data_ptr())


def test_the_manuals_sample_grows_a_cache_from_empty_and_captures_nothing(shipped, driver):
    exec(sample("python"), names := {})
    past = empty((0, 2), np.float32)
    for rows in (3, 1, 1):
        inputs = {"x": noise(rows, 2).view(Tensor), "past": past}
        outputs = names["enqueue"](inputs | {"unused": past}, empty, 0)
        driver.cuStreamSynchronize(0)
        wanted = run_chain(list(map(parse, PIECES)), inputs)
        assert list(outputs) == ["y", "present"] and all(np.array_equal(outputs[it], wanted[it]) for it in outputs)
        past = outputs["present"]
    names["context"].close()
    assert (len(past), driver.calls["cuGraphLaunch"], driver.blocks) == (5, 0, {})


def test_a_graph_replays_on_new_values_with_no_wait_until_an_address_changes(shipped, driver):
    x, other, y = (np.ones((2, 2), np.float32) for _ in range(3))
    with load("run") as chain:
        bind(chain, x=x, past=np.empty((0, 2)), y=y)
        for value in (1, 2, 3):
            x[...], waits = value, driver.calls["cuStreamSynchronize"]
            chain.execute_async_v3(77)
            assert (driver.calls["cuStreamSynchronize"] == waits) == chain.uses_graph == (value > 1)
            driver.cuStreamSynchronize(77)
            assert (y == -4 * value).all()
        bind(chain, x=other)
        chain.execute_async_v3(77)
        assert chain.infer({"x": 5 * other, "past": other})["y"].tolist() == [[-16] * 2] * 2
        assert (y == -4).all() and driver.calls["cuGraphLaunch"] == 2
        y[...] = 0
        chain.execute_async_v3(77)
    assert (y == -4).all()


def test_new_values_in_a_shape_tensor_are_new_shapes(driver):
    ship(PIECES[2:], ["y"])
    chain, size, present = load("run"), np.int32([3, 2]), np.ones((1, 2), np.float32)
    bind(chain, size=size, present=present)
    for size[0] in (3, 3, 5):
        assert chain.is_on_host("size") and chain.get_tensor_shape("y") == (size[0], 2)
        chain.execute_async_v3(0)
        driver.cuStreamSynchronize(0)
        assert (host_runtime.array_at(chain.get_tensor_address("y"), size, np.float32) == 2).all()


def test_a_wrong_call_is_refused(shipped):
    chain, x = load("run"), noise(1, 2)
    with pytest.raises(ChainError, match="no input 'z'"):
        bind(chain, z=x)
    bind(chain, x=x)
    with pytest.raises(ChainError, match="'past' has no shape"):
        chain.execute_async_v3(0)
    chain.set_input_shape("past", x.shape)
    with pytest.raises(ChainError, match="'past' has no address"):
        chain.execute_async_v3(0)
    bind(chain, past=x)
    chain.execute_async_v3(0)
    chain.set_tensor_address("past", chain.get_tensor_address("present"))
    with pytest.raises(ChainError, match="'past' lies where 'present' is written next"):
        chain.execute_async_v3(0)
    chain.close()
    with pytest.raises(ChainError, match="closed"):
        chain.infer({"x": x, "past": x})


def test_a_missing_cut_or_foreign_engine_is_refused_by_name(shipped):
    content = (path := Path("run/engines/0.engine")).read_bytes()
    path.write_bytes(content.replace(b"Neg", b"Abs"))
    with pytest.raises(InputError, match=r"0\.engine is not the file"):
        buildprof.load("run")
    with buildprof.load("run", verify=False) as engines:
        assert engines.infer({"x": [[-1, 2]], "past": [[0, 0]]})["y"].tolist() == [[3, 3]]
    path.write_bytes(content[:9])
    with pytest.raises(ChainError, match=r"0\.engine is cut short"):
        load("run")
    path.unlink()
    with pytest.raises(ChainError, match=r"0\.engine is missing"):
        load("run")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}}", "", "is damaged"),
        ('"pieces"', '"parts"', "is damaged"),
        ("engines/1", "../1", "outside its folder"),
        ("engines/1", "/1", "outside its folder"),
        ('"builder"', '"schema": 3, "builder"', "newer than this runtime"),
        ('"builder": {}', '"builder": {"plugins": ["mine.so"]}', r"need plugins \(mine\.so\)"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(shipped, old, new, message):
    (path := Path("run/manifest.json")).write_text(path.read_text().replace(old, new))
    with pytest.raises(ChainError, match=message):
        load("run")


def test_the_documented_files_of_a_real_run_are_enough(driver, tmp_path, monkeypatch):
    host_tensorrt.offer(tmp_path, monkeypatch)
    onnx.save(model := plain_transformer(3), "model.onnx")
    Path("share.toml").write_text('format = 2\n[[step]]\nname = "shared"\naction = "share"\n')
    settings = buildprof.Settings(version_compatible=True)  # which is never run, so its twins take their weights
    buildprof.diagnose("model.onnx", out="made", strategy="share.toml", settings=settings)
    Path("run").mkdir()
    for path in filter(Path.exists, (Path("made", it) for it in ("manifest.json", "engines", "weights", "runtime"))):
        path.rename(Path("run", path.name))
    shutil.rmtree("made")
    assert Path("run/weights").exists() and Path("run/runtime/buildprof_runtime.hpp").exists()
    feeds = {"x": noise(*(it.dim_value for it in model.graph.input[0].type.tensor_type.shape.dim[:2]), WIDTH)}
    exec(sample("python"), names := {})
    y = names["enqueue"]({"x": feeds["x"].view(Tensor)}, empty, 0)["y"]
    driver.cuStreamSynchronize(0)
    with buildprof.load("run", cuda_graph=True) as engines:
        for got in (y, engines.infer(feeds)["y"], engines.infer(feeds)["y"]):
            np.testing.assert_allclose(got, run_chain([model], feeds)["y"], atol=1e-4)


def test_a_size_from_the_data_is_read_again_on_every_run(driver):
    counts = "a (float[2] x) => (int64[2] size) { size = Cast<to=7>(x) }"
    ship([counts, PIECES[2]], ["y"])
    manifest = json.loads(Path("run/manifest.json").read_text())
    manifest["pieces"][1]["data_sizes"] = ["size"]
    Path("run/manifest.json").write_text(json.dumps(manifest))
    chain, present = load("run"), np.ones((1, 2), np.float32)
    bind(chain, x=np.ones(2, np.float32), present=present)
    assert -1 in chain.get_tensor_shape("y")
    for rows in (3, 3, 3, 5):
        assert chain.infer({"x": np.float32([rows, 2]), "present": present})["y"].shape == (rows, 2)
