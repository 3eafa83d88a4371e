"""Blocks that are compiled once, from the model to the delivered folder, and again from its recipe."""

import json
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import buildprof
from buildprof import Settings
from buildprof.examples.catalogue import plain_transformer
from buildprof.examples.patterns import LENGTH, WIDTH, transformer
from buildprof.schema.events import Delivered
from buildprof.search.scheduler import Scheduler
from buildprof.store.journal import read_run
from tests.support import SPLIT_ONLY, cli, codes, model_of, noise, run_chain, run_delivered
from tests.trt_worker import host_tensorrt

SHARE_ONLY = 'format = 2\n[[step]]\nname = "shared"\naction = "share"\nmodel = "original"\n'
FEEDS = {"x": noise(1, LENGTH, WIDTH)}


def layers(folder, seed=0):
    onnx.save(model_of(transformer, 3, seed=seed), path := folder / f"model-{seed}.onnx")
    return path


def diagnose(folder, strategy=SHARE_ONLY, **options):
    (folder / "strategy.toml").write_text(strategy)
    return buildprof.diagnose(layers(folder), out=folder / "run", strategy=folder / "strategy.toml", **options)


def roles(result):
    return [trial["role"] for trial in result.report["trials"]]


def compiled(result):
    return [it["label"] for it in result.report["trials"] if it["role"] != "refit" and not it["cached"]]


def manifest_of(result):
    return json.loads((result.folder / "manifest.json").read_bytes())


def assert_computes(model, result, files):
    got = run_delivered(result.folder, FEEDS, files)["y"]
    np.testing.assert_allclose(got, run_chain([model], FEEDS)["y"], atol=1e-4)


@pytest.fixture(scope="module")
def by_inputs(tmp_path_factory):
    """Built by TensorRT-RTX, for a GPU that is not here."""
    return diagnose(tmp_path_factory.mktemp("inputs"), target="sm86")


@pytest.fixture(scope="module")
def by_refit(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        host_tensorrt.offer(folder := tmp_path_factory.mktemp("refit"), patch)
        return diagnose(folder)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    host_tensorrt.offer(tmp_path, monkeypatch)


def test_with_no_gpu_twins_share_one_engine_and_the_manifest_says_where_their_weights_lie(by_inputs):
    twins = [it for it in manifest_of(by_inputs)["pieces"] if it["weights"]]
    assert (by_inputs.outcome, len(twins), len({it["engine"] for it in twins})) == ("built", 3, 1)
    assert len(roles(by_inputs)) == len(list(by_inputs.folder.glob("engines/*"))) == 1
    for twin in twins:
        own = {
            it.name: onnx.numpy_helper.to_array(it)
            for it in onnx.load(by_inputs.folder / twin["onnx"]).graph.initializer
        }
        for it in twin["weights"]:
            stored = np.fromfile(by_inputs.folder / it["file"], np.uint8, it["bytes"], offset=it["offset"])
            assert np.array_equal(stored.view(it["dtype"]).reshape(it["shape"]), own[it["name"]])
    assert_computes(by_inputs.folder.parent / "model-0.onnx", by_inputs, "onnx")
    assert "triton_skipped" in codes(by_inputs.report)


def test_one_block_is_compiled_and_each_twin_is_refitted(by_refit):
    assert (by_refit.report["result"]["check"]["status"], roles(by_refit).count("refit")) == ("matches", 3)
    assert roles(by_refit).count("piece") == 1
    for files in ("engine", "onnx"):
        assert_computes(by_refit.folder.parent / "model-0.onnx", by_refit, files)


def test_run_checks_the_delivered_twins(by_refit, stand_in):
    assert json.loads(cli("run", by_refit.folder, "--json").stdout)["status"] == "matches"


@pytest.mark.parametrize("way", ["by_inputs", "by_refit"])
def test_a_reader_of_schema_1_stops_and_computes_nothing_wrong(request, way):
    result = request.getfixturevalue(way)
    manifest = manifest_of(result)
    assert manifest["schema"] == 2
    with pytest.raises(KeyError):  # it joins pieces by `name`
        run_chain([result.folder / it["onnx"] for it in manifest["pieces"]], FEEDS)
    bindings = [it for piece in manifest["pieces"] for it in (*piece["inputs"], *piece["outputs"])]
    assert {it["name"] for it in bindings if it["name"] != it["tensor"]}.isdisjoint(it["tensor"] for it in bindings)


@pytest.fixture(scope="module")
def after_a_missed_weight(by_refit, tmp_path_factory):
    """A run in which each refit overlooks the last bias of its block, and a replay of `by_refit` that does too."""
    twin = next(it for it in manifest_of(by_refit)["pieces"] if it["inputs"][0]["name"] != it["inputs"][0]["tensor"])
    last = onnx.load(by_refit.folder / twin["onnx"]).graph.initializer[-1]
    with pytest.MonkeyPatch.context() as patch:
        host_tensorrt.offer(folder := tmp_path_factory.mktemp("missed"), patch)
        patch.setenv(host_tensorrt.OVERLOOKED, last.name)
        return diagnose(folder), buildprof.build(by_refit.folder, out=folder / "again")


def test_a_refit_that_misses_one_weight_fails_the_check(after_a_missed_weight):
    result, replay = after_a_missed_weight
    assert "engine_wrong" in codes(result.report) and result.report["result"]["check"]["status"] == "matches"
    assert any(it["weights"] for it in manifest_of(result)["pieces"])
    assert (replay.outcome, replay.engines, "no_right_engine" in codes(replay.report)) == ("failed", [], True)


def test_retrained_weights_are_refitted_and_nothing_is_compiled(by_refit, stand_in, tmp_path):
    result = buildprof.build(by_refit.folder, model=(retrained := layers(tmp_path, 7)), out=tmp_path / "again")
    assert not compiled(result) and "other_weights" in codes(result.report)
    assert_computes(retrained, result, "engine")
    once_more = buildprof.build(result.folder, model=layers(tmp_path, 8), out=tmp_path / "once more")
    assert (once_more.outcome, compiled(once_more)) == ("built", [])


def test_an_engine_that_was_touched_is_compiled_again(by_refit, stand_in, tmp_path):
    first = buildprof.build(by_refit.folder, out=tmp_path / "first")
    assert "other_weights" not in codes(first.report)
    for engine in first.engines:
        engine.write_bytes(engine.read_bytes()[:100])
    result = buildprof.build(first.folder, model=(retrained := layers(tmp_path, 7)), out=tmp_path / "again")
    assert "piece" in roles(result)
    assert_computes(retrained, result, "engine")


def test_with_no_gpu_retrained_weights_are_the_ones_delivered(by_inputs, tmp_path):
    result = buildprof.build(by_inputs.folder, model=(retrained := layers(tmp_path, 7)), out=tmp_path / "again")
    assert (result.outcome, "other_weights" in codes(result.report)) == ("built", True)
    assert_computes(retrained, result, "onnx")


def test_a_recipe_that_refits_is_replayed_where_nothing_can(by_refit, tmp_path):
    result = buildprof.build(by_refit.folder, builder="rtx", target="sm86", out=tmp_path / "again")
    assert result.outcome == "built" and any(it["weights"] for it in manifest_of(result)["pieces"])


def test_with_refit_every_weight_keeps_its_name_and_type(stand_in, tmp_path):
    steps = f'{SHARE_ONLY}[[step]]\nname = "rolled"\naction = "roll"\n[[step]]\nname = "simplified"\n{SPLIT_ONLY}'
    result = diagnose(tmp_path, steps, settings=Settings(refit=True, fp16=True))

    def weights(*files):
        return {it.name: (it.data_type, it.raw_data) for file in files for it in onnx.load(file).graph.initializer}

    assert result.outcome == "built" and weights(*result.engines) == weights(tmp_path / "model-0.onnx")


@pytest.mark.parametrize("share_gpu", [True, False])
def test_replaying_a_recipe_keeps_share_gpu(by_inputs, tmp_path, share_gpu):
    recipe = json.loads((by_inputs.folder / "recipe.json").read_bytes())
    recipe["model"]["path"] = str(by_inputs.folder.parent / "model-0.onnx")
    (tmp_path / "recipe.json").write_text(json.dumps(recipe | {"share_gpu": share_gpu}))
    again = buildprof.build(tmp_path / "recipe.json", out=tmp_path / "again")
    assert json.loads((again.folder / "recipe.json").read_bytes())["share_gpu"] is share_gpu


def test_the_report_advises_a_cuda_graph(by_inputs):
    assert "one CUDA graph" in (by_inputs.folder / "report.md").read_text()


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_baseline_has_no_deadline_and_its_engine_is_kept(tmp_path, monkeypatch, interrupted):
    def run(scheduler, to_its_end=Scheduler.run):
        to_its_end(scheduler)
        if interrupted:  # as during the probes that follow
            raise KeyboardInterrupt

    monkeypatch.setattr(Scheduler, "run", run)
    onnx.save(plain_transformer(40), model := tmp_path / "model.onnx")
    (strategy := tmp_path / "strategy.toml").write_text(
        SHARE_ONLY.replace("[[", '[[step]]\nname = "own"\nmodel = "original"\n[[')
    )
    options = {"first": True, "strategy": strategy, "jobs": 2, "baseline": True}
    with pytest.raises(KeyboardInterrupt) if interrupted else nullcontext():
        buildprof.diagnose(model, out=(out := tmp_path / "run"), **options)
    report = json.loads((out / "report.json").read_bytes())
    own = report["trials"][0]
    assert (own["label"], own["status"], report["result"]["step"]) == ("own", "built", "shared")
    assert json.loads((out / "events.jsonl").read_bytes().splitlines()[0]).get("deadline") is None
    assert (out / "baseline.engine").stat().st_size > max(it.stat().st_size for it in out.glob("engines/*.engine"))


def test_what_was_said_of_a_chain_is_dropped_when_another_result_replaces_it(by_inputs):
    run = read_run(by_inputs.folder / "events.jsonl")
    before = {it.code for it in run.findings}
    run.apply(Delivered(replace(run.delivery, pieces=run.delivery.pieces[:1])))
    assert before - {it.code for it in run.findings} == {"triton_skipped"}
