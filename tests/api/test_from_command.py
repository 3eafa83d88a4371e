import json
from pathlib import Path

import pytest

import buildprof
from buildprof import InputError
from buildprof.api.diagnose.from_command import from_command
from buildprof.api.explain import explain
from buildprof.examples.patterns import WIDTH
from buildprof.schema.recipe import read_recipe
from buildprof.schema.shapes import ShapeRange
from buildprof.schema.trials import BuilderInfo
from tests.support import cli, codes, mlp, model_of, parse

TRTEXEC = "trtexec --onnx=m.onnx --fp16 --noTF32 --memPoolSize=workspace:2048 --tacticSources=+CUBLAS,+CUBLAS_LT"
POLYGRAPHY = "polygraphy convert m.onnx -o m.plan --fp16 --pool-limit workspace:2048 --tactic-sources CUBLAS CUBLAS_LT"


@pytest.fixture(autouse=True)
def model(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved(
        parse("g (float[n, 3] x, float[2] k) => (float[n, 3] y, float[2] z) { y = Relu(x) z = Neg(k) }"), "m.onnx"
    )


def test_explain_prints_json_or_text(tmp_path):
    (tmp_path / "b.bat").write_text(f"@echo off\r\n{TRTEXEC} ^\r\n --optShapes=x:4x3 --useSpinWait\r\n", "utf-16")
    data = json.loads(cli("explain", "@b.bat", "--json").stdout)
    assert (data["tool"], data["onnx"], data["settings"]["workspace_bytes"]) == ("trtexec", "m.onnx", 2 << 30)
    assert data["settings"]["shapes"] == {"x": {"min": [4, 3], "opt": [4, 3], "max": [4, 3]}}
    assert [it["effect"] for it in data["flags"]] == ["applied"] * 6 + ["irrelevant"]
    text = cli("explain", TRTEXEC.replace("m.onnx", "[bold]m.onnx"), "-", input=POLYGRAPHY).stdout
    assert "[bold]m.onnx" in text and "timing iterations" in text.partition("Differences")[2]
    refused = cli("explain", "--", "trtexec", "--onnx=m.onnx", "--fp61")
    assert (refused.returncode, refused.stdout) == (2, "") and "Did you mean --fp16?" in refused.stderr


def test_two_commands_differ_where_neither_says_so():
    found = {it["setting"]: (it["first"], it["second"]) for it in explain(TRTEXEC, POLYGRAPHY)["differences"]}
    assert found == {
        "tactic_sources": (
            ["CUBLAS", "CUBLAS_LT", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"],
            ["CUBLAS", "CUBLAS_LT"],
        ),
        "timing_iterations": (8, 1),
        "workspace_bytes": (2 << 30, 2048),
        "profiling_verbosity": ("layer_names_only", "detailed"),
    }
    old = "trtexec --onnx=m.onnx --workspace=1 --avgTiming=1 --builderOptimizationLevel=3 --nvtxMode=verbose"
    assert explain(f"{old}\npolygraphy run m.onnx --trt --tf32 --pool-limit workspace:1M")["differences"] == []


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("", "dynamic_without_shapes"),
        ("--shapes=X:1x3", "model_mismatch"),
        ("--inputIOFormats=fp16:chw,fp16:chw,fp16:chw", "model_mismatch"),
        ("--int8", "int8_uncalibrated"),
        ("--precisionConstraints=obey --layerPrecisions=conv:fp32", "rule_matches_nothing"),
        ("\ntrtexec --onnx=other.onnx", "several_commands"),
    ],
)
def test_traps_that_the_model_shows(flags, code):
    assert code in codes(explain(f"trtexec --onnx=m.onnx {flags}"))
    assert code not in codes(explain("trtexec --onnx=m.onnx --shapes=x:1x3"))


def test_what_the_tool_would_make_up_is_filled_in():
    job = from_command("trtexec --onnx=m.onnx --int8 --outputIOFormats=fp32:chw,fp16:chw --inputIOFormats=fp32:chw")
    assert job.profiles == [{"x": ShapeRange((1, 3), (1, 3), (1, 3))}]
    assert (job.settings.tensor_ranges, job.settings.input_formats) == ((("*", 4.0),), ())
    assert job.settings.output_formats == (("y", "fp32:chw"), ("z", "fp16:chw"))


def test_a_script_finds_its_files_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/t.bin").touch()
    (tmp_path / "b.ps1").write_text("tensorRT_optimization --onnxFile=.\\m.onnx --batchSize=5 --testFile=data\\t.bin")
    monkeypatch.chdir(tmp_path / "data")
    job = from_command(f"@{tmp_path / 'b.ps1'}")
    assert (job.model, Path(job.test_run.test_file)) == (tmp_path / "m.onnx", tmp_path / "data/t.bin")
    assert job.profiles[0]["x"].max == (5, 3)


def test_a_model_of_ones_own_replaces_the_commands(model):
    job = from_command("trtexec --onnx=$1 --saveEngine=$2", model=model)
    assert (job.model, job.engine) == (model, None)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("trtexec --onnx=C:\\far\\away.onnx", "missing here"),
        ("trtexec --loadEngine=e", "names no ONNX model"),
        ("trtexec --onnx=m.onnx --shapes=x:${B}x3", r"uses \$\{B\}"),
        ("tensorRT_optimization --onnxFile=m.onnx --precisionConfig=no.json", "does not exist"),
        ("tensorRT_optimization --onnxFile=m.onnx --testFile=no.bin", "does not exist"),
        ("@no.sh", "Cannot read the command file"),
    ],
)
def test_nothing_is_built_on_a_guess(command, cause):
    with pytest.raises(InputError, match=cause):
        from_command(command)


def test_each_difference_gets_a_trial_before_the_usual_ladder():
    job = from_command([TRTEXEC, "polygraphy convert m.onnx -o m.plan --fp16 --tactic-sources CUBLAS"])
    assert [step.name for step in job.strategy.steps[:6]] == [
        "first command",
        "tactic sources CUBLAS",
        "timing iterations 1",
        "default workspace",
        "profiling verbosity detailed",
        "second command",
    ]
    assert any(step.action == "split" for step in job.strategy.steps)


def test_settings_that_cannot_change_alone_change_together():
    first = "trtexec --onnx=m.onnx --builderOptimizationLevel=1 --fp16"
    job = from_command([first, "trtexec --onnx=m.onnx --builderOptimizationLevel=4 --stronglyTyped"])
    assert [step.changes(job.settings, BuilderInfo("tensorrt", "10.16")) for step in job.strategy.steps[:5]] == [
        {},
        {"optimization_level": 4},
        {"fp16": False},
        {"fp16": False, "strongly_typed": True},
        {"optimization_level": 4, "fp16": False, "strongly_typed": True},
    ]


def test_no_setting_that_bears_on_build_time_is_dropped_in_silence(saved, tmp_path):
    saved(model_of(mlp, 1), "m.onnx")
    flags = "--stripWeights --noCompilationCache --tilingOptimizationLevel=1 --l2LimitForTiling=4096"
    command = f"trtexec --onnx=m.onnx {flags} --setBuildRoute=-conv_use_long_w=off"
    result = buildprof.diagnose(command=command, out=tmp_path / "run", settings=buildprof.Settings(threads=2))
    settings = read_recipe(tmp_path / "run/recipe.json").settings
    assert result.outcome == "built" and settings.builder_flags == ("DISABLE_COMPILATION_CACHE",)
    assert (settings.tiling_level, settings.tiling_l2_bytes, settings.threads) == (1, 4096, 2)
    assert settings.strip_weights and settings.build_route == "-conv_use_long_w=off"
    assert any("no setting for build route" in it["message"] for it in result.report["findings"])


def test_diagnose_builds_what_a_command_asks_for(saved, tmp_path):
    saved(model_of(mlp, 1, shape=("n", 8, WIDTH)), "m.onnx")
    command = f"{TRTEXEC} --minShapes=x:1x8x{WIDTH} --maxShapes=x:4x8x{WIDTH} --sparsity=enable --useDLACore=0"
    result = buildprof.diagnose(command=command, out=tmp_path / "run")
    recipe = read_recipe(tmp_path / "run/recipe.json")
    assert result.outcome == "built" and recipe.profiles[0]["x"].points == ((1, 8, WIDTH), *[(4, 8, WIDTH)] * 2)
    assert (recipe.settings.tf32, recipe.settings.sparsity, recipe.settings.workspace_bytes) == (False, True, 2 << 30)
    assert any("dla core 0" in it["message"] for it in result.report["findings"])
