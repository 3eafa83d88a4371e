"""Commands as people paste them, and what each tool really makes of its flags."""

from pathlib import Path

import pytest

from buildprof import InputError, Settings
from buildprof.frontends.reading import check_accepted, read_command, read_commands
from buildprof.frontends.versions import parse_version
from buildprof.schema.shapes import ShapeRange

MIB, GIB = 1 << 20, 1 << 30
FORUM = """trtexec --onnx=model.onnx ^
~saveEngine=a.engine ^
~fp16 --noTF32 ^
~minShapes=img:1x3x160x160,dep:1x1x160x160 ^
~optShapes=img:1x3x160x160,dep:1x1x160x160 ^
~maxShapes=img:1x3x160x160,dep:1x1x160x160 ^
~precisionConstraints=prefer ~memPoolSize=workspace:2048 ~tacticSources=+CUBLAS,+CUBLAS_LT
""".replace("~", "\u2013")


def read(text, version=None):
    command = read_command(text, version)
    check_accepted(command)
    return command


def codes(command):
    return {it.code: it for it in command.findings}


@pytest.mark.parametrize(
    "text",
    [
        FORUM,
        FORUM.replace("^\n", "^"),
        FORUM.replace("\n", " "),
        FORUM.replace("\n", " \r\n\r\n"),
        FORUM.replace("^", ""),
    ],
)
def test_a_command_from_a_forum(text):
    command = read(text)
    assert (command.tool, command.onnx, command.engine) == ("trtexec", "model.onnx", "a.engine")
    assert command.settings == Settings(
        fp16=True,
        tf32=False,
        precision_constraints="prefer",
        workspace_bytes=2 * GIB,
        timing_iterations=8,
        tactic_sources=("CUBLAS", "CUBLAS_LT", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"),
    )
    assert {name: it.max for name, it in command.profiles[0].items()} == {
        "img": (1, 3, 160, 160),
        "dep": (1, 1, 160, 160),
    }


@pytest.mark.parametrize(
    ("text", "onnx"),
    [
        ("$ trtexec --onnx=m.onnx \\\n> --fp16", "m.onnx"),
        ("# trtexec --onnx=m.onnx \\\n  --fp16", "m.onnx"),
        ("(env) root@box:/work# sudo /usr/src/tensorrt/bin/trtexec --onnx=m.onnx --fp16 > log 2>&1 &", "m.onnx"),
        ("trtexec --onnx=m.onnx\\\n--fp16 2>&1 | tee --append log", "m.onnx"),
        ("trtexec --onnx=m.onnx \\ --fp16 \\", "m.onnx"),
        ("trtexec --onnx=m.onnx \\\n  # --int8 \\\n  --fp16 # --int8", "m.onnx"),
        ("trtexec --onnx=m.onnx \\ # the model\n  --fp16", "m.onnx"),
        ("trtexec --onnx=my\\ m.onnx --fp16; rm --force x", "my m.onnx"),
        ("trtexec\u00a0--onnx=\u201cmy m.onnx\u201d \u2014fp16\u200b", "my m.onnx"),
        ("trtexec --onnx m.onnx -fp16", "m.onnx"),
        ("I've tried `trtexec --onnx=m.onnx --fp16` and it's stuck", "m.onnx"),
        ("```bash\ntrtexec --onnx=m.onnx --fp16\n```", "m.onnx"),
        ('docker run --rm -v a:b img bash -c "cd /w && trtexec --onnx=m.onnx --fp16"', "m.onnx"),
        ("- run: >\n    trtexec\n    --onnx=m.onnx\n    --fp16\n- name: next", "m.onnx"),
        ("--fp16 --onnx=m.onnx", "m.onnx"),
        ("$TRT_BIN --onnx=m.onnx --fp16", "m.onnx"),
        ("trtexec.exe --onnx=..\\new\\m.onnx --fp16", "..\\new\\m.onnx"),
        ("trtexec --onnx=\\\\nas\\share\\m.onnx --fp16", "\\\\nas\\share\\m.onnx"),
        ('C:\\w>"C:\\Program Files\\bin\\trtexec.exe" --onnx="D:\\a (1)\\m.onnx" ^\nMore? --fp16', "D:\\a (1)\\m.onnx"),
        ("C:\\w>trtexec --onnx=C:\\O'Neil\\m.onnx --saveEngine=C:\\O'Neil\\e --fp16", "C:\\O'Neil\\m.onnx"),
        ("PS C:\\w> & '.\\trtexec.exe' `\n>> --onnx='C:\\a b\\m.onnx' `\n>> --fp16", "C:\\a b\\m.onnx"),
        ("&&&& RUNNING TensorRT.trtexec [TensorRT v8601] # trtexec --onnx=C:\\a b\\m.onnx --fp16", "C:\\a b\\m.onnx"),
        (
            '#!/bin/sh\nT=/bin/trtexec\nN="a b"\nF="--fp16 -v"\necho trtexec --int8\n$T --onnx="${N}.onnx" $F',
            "a b.onnx",
        ),
        ('M=${1:-m.onnx}\ntrtexec --onnx=$M --fp16 "$@"\ntrtexec --loadEngine=e', "m.onnx"),
        (
            '@echo off\nrem trtexec --int8\nset "M=a b"\ncd C:\\w\\\ntrtexec --onnx="%~dp0%m%.onnx" --fp16',
            ".\\a b.onnx",
        ),
        ('$m = "a b.onnx"\ntrtexec --onnx=$M `\n  --fp16', "a b.onnx"),
        ("python3 -m polygraphy convert m.onnx \u2013fp16 \u2013o e.plan", "m.onnx"),
        ("./tensorRT_optimization --modelType=onxx\n   --onxxFile=m.onnx\n   --half2=1 --verbose = 1", "m.onnx"),
    ],
)
def test_ways_to_paste_one_command(text, onnx):
    (command,) = read_commands(text)
    check_accepted(command)
    assert (command.onnx, command.settings.fp16, command.settings.int8) == (onnx, True, False)


def test_nothing_is_run_and_unknown_values_are_named(tmp_path):
    marker = tmp_path / "ran"
    command = read(f'trtexec --onnx="$(touch {marker})" --saveEngine=`touch {marker}` --optShapes=x:${{B}}x3 $MORE')
    assert not marker.exists() and command.onnx == f"$(touch {marker})" and not command.profiles
    unknown = [it for it in command.findings if it.code == "variable_unknown"]
    assert [it.severity for it in unknown] == ["warning", "warning", "warning", "error"]


@pytest.mark.parametrize("branch", ["if x; then\n  P=--int8\nfi", '[ -n "$X" ] && P=--int8'])
def test_a_variable_that_is_set_in_a_branch_is_not_guessed(branch):
    command = read(f"P=--fp16\n{branch}\ntrtexec --onnx=m $P")
    assert not command.settings.fp16 and not command.settings.int8 and "variable_unknown" in codes(command)


@pytest.mark.parametrize(
    ("size", "version", "expected"),
    [
        *(("2048", version, 2 * GIB) for version in ("8.6", "10.0", "11")),
        ("2G", "8.6", 2 * MIB),
        ("2G", "10.0", 2 * GIB * MIB),
        ("2G", "10.1", 2 * GIB),
        ("2048MiB", "8.6", 2 * GIB),
        ("2048MiB", "10.0", 2 * GIB),
        ("2048MiB", "10.1", 2048),
        ("2048MiB", None, 2048),
        ("0.5g", None, GIB // 2),
    ],
)
def test_pool_sizes_by_version(size, version, expected):
    command = read(f"trtexec --onnx=m --memPoolSize=workspace:{size}", version)
    assert command.settings.workspace_bytes == expected
    assert bool({"workspace_tiny", "workspace_huge", "size_unit"} & set(codes(command))) == size[-1].isalpha()


@pytest.mark.parametrize(
    ("text", "version", "basis"),
    [
        ("trtexec --fp16", (10, 16), "assumed"),
        ("trtexec --workspace=1 --fp16", (8, 6), "flags"),
        ("trtexec --noCudaGraph", (11, 1), "flags"),
        ("trtexec --inputIOFormats=chw", (11, 1), "flags"),
        ("/opt/TensorRT-10.3.0.26/bin/trtexec --fp16", (10, 3), "stated"),
        ("&&&& RUNNING TensorRT.trtexec [TensorRT v101601] [b11] # trtexec --fp16", (10, 16), "stated"),
    ],
)
def test_the_version_comes_from_the_command(text, version, basis):
    assert (read(text).version, read(text).version_basis) == (version, basis)


def test_versions_as_people_write_them():
    assert [parse_version(it) for it in ("8", "8.6.1.6", "10.x", "v8401", "110000")] == [
        (8, 6),
        (8, 6),
        (10, 16),
        (8, 4),
        (11, 0),
    ]
    with pytest.raises(InputError, match="not a TensorRT version"):
        parse_version("latest")


@pytest.mark.parametrize(
    ("flags", "version", "code", "expected"),
    [
        ("--fp16=0", None, "value_ignored", {"fp16": True}),
        ("--fp16", "11", "flag_not_in_version", {"fp16": True}),
        ("--best", None, "flag_dropped_later", {"fp16": True, "int8": True, "bf16": True}),
        ("--maxTactics=2", "10.3", "flag_not_in_version", {"max_tactics": 2}),
        ("--workspace=64", "10", "flag_not_in_version", {"workspace_bytes": 64 * MIB}),
        (
            "--tacticSources=+cublasLt,-JIT_CONVOLUTIONS",
            "11",
            "flag_not_in_version",
            {"tactic_sources": ("EDGE_MASK_CONVOLUTIONS",)},
        ),
        ("--stronglyTyped --fp16", None, "setting_ignored", {"strongly_typed": True}),
        ("--layerPrecisions=a:fp32", None, "setting_ignored", {}),
        ("--calib=c", None, "setting_ignored", {}),
        ("--noBuilderCache --timingCacheFile=t", None, "setting_ignored", {"builder_flags": ("DISABLE_TIMING_CACHE",)}),
        ("--useDLACore=1 --safe", None, "implied", {"dla_core": 1, "dla_standalone": True, "fp16": True}),
        ("--consistency", "10.12", "flag_not_in_version", {}),
        ("--stripAllWeights", "10.0", "flag_not_in_version", {"refit": True, "strip_weights": True}),
        ("--setBuildRoute=-a=1 -k:c=0 --tuneBuildRoutes=x", None, "flag_unsupported", {"build_route": "-a=1 -k:c=0"}),
        ("--safe", None, "flag_unsupported", {}),
        ("--builderOptimizationLevel=9", None, "level_too_high", {"optimization_level": 5}),
        ("--maxTactics=1 --maxTactics=-1", None, "flag_repeated", {}),
        (
            "--precisionConstraints=obey --layerPrecisions=a:0:fp32,*n*:fp32,*:fp16",
            None,
            "wildcards_overlap",
            {"precision_constraints": "obey", "layer_precisions": (("*", "fp16"), ("*n*", "fp32"), ("a:0", "fp32"))},
        ),
    ],
)
def test_trtexec_traps(flags, version, code, expected):
    command = read(f"trtexec --onnx=m {flags}", version)
    assert command.settings == Settings(timing_iterations=8, **expected) and code in codes(command)


def test_each_tool_fills_in_shapes_in_its_own_way():
    trtexec = read("trtexec --onnx=m --minShapes=x:0:1, y:1 --maxShapes=x:0:8,y:2 --shapes=x:0:4,z:5")
    assert trtexec.profiles[0] == {
        "x:0": ShapeRange((1,), (8,), (8,)),
        "y": ShapeRange((1,), (2,), (2,)),
        "z": ShapeRange((5,), (5,), (5,)),
    }
    polygraphy = read("polygraphy run --trt --trt-min x:0:[1, 3] --trt-max-shapes x:0:[8,3] m.onnx")
    assert (polygraphy.onnx, polygraphy.profiles) == ("m.onnx", ({"x:0": ShapeRange((1, 3), (1, 3), (8, 3))},))


def test_polygraphy_has_other_defaults_and_units():
    command = read(
        "polygraphy convert m.onnx -vv -o m.trt --pool-limit workspace:2048 --tactic-sources cublas --seed 1"
    )
    assert command.settings == Settings(
        tf32=False, workspace_bytes=2048, tactic_sources=("CUBLAS",), profiling_verbosity="detailed"
    )
    assert {"workspace_tiny", "tactic_sources_replaced", "syntax"} <= set(codes(command))
    assert [it.flag for it in command.flags if it.effect == "irrelevant"] == ["--verbose", "--seed"]


@pytest.mark.parametrize(
    "text", ["trtexec --loadEngine=e", "polygraphy run m.onnx --onnxrt", "polygraphy convert m.onnx -o n.onnx"]
)
def test_commands_that_build_nothing_say_so(text):
    assert "builds_nothing" in codes(read(text))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("trtexec --onnx=m --FP16", "Did you mean --fp16"),
        ("trtexec --onnx=m --save-engine=e", "Did you mean --saveEngine"),
        ("trtexec --onnx=m --tacticSources=CUBLAS", r"\+CUBLAS turns it on"),
        ("trtexec --onnx=m --tacticSources=+CUDNN,-CUDNN", "both on and off"),
        ("trtexec --onnx=m --memPoolSize=2048", "workspace:2048"),
        ("trtexec --onnx=m --minShapes=x:1xN", "Write shapes like"),
        ("trtexec --onnx=m --minShapes=x:4 --maxShapes=x:2", "do not form a range"),
        ("trtexec --onnx=m --profile=1 --optShapes=x:1", "numbered from 0"),
        ("trtexec --fp16 m.onnx", "--onnx=FILE"),
        ("trtexec --deploy=net.prototxt", "Export the network as ONNX"),
        ('trtexec --onnx="m.onnx --fp16', "never closed"),
        ("polygraphy convert m.onnx --fp16=0", "takes no value"),
        ("polygraphy convert m.onnx --pool-limit workspace:2GB", "workspace:2G"),
        ("polygraphy convert m.onnx --trt-opt-shapes x:[1]", "--trt-min-shapes"),
        ("tensorRT_optimization --modelType=uff", "UFF models are not supported"),
        ("tensorRT_optimization --modelType=caffe", "caffe2onnx"),
        ("tensorRT_optimization --onnxFile=m --half2=yes", "not one of its values"),
        ("ls -l", "There is no trtexec"),
    ],
)
def test_refusals_say_what_to_do(text, advice):
    with pytest.raises(InputError, match=advice):
        read(text)


def test_a_password_is_not_kept():
    assert "hunter2" not in repr(read("trtexec --onnx=m --safe --remoteAutoTuningConfig=ssh://me:hunter2@board"))


def test_the_device_counts_among_the_visible_ones():
    assert read("CUDA_VISIBLE_DEVICES=2,3 trtexec --onnx=m --device=1").device == 3
    assert read("export CUDA_VISIBLE_DEVICES=5\ntrtexec --onnx=m").device == 5


def test_every_flag_of_the_installed_polygraphy_is_known():
    from polygraphy.tools.convert import Convert
    from polygraphy.tools.run import Run

    from buildprof.frontends.polygraphy.flags import ARITY

    marks = {0: "", None: "=", "?": "?", "+": "+", "*": "+"}
    actions = [action for tool in (Convert, Run) for action in tool().setup_parser()._actions]
    real = {flag: marks[it.nargs] for it in actions for flag in it.option_strings if flag.startswith("--")}
    assert {flag: ARITY.get(flag) for flag in real} == real


def test_the_commands_in_public_logs_are_read():
    logs = Path(__file__).parents[3] / "shared/logs/public"
    texts = [path.read_text(errors="replace") for path in sorted(logs.glob("*")) if path.is_file()]
    lines = [line for text in texts for line in text.splitlines() if "&&&& RUNNING" in line and "--onnx" in line]
    if not lines:
        pytest.skip("the public logs are absent")
    for line in lines:
        assert read(line).onnx.endswith(".onnx")


def test_another_use_of_polygraphy_does_not_hide_the_build():
    assert read("polygraphy --version\ntrtexec --onnx=m.onnx").onnx == "m.onnx"
    with pytest.raises(InputError, match="only `polygraphy convert`"):
        read("polygraphy --version")
