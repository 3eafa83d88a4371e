"""What was stored must open in every later release: never regenerate tests/data/format-*.

format-1 is from the first release. format-2 has shared blocks; its `refitted` run used
tests/trt_worker/host_tensorrt.py. format-3 has runs with no budget, and recipes that list transforms.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import buildprof
from buildprof import InputError
from buildprof.api.build.recipe_step import transforms_of
from buildprof.api.report import write_reports
from buildprof.schema.manifest import Manifest
from buildprof.schema.recipe import read_recipe
from buildprof.schema.shapes import POINTS
from buildprof.search.strategy import load_strategy
from buildprof.store.journal import read_run
from tests.support import assert_same_output, noise, run_chain, run_delivered

STORED = Path(__file__).parents[1] / "data" / "format-1"
SHARED = STORED.with_name("format-2")
TRANSFORMS = ("Simplify", "Rewrite", "Partition", "ShareBlocks")
SHARED_RUNS = ("weights-as-inputs", "refitted")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def assert_holds(new, old, path="report"):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, f"{path}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), path
        for one, other in zip(new, old, strict=True):
            assert_holds(one, other, path)
    else:
        assert new == old, path


@pytest.mark.parametrize("run", ["run", "checked-run"])
def test_a_stored_run_still_gives_all_of_its_report(stored, run):
    old = json.loads((stored / run / "report.json").read_text())
    del old["summary"]  # prose
    assert_holds(write_reports(stored / run).report, old)


def assert_every_key_is_known(folder):
    old = json.loads((folder / "manifest.json").read_text())
    assert_holds(json.loads(msgspec.json.encode(msgspec.convert(old, Manifest))), old)
    old, recipe = json.loads((path := folder / "recipe.json").read_text()), read_recipe(path)
    new = json.loads(msgspec.json.encode(recipe))
    if old["schema"] < 3:  # which lists what was done as transforms
        done = {name: [it for it in new["transforms"] if it["transform"] == name] for name in TRANSFORMS}
        new |= {"simplifiers": None, "cuts": [], "entry_casts": False, "rewrites": done["Rewrite"]}
        new |= {"shared_blocks": next(iter(done["ShareBlocks"]), None)}
        new |= {key: value for it in done["Simplify"] + done["Partition"] for key, value in it.items()}
        if new["shared_blocks"]:  # its cuts were only for people to read
            new |= {key: old[key] for key in ("cuts", "entry_casts") if key in old}
    assert_holds(new, old)
    assert len(transforms_of(recipe, path)) == len(new["transforms"])


def test_every_stored_key_is_still_known():
    assert_every_key_is_known(STORED / "checked-run")


def test_a_stored_run_resumes_and_its_files_are_known_by_its_record(stored):
    (stored / "run/onnx/mine.onnx").write_text("mine")
    start = read_run(stored / "run/events.jsonl").start
    shapes = {f"{it}_shapes": "x:" + "x".join(map(str, getattr(start.profiles[0]["x"], it))) for it in POINTS}
    result = buildprof.diagnose(stored / "model.onnx", out=stored / "run", resume=True, **shapes)
    assert result.outcome == "built"
    assert sorted(it.name for it in (stored / "run/onnx").iterdir()) == ["mine.onnx", "model.onnx"]
    opening = json.loads((stored / "run/events.jsonl").read_text().splitlines()[0])
    assert (start.format, opening["format"]) == (1, 3)  # an earlier release looks only there


def test_a_stored_recipe_still_builds(stored):
    result = buildprof.build(stored / "run/recipe.json", out=stored / "again")
    pieces = [result.folder / piece["onnx"] for piece in result.report["result"]["pieces"]]
    assert len(pieces) == 2
    assert_same_output(stored / "model.onnx", pieces, (2, 8))


def test_a_stored_strategy_still_loads():
    steps = load_strategy(STORED / "strategy.toml").steps
    assert (steps[0].model, steps[-1].action, steps[-1].set) == ("original", "split", {"optimization_level": 0})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("name", "read"), [("run/recipe.json", read_recipe), ("strategy.toml", load_strategy)])
def test_files_that_users_edit_read_the_same_as_windows_saves_them(stored, name, read, encoding):
    path = stored / name
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read(path) == read(STORED / name)


def test_a_record_reads_the_same_with_windows_line_ends(stored):
    path = stored / "run/events.jsonl"
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert read_run(path) == read_run(STORED / "run/events.jsonl")


def test_a_record_that_is_cut_short_reads_as_interrupted(stored):
    path = stored / "run/events.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    run = read_run(path)
    assert (run.outcome, len(run.trials)) == ("interrupted", len(read_run(STORED / "run/events.jsonl").trials))


@pytest.mark.parametrize(
    ("name", "read", "old", "new"),
    [
        ("run/recipe.json", read_recipe, '"schema": 1', '"schema": 99'),
        ("run/events.jsonl", read_run, '"format":1', '"format":99'),
        ("strategy.toml", load_strategy, "format = 1", "format = 99"),
    ],
)
def test_a_newer_format_asks_for_an_upgrade(stored, name, read, old, new):
    path = stored / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match="newer buildprof"):
        read(path)


@pytest.mark.parametrize("run", SHARED_RUNS)
def test_a_stored_run_of_shared_blocks_still_gives_its_report_and_every_key_is_known(tmp_path, run):
    folder = shutil.copytree(SHARED / run, tmp_path / run)
    assert_every_key_is_known(folder)
    old = json.loads((folder / "report.json").read_text())
    del old["summary"]
    assert_holds(write_reports(folder).report, old)
    assert read_run(folder / "events.jsonl").start.format == 2
    twins = [piece for piece in read_run(folder / "events.jsonl").delivery.pieces if piece.tensors]
    assert [bool(piece.weights) for piece in twins] == [run == "weights-as-inputs"] * 3


@pytest.mark.parametrize("run", SHARED_RUNS)
def test_a_stored_recipe_of_shared_blocks_still_builds(tmp_path, run):
    result = buildprof.build(SHARED / run / "recipe.json", builder="rtx", target="sm86", out=tmp_path / "again")
    feeds = {"x": noise(2, 4)}
    got, expected = run_delivered(result.folder, feeds), run_chain([SHARED / "model.onnx"], feeds)
    assert got["y"] == pytest.approx(expected["y"], abs=1e-5)
    assert len(result.report["trials"]) < len(result.report["result"]["pieces"])


def test_a_stored_strategy_that_shares_blocks_still_loads():
    assert "share" in [step.action for step in load_strategy(SHARED / "strategy.toml").steps]


@pytest.mark.parametrize(("run", "transform"), [("shared", "ShareBlocks"), ("mended", "Mend")])
def test_a_stored_run_with_no_budget_opens_whole_and_its_recipe_builds(tmp_path, run, transform):
    folder = shutil.copytree(STORED.with_name("format-3"), tmp_path / "stored") / run
    assert_every_key_is_known(folder)
    old = json.loads((folder / "report.json").read_text())
    del old["summary"]
    assert_holds(write_reports(folder).report, old)
    assert (old["budget_seconds"], read_run(folder / "events.jsonl").start.format) == (None, 3)
    again = buildprof.build(folder / "recipe.json", builder="rtx", target="sm86", out=tmp_path / "again")
    done = read_recipe(again.folder / "recipe.json").transforms
    assert (again.outcome, done[-1]["transform"]) == ("built", transform)


def test_a_stored_strategy_that_mends_still_loads():
    assert "mend" in [step.action for step in load_strategy(STORED.with_name("format-3") / "strategy.toml").steps]
