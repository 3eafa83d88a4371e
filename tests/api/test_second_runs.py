"""A new checkpoint, a deeper sibling and the same command again."""

import json
import os
import shutil
from pathlib import Path

import onnx
import pytest

import buildprof
from buildprof.api.diagnose import one_model as diagnosing
from buildprof.examples.patterns import WIDTH
from buildprof.store.cache import Cache
from buildprof.store.engines import CachedEngine
from buildprof.util.errors import InputError
from tests.api.test_shared_blocks import SHARE_ONLY, assert_computes, compiled
from tests.graph.blocks import feed_forward
from tests.support import codes, mlp, model_of
from tests.trt_worker import host_tensorrt


def checkpoint(folder, seed, depth=3):
    def pattern(g, x):
        x = g("Sigmoid", g("Mul", g.linear(x, WIDTH, WIDTH), g.floats(g.rng.uniform(0.5, 1))))
        for _ in range(depth):
            x = feed_forward(g, feed_forward(g, x, WIDTH), WIDTH, "Erf")
        return g("Softmax", g("Sin", g.linear(g("Cos", x), WIDTH, WIDTH)))

    onnx.save(model_of(pattern, seed=seed), path := folder / f"model-{seed}-{depth}.onnx")
    return path


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        host_tensorrt.offer(folder := tmp_path_factory.mktemp("first"), patch)
        (folder / "strategy.toml").write_text(SHARE_ONLY)
        buildprof.diagnose(checkpoint(folder, 0), out=folder / "run", strategy=folder / "strategy.toml")
    return folder


@pytest.fixture
def again(first, tmp_path, monkeypatch):
    """With a copy of the first run's folder and cache."""
    shutil.copytree(first, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (first / "site", Path(__file__).parents[2]))))
    monkeypatch.setenv("BUILDPROF_CACHE", str(tmp_path / "cache"))
    return lambda model, out="run", **it: buildprof.diagnose(
        model, out=tmp_path / out, strategy=tmp_path / "strategy.toml", **it
    )


def test_the_cache_holds_none_of_the_weights(first):
    held = b"".join(it.read_bytes() for it in (first / "cache").rglob("*") if it.is_file())
    delivered = b"".join(it.read_bytes() for it in (first / "run/engines").iterdir())
    weights = [it.raw_data[:16] for it in onnx.load(first / "model-0-3.onnx").graph.initializer]
    assert len(list(first.glob("cache/compiled/*.engine"))) == 4
    assert all(it in delivered for it in weights) and not any(it in held for it in weights)


def test_new_weights_compile_nothing_and_the_result_before_is_kept(again, tmp_path):
    before = (tmp_path / "run/engines/piece-1.engine").read_bytes()
    (tmp_path / "run/notes.txt").write_text("mine")
    result = again(model := checkpoint(tmp_path, 1))
    assert (compiled(result), result.report["result"]["check"]["status"]) == ([], "matches")
    assert_computes(model, result, "engine")
    assert "the plan 'shared'" in json.dumps(result.report["findings"])
    assert (tmp_path / "run/earlier-result/engines/piece-1.engine").read_bytes() == before
    again(checkpoint(tmp_path, 2))
    assert [it.name for it in tmp_path.glob("run/earlier*")] == ["earlier-result"]
    assert (tmp_path / "run/notes.txt").exists()


def test_a_deeper_model_compiles_nothing(again, tmp_path):
    result = again(model := checkpoint(tmp_path, 1, depth=5), "deeper")
    assert compiled(result) == []
    assert_computes(model, result, "engine")


def test_an_unchanged_model_starts_no_builder(again, tmp_path, monkeypatch):
    monkeypatch.delattr(diagnosing, "diagnose_job")
    record = (tmp_path / "run/events.jsonl").read_bytes()
    assert again(tmp_path / "model-0-3.onnx", jobs=1).outcome == "built"
    assert (tmp_path / "run/events.jsonl").read_bytes() == record
    onnx.save(model_of(mlp, 2), tmp_path / "other.onnx")
    with pytest.raises(InputError, match="another model"):
        again(tmp_path / "other.onnx")


def test_a_lost_engine_is_made_again(again, tmp_path):
    (tmp_path / "run/engines/piece-2.engine").unlink()
    assert_computes(tmp_path / "model-0-3.onnx", again(tmp_path / "model-0-3.onnx"), "engine")


def test_other_flags_build_what_they_change(again, tmp_path):
    result = again(tmp_path / "model-0-3.onnx", settings=buildprof.Settings(optimization_level=1))
    assert result.report["result"]["settings"]["optimization_level"] == 1 and "reused" not in codes(result.report)


def test_cold_ignores_the_cache(again, tmp_path):
    assert len(compiled(again(checkpoint(tmp_path, 1), cold=True))) == 4


def test_the_search_follows_a_known_plan_that_fails(again, tmp_path):
    cache = Cache.of_the_user()
    (path,) = cache.folder.glob("*.plan")
    won = cache.get(path.name, dict)
    won["transforms"][0]["blocks_in_a_piece"] = 100
    cache.put(path.name, won)
    result = again(checkpoint(tmp_path, 1))
    assert result.outcome == "built" and "known_plan_failed" in codes(result.report)


def test_a_wrong_engine_with_a_right_digest_is_caught_and_compiled_again(again, tmp_path):
    cache, engine = Cache.of_the_user(), tmp_path / "engine"
    for path in cache.folder.glob("*.engine"):
        facts, plan = cache.get(path.name, CachedEngine, engine), onnx.load(engine)
        for node in plan.graph.node:
            node.op_type = node.op_type.replace("Sin", "Cos")
        onnx.save(plan, engine)
        cache.put(path.name, facts, engine)
    result = again(model := checkpoint(tmp_path, 1))
    assert len(compiled(result)) == 4
    assert_computes(model, result, "engine")
