"""A folder, several files, or a model in memory, with flags as keywords."""

import inspect
import json
from pathlib import Path

import onnx
import pytest

import buildprof
from buildprof.api.diagnose import one_model
from buildprof.api.diagnose.export_folder import find_export
from buildprof.api.diagnose.keywords import Flags, request_from
from buildprof.cli.diagnose import diagnose as command
from buildprof.executor.worker_pool import Workers
from tests.support import cli, parse

RELU = "g (float[batch, 8] {0}) => (float[batch, 8] y) {{ y = Relu({0}) }}"


def holding(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def test_one_form_of_each_model_is_built_unless_another_is_named(tmp_path):
    wanted = ["decoder_model", "decoder_with_past_model", "encoder_model_fp16", "lone_merged"]
    spare = ["decoder_model_merged", "decoder_model_merged_q4f16", "decoder_model_quantized", "encoder_model_int8"]
    holding(tmp_path, *(f"onnx/{it}.onnx" for it in wanted + spare), "run/events.jsonl", "run/culprit.onnx")
    export = find_export([tmp_path])
    assert list(export.models) == wanted and sorted(it.stem for it in export.left) == spare
    export = find_export([tmp_path, tmp_path / "onnx/decoder_model_merged.onnx"])
    assert "decoder_model_merged" in export.models and len(export.left) == 3


def test_names_tell_models_apart(tmp_path):
    holding(tmp_path, "unet/model.onnx", "vae/model.onnx", "a/net.onnx", "b/net.onnx", "UNET.onnx")
    assert sorted(find_export([tmp_path]).models) == ["UNET", "a-net", "b-net", "unet-2", "vae"]


@pytest.mark.parametrize(("names", "words"), [((), "no .onnx file"), (("model.safetensors",), "PyTorch weights")])
def test_a_folder_without_models_says_how_to_export(tmp_path, names, words):
    with pytest.raises(buildprof.InputError, match=f"{words}.*optimum-cli export onnx"):
        buildprof.diagnose(holding(tmp_path, *names))


def test_a_folder_shares_its_workers_and_jobs_and_outlives_a_bad_model(tmp_path, monkeypatch):
    export, out = holding(tmp_path / "export", "a&b bad.onnx"), tmp_path / "out"
    for name in "xz":
        onnx.save(parse(RELU.format(name)), export / f"{name}.onnx")
    pools, start = [], Workers.__init__
    monkeypatch.setattr(Workers, "__init__", lambda self, choice: pools.append(start(self, choice)))
    with pytest.raises(buildprof.InputError, match="None of the models has an input named 'w'"):
        buildprof.diagnose([export / "x.onnx", export / "z.onnx"], out=out, shapes={"w": (1, 8)})

    result = buildprof.diagnose(export, out=out, jobs=1, shapes={"x": (3, 8)})
    assert len(pools) == 1 and result.outcome == "failed"
    outcomes = {it["name"]: it["outcome"] for it in json.loads((out / "report.json").read_bytes())["models"]}
    assert outcomes == {"x": "built", "z": "built", "a&b bad": "failed"}
    assert len(result.engines) == 2 and all(it.is_file() for it in result.engines)
    assert [result.models[it].report["profiles"][0][it]["max"] for it in "xz"] == [[3, 8], [4, 8]]
    page = (out / "report.html").read_text("utf-8")
    assert 'href="./x/report.html"' in page and "a&amp;b bad" in page and "is empty" in page

    again = cli("diagnose", export, "--out", out, "--resume", "--shapes", "x:3x8")
    assert again.returncode == 2 and "Built 2 of 3 models" in again.stdout
    assert again.stdout.count("Check: Not run") == 2 and "Reused 1 earlier build" in again.stdout
    assert (out / "x/runtime/buildprof_runtime.py").is_file()
    with pytest.raises(buildprof.InputError, match=r"Name one of them: .*x, .*z\."):
        buildprof.load(out)
    assert "Name one of them" in cli("report", out).stderr


def test_the_users_own_report_is_not_written_over(tmp_path):
    holding(tmp_path, "export/a.onnx", "out/report.json")
    with pytest.raises(buildprof.InputError, match=r"report\.json exists"):
        buildprof.diagnose(tmp_path / "export", out=tmp_path / "out")


def test_every_flag_is_a_keyword_that_reaches_the_model():
    flags = set(inspect.signature(command).parameters) - {"models", "example", "dry_run", "as_json"}
    assert set(Flags.__annotations__) == flags | {"settings", "progress"}
    defaults = {name: it.default for name, it in inspect.signature(command).parameters.items() if name in flags}
    assert request_from(defaults) == request_from({})
    request = request_from({"settings": buildprof.Settings(int8=True, refit=True), "int8": False, "workspace": "1GiB"})
    assert request.settings == buildprof.Settings(refit=True, workspace_bytes=1 << 30)
    with pytest.raises(TypeError, match="Did you mean 'level'"):
        buildprof.diagnose("model.onnx", levle=2)


def test_a_model_in_memory_is_built_and_kept_for_its_recipe(tmp_path):
    result = buildprof.diagnose(parse(RELU.format("x")), out=tmp_path / "run", level=2, shapes={"x": [2, 8]})
    assert result.outcome == "built" and result.report["settings"]["optimization_level"] == 2
    assert buildprof.build(result.folder / "recipe.json", out=tmp_path / "again").outcome == "built"


def test_bytes_and_programs_are_saved_and_a_refused_one_leaves_nothing(tmp_path, monkeypatch):
    class Program:
        model_proto = parse(RELU.format("x"))

        def save(self, path):
            onnx.save(self.model_proto, path)

    for model, words in ((b"not a model", "not an ONNX model"), (object(), "ONNXProgram")):
        with pytest.raises(buildprof.InputError, match=words):
            buildprof.diagnose(model, out=tmp_path / "run")
        assert not (tmp_path / "run").exists()
    monkeypatch.setattr(one_model, "diagnose", lambda path, _: onnx.load(Path(path)))
    for model in (Program(), Program.model_proto.SerializeToString()):
        assert buildprof.diagnose(model, out=tmp_path / "run") == Program.model_proto
