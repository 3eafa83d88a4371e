import pytest

from buildprof import InputError
from buildprof.records.folder import RunFolder, default_folder


def claim(path, *, resume=False, overwrite=False, inputs=()):
    return RunFolder(path).claimed(resume=resume, overwrite=overwrite, inputs=inputs)


def test_overwriting_removes_only_the_run(tmp_path):
    for name in ("events.jsonl", "recipe.json", "notes.txt"):
        (tmp_path / name).write_text("x")
    with pytest.raises(InputError, match="already holds a run"), claim(tmp_path):
        pass
    with claim(tmp_path, overwrite=True):
        assert not (tmp_path / "recipe.json").exists()
        assert (tmp_path / "notes.txt").exists()


def test_a_folder_of_the_users_is_safe_even_with_overwrite(tmp_path):
    (tmp_path / "onnx").mkdir()
    with pytest.raises(InputError, match="a run would write there"), claim(tmp_path, overwrite=True):
        pass


def test_the_model_is_never_overwritten(tmp_path):
    (tmp_path / "onnx").mkdir()
    (tmp_path / "events.jsonl").touch()
    with (
        pytest.raises(InputError, match="would be lost"),
        claim(tmp_path, overwrite=True, inputs=[tmp_path / "onnx/m"]),
    ):
        pass


def test_two_runs_cannot_share_a_folder(tmp_path):
    with claim(tmp_path), pytest.raises(InputError, match="Another buildprof"), claim(tmp_path):
        pass


def test_the_default_folder_is_new_unless_the_last_is_wanted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        default_folder("net", existing=False).mkdir(parents=True)
    assert [default_folder("net", existing=it).name for it in (True, False)] == ["net-2", "net-3"]
