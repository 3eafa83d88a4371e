"""The Python API, end to end on TensorRT-RTX."""

import json
import shutil

import pytest

import buildprof
from benchmarks.slow_models import make
from buildprof import InputError, Settings
from buildprof.examples.catalogue import plain_transformer
from buildprof.examples.patterns import gather_add, transformer
from tests.graph.test_cuts import SHAPE_CROSSES
from tests.graph.test_large_models import scattered
from tests.graph.test_loading import EXTERNAL, wide
from tests.support import SPLIT_ONLY, assert_same_output, codes, mlp, model_of, parse

RANGE = {"min_shapes": "x:1x2x64", "opt_shapes": "x:2x8x64", "max_shapes": "x:3x16x64"}


def onnx_of(result):
    return [result.folder / piece["onnx"] for piece in result.report["result"]["pieces"]]


@pytest.fixture
def split(tmp_path):
    (tmp_path / "split.toml").write_text(SPLIT_ONLY)
    return lambda model, **options: buildprof.diagnose(
        model, out=tmp_path / "run", strategy=tmp_path / "split.toml", **options
    )


def test_a_model_that_fits_is_built_once_and_left_unchanged(saved, tmp_path):
    path = saved(plain_transformer(1, dynamic=True), "größe 模型.onnx")
    before = path.read_bytes()
    result = buildprof.diagnose(path, out=tmp_path / "my run é", settings=Settings(bf16=True), target="sm86")
    report = result.report
    assert (result.outcome, len(report["trials"]), report["bottleneck"]["verdict"]) == ("built", 1, "none")
    assert {"shapes_guessed", "setting_unsupported"} <= set(codes(report))
    assert report["builder"]["targets"] == ["sm86"]
    assert result.engines[0].read_bytes().startswith(b"vtrt")
    assert path.read_bytes() == before == onnx_of(result)[0].read_bytes()
    assert report == json.loads((result.folder / "report.json").read_bytes())
    assert not (result.folder / "work").exists()
    resumed = buildprof.diagnose(path, out=result.folder, settings=Settings(bf16=True), target="sm86", resume=True)
    assert (resumed.outcome, len(resumed.report["trials"]), resumed.engines[0].exists()) == ("built", 1, True)


def test_a_build_that_would_take_hours_is_rescued_by_cuts(saved, tmp_path):
    (tmp_path / "s.toml").write_text('[[step]]\nname = "as given"\nmodel = "original"\n' + SPLIT_ONLY)
    path = saved(model_of(gather_add, 28))
    result = buildprof.diagnose(path, out=tmp_path / "run", budget="4s", strategy=tmp_path / "s.toml")
    assert (result.outcome, result.report["trials"][0]["status"]) == ("built", "timeout")
    assert len(result.engines) > 1 and result.report["result"]["build_seconds"] <= 4
    assert_same_output(path, onnx_of(result))


def test_a_dynamic_model_splits_and_its_recipe_replays_on_retrained_weights(saved, split, tmp_path):
    shape = ("batch", "length", 64)
    first = split(saved(model_of(transformer, 2, shape=shape)), **RANGE)
    assert_same_output(tmp_path / "model.onnx", onnx_of(first), (3, 5, 64))

    again = buildprof.build(first.folder / "recipe.json", out=tmp_path / "again")
    assert again.report["preparation"] == []
    assert [it.read_bytes() for it in onnx_of(again)] == [it.read_bytes() for it in onnx_of(first)]

    retrained = saved(model_of(transformer, 2, shape=shape, seed=7), "retrained.onnx")
    replayed = buildprof.build(again.folder, model=retrained, out=tmp_path / "retrained")
    assert len(replayed.engines) == len(first.engines) == 2
    assert_same_output(retrained, onnx_of(replayed), (3, 5, 64))

    with pytest.raises(InputError, match="only the weights may differ"):
        buildprof.build(first.folder, model=saved(model_of(mlp, 1), "other.onnx"), out=tmp_path / "other")


def test_a_shape_tensor_crosses_into_a_real_engine_in_two_profiles(saved, split):
    result = split(
        saved(parse(SHAPE_CROSSES)), min_shapes=["x:1x2", "x:6x6"], max_shapes=["x:4x5", "x:8x8"], simplify=False
    )
    assert result.outcome == "built" and "s" in result.report["result"]["pieces"][1]["inputs"]


@pytest.mark.parametrize("pattern", [wide, scattered])
def test_pieces_of_an_external_data_model_stand_alone(saved, split, tmp_path, pattern):
    result = split(saved(model_of(pattern), **EXTERNAL, convert_attribute=True))
    (tmp_path / "weights.bin").unlink()
    assert_same_output(model_of(pattern), onnx_of(result))


@pytest.mark.parametrize("fp16", [False, True])
def test_pieces_build_from_the_weights_in_a_hugging_face_cache(saved, split, tmp_path, fp16):
    saved(model_of(wide), **EXTERNAL)
    blobs, snapshot = tmp_path / "模型 é/blobs", tmp_path / "模型 é/snapshots/main"
    for number, name in enumerate(("model.onnx", "weights.bin")):
        for folder in (blobs, snapshot):
            folder.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to((tmp_path / name).rename(blobs / str(number)))
    result = split(snapshot / "model.onnx", settings=Settings(fp16=fp16))
    copied = sum(it.stat().st_size for it in result.folder.glob("onnx/*.data")) / (blobs / "1").stat().st_size
    assert (result.outcome, round(copied, 1)) == ("built", 0.5 if fp16 else 1)


def test_a_model_that_the_parser_rejects_ends_at_once(saved, tmp_path):
    proto, truth = make("needle_moe_nonzero", layers=2)
    report = buildprof.diagnose(saved(proto), out=tmp_path / "run").report
    assert (report["outcome"], report["result"]) == ("failed", None)
    assert [it["label"] for it in report["trials"][1:]] == ["culprit.onnx"]
    assert "culprit.onnx shows the problem" in (tmp_path / "run/culprit.md").read_text()
    assert set(report["bottleneck"]["nodes"]) == truth.must
    assert codes(report)[0] == "parse_failed"


def test_a_rejected_node_that_folds_away_is_no_failure(saved, tmp_path):
    proto = parse("""g (float[4] x) => (float[1, 2] y) <float[4] pick = {0, 1, 0, 1}> {
        i = NonZero(pick) y = Gather(x, i) }""")
    report = buildprof.diagnose(saved(proto), out=tmp_path / "run").report
    assert (report["outcome"], [trial["status"] for trial in report["trials"]]) == ("built", ["failed", "built"])


def test_running_out_of_memory_is_a_finding_that_blames_no_node(saved, tmp_path):
    report = buildprof.diagnose(saved(model_of(mlp, 2)), out=tmp_path / "run", memory="60M").report
    assert (report["outcome"], report["trials"][0]["status"]) == ("failed", "out_of_memory")
    assert codes(report)[0] == "out_of_memory" and report["bottleneck"]["nodes"] == []


def test_resuming_repeats_no_finished_trial(saved, tmp_path):
    options = {"out": tmp_path / "run", "strategy": "profile"}
    path = saved(model_of(gather_add, 30))
    first = buildprof.diagnose(path, budget=0.5, deadline=5, **options)
    assert first.outcome == "over_budget"
    assert len(buildprof.diagnose(path, budget=0.5, deadline=5, resume=True, **options).report["trials"]) == 1
    longer = first.report["trials"][0]["seconds"] + 1
    assert (
        len(buildprof.diagnose(path, budget=longer, deadline=longer + 3, resume=True, **options).report["trials"]) == 2
    )
    with pytest.raises(InputError, match="not the one"):
        buildprof.diagnose(saved(model_of(mlp, 1), "other.onnx"), resume=True, **options)
    with pytest.raises(InputError, match="began with TensorRT-RTX"):
        buildprof.diagnose(path, target="sm86", resume=True, **options)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda recipe: recipe["settings"].update(plugins=["evil.so"]), "Name each with --plugin"),
        (lambda recipe: recipe["pieces"][0].update(onnx="../model.onnx"), "outside its folder"),
        (lambda recipe: recipe["model"].update(path="moved.onnx"), "--model"),
        (lambda recipe: recipe.pop("pieces"), "not a whole recipe"),
    ],
)
def test_a_recipe_is_not_trusted(tmp_path, edit, message):
    from tests.schema.test_stored_formats import STORED

    path = shutil.copytree(STORED, tmp_path / "stored") / "run/recipe.json"
    recipe = json.loads(path.read_text())
    edit(recipe)
    path.write_text(json.dumps(recipe))
    with pytest.raises(InputError, match=message):
        buildprof.build(path, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [["max"], ["opt", "max"], ["min"], ["opt"], ["min", "max"]], ids="+".join)
def test_one_bound_of_a_range_without_the_other_gets_a_warning(saved, tmp_path, flags):
    model = saved(parse("g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"))
    result = buildprof.diagnose(model, out=tmp_path / "run", **{f"{it}_shapes": "x:2x4" for it in flags})
    assert ("shapes_bound_missing" in codes(result.report)) == (("min" in flags) != ("max" in flags))
