"""A run deletes only what it wrote, and replaces its result all at once."""

import errno
import itertools
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from msgspec.structs import replace

from buildprof import InputError
from buildprof.schema.events import Delivered, TrialStarted
from buildprof.store.journal import Journal, read_run
from buildprof.store.run_folder import RunFolder, default_folder
from tests.schema.test_stored_formats import STORED

RUN = read_run(STORED / "run/events.jsonl")
DIGEST = RUN.start.model.digest
NAMES = (
    *("events.jsonl", "report.md", "recipe.json", "manifest.json", "culprit.md", "notes.txt", ".lock", "a.1.partial"),
    *("engines/model.engine", "engines/piece-1.engine", "engines/mine.engine", "onnx/model.onnx", "weights/w.bin"),
    *("logs/trial-001.log", "logs/train.log", "work/trial-001.engine", "work/deep/data.npz", "triton/m/config.pbtxt"),
)


def claim(path, *, resume=False, overwrite=False, inputs=()):
    return RunFolder(path).claimed(resume=resume, overwrite=overwrite, inputs=inputs)


def result_files(label, pieces):
    stems = ["model"] if pieces == 1 else [f"piece-{at + 1}" for at in range(pieces)]
    names = [name for it in stems for name in (f"engines/{it}.engine", f"onnx/{it}.onnx")]
    return {name: f"{label} {name}" for name in (*names, "recipe.json", "manifest.json")}


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def act_out_a_run(root, label, pieces, *, resume=False, overwrite=False):
    """All that a run does to its folder, with no builder."""
    folder = RunFolder(root)
    with folder.claimed(resume=resume, overwrite=overwrite, inputs=()):
        earlier = read_run(folder.events) if folder.has_begun else None
        with closing(Journal(folder.events, RUN.start, 0, folder.hear, earlier)) as journal:
            number = len(journal.run.trials) + 1
            journal.emit(TrialStarted(number, "", "whole", "", None, 1, RUN.start.settings))
            for path in (folder.log(number), folder.trial_engine(number), folder.work / f"{'0' * 16}.onnx"):
                path.write_text("the run's")
            with folder.new_result() as staged:
                for name, text in result_files(label, pieces).items():
                    put(staged / name, text)
                folder.list_result(staged)
                journal.emit(Delivered(replace(RUN.delivery, step=label, jobs=pieces)))
        folder.clear_work(keep_engines=False)
        with folder.writing("report.md") as partial:
            partial.write_text(label)


def texts(root):
    return {it.relative_to(root).as_posix(): it.read_text() for it in root.rglob("*") if it.is_file()}


class Stopped(BaseException):
    pass


@pytest.fixture
def stop_at(monkeypatch):
    """Raises `error` from the nth change to any folder, and from every later one, as if the process were gone."""
    left = [None, None]

    def guarded(function):
        def call(*arguments, **options):
            if left[0] is not None:
                left[0] -= 1
                if left[0] < 0 and (left[1] is Stopped or function.__name__ in ("mkdir", "link")):
                    raise left[1]
            return function(*arguments, **options)

        return call

    for name in ("replace", "rename", "link", "unlink", "mkdir", "rmdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    return lambda count, error=Stopped: left.__setitem__(slice(None), (count, error))


@pytest.mark.parametrize("error", [Stopped, OSError(errno.ENOSPC, "full")], ids=["killed", "full disk"])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 2)])
def test_there_is_a_whole_result_wherever_a_delivery_stops(tmp_path, stop_at, error, before, after):
    act_out_a_run(tmp_path / "first", "old", before)
    results, seen = {"old": result_files("old", before), "new": result_files("new", after)}, set()
    for count in itertools.count():
        root, ended = shutil.copytree(tmp_path / "first", tmp_path / str(count)), False
        stop_at(count, error)
        with suppress(Stopped, OSError, InputError):
            act_out_a_run(root, "new", after, resume=True)
            ended = True
        stop_at(None)
        delivered = '"step":"new"' in (root / "events.jsonl").read_text()
        expected = results["new" if delivered else "old"]
        if error is Stopped:
            assert any(expected.items() <= texts(it).items() for it in (root, *root.glob("work/result-*")))
        described = {text.split()[0] for name, text in texts(root).items() if name.startswith(("engines", "manifest"))}
        assert len(described) == 1 or not (root / "manifest.json").exists()
        RunFolder(root).check_holds_run()
        found = texts(root)
        assert {it: found[it] for it in found if it.startswith(("engines", "onnx", "recipe", "manifest"))} == expected
        seen.add(delivered)
        if ended:
            break
    assert seen == {True, False}


@pytest.mark.parametrize("seed", range(40))
def test_foreign_files_outlive_any_commands_and_kills(tmp_path, stop_at, seed):
    chance, mine = random.Random(seed), set()
    for turn in range(6):
        folders = [it.relative_to(tmp_path) for it in tmp_path.rglob("*") if it.is_dir()]
        for name in chance.sample(
            [*NAMES, *(it / "dropped.onnx" for it in folders)], 3 if turn or seed % 8 == 0 else 0
        ):
            if name != "events.jsonl" or not turn:
                grows = str(name).startswith(("logs/trial", "work/trial"))
                taken = str(name) in {it.path for it in RunFolder(tmp_path).own.entries()} and grows
                if not taken and texts(tmp_path).get(str(name).replace(os.sep, "/")) not in mine:
                    (tmp_path / name).unlink(missing_ok=True)
                    put(tmp_path / name, text := f"mine {turn} {name}")
                    mine.add(text)
        stop_at(chance.choice([None, chance.randrange(90)]))
        with suppress(Stopped, InputError):
            flags = {chance.choice(["resume", "overwrite"]): bool(turn)}
            act_out_a_run(tmp_path, f"run{turn}", chance.randint(1, 3), **flags)
        stop_at(None)
        assert mine <= set(texts(tmp_path).values())


def test_overwriting_removes_all_of_the_run(tmp_path):
    act_out_a_run(tmp_path, "old", 2)
    with pytest.raises(InputError, match="already holds a run"), claim(tmp_path):
        pass
    with claim(tmp_path, overwrite=True):
        pass
    assert [name for name in texts(tmp_path) if not name.startswith(".buildprof")] == ["events.jsonl"]


@pytest.mark.parametrize("record", [None, "", '{"event": "run_started", "step": 1}\n'])
@pytest.mark.parametrize("flags", [{}, {"overwrite": True}, {"resume": True}])
def test_a_folder_of_the_users_is_never_taken_for_a_run(tmp_path, record, flags):
    put(tmp_path / "onnx/model.onnx", "mine")
    if record is not None:
        put(tmp_path / "events.jsonl", record)
    with pytest.raises(InputError, match=r"a run would write there\. Give another --out\.$"), claim(tmp_path, **flags):
        pass


def test_a_list_from_elsewhere_reaches_nothing_outside_its_folder(tmp_path):
    act_out_a_run(tmp_path / "run", "old", 1)
    put(outside := tmp_path / "outside/file", "mine")
    with suppress(OSError):  # Windows may not allow links
        (tmp_path / "run/link").symlink_to(outside.parent)
    with RunFolder(tmp_path / "run").own.path.open("a") as file:
        file.writelines(f'\n{{"path":"{it}"}}' for it in ("../outside/file", outside.as_posix(), "link/file"))
    with claim(tmp_path / "run", overwrite=True):
        assert outside.exists()


def test_the_model_is_never_overwritten(tmp_path):
    act_out_a_run(tmp_path, "old", 1)
    with pytest.raises(InputError, match="would be lost"):
        RunFolder(tmp_path).check_free(resume=False, overwrite=True, inputs=[tmp_path / "onnx/model.onnx"])


def test_two_runs_cannot_share_a_folder(tmp_path):
    with claim(tmp_path), pytest.raises(InputError, match="Another buildprof"), claim(tmp_path):
        pass


def test_runs_started_together_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: default_folder("net", "", resume=False, overwrite=False), range(8)))) == 8


def test_only_a_run_of_the_very_model_is_replaced_or_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    act_out_a_run(default_folder("model", DIGEST, resume=False, overwrite=False), "old", 1)
    assert default_folder("model", "another", resume=False, overwrite=True).name == "model-2"
    assert default_folder("model", DIGEST, resume=False, overwrite=True).name == "model"
    with pytest.raises(InputError, match="no run of this model"):
        default_folder("model", "another", resume=True, overwrite=False)
