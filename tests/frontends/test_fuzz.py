"""Damaged commands end in an answer or an InputError."""

import contextlib
import json
import random

import pytest

from buildprof import InputError
from buildprof.api.diagnose.from_command import from_command
from buildprof.api.explain import explain
from buildprof.frontends.polygraphy import flags as polygraphy_flags
from buildprof.frontends.reading import read_command
from buildprof.frontends.trtexec import flags as trtexec_flags
from tests.frontends.test_provider_options import FORMS
from tests.frontends.test_scripts import KEPT
from tests.fuzzing import fuzz_test, seeds
from tests.support import parse

SEEDS = [
    *KEPT.values(),
    *FORMS.values(),
    "trtexec --onnx=m.onnx ^\n--fp16 --minShapes=x:1x3 --maxShapes='x':4x3 --memPoolSize=workspace:2G,dlaSRAM:1 "
    "--tacticSources=+CUBLAS,-CUDNN --precisionConstraints=obey --layerPrecisions=*:fp16 --inputIOFormats=fp16:chw",
    'M=m.onnx\n/TensorRT-10.3/trtexec --onnx="$M" \\\n --profile=0 --optShapes=x:2x3 '
    "--useDLACore=0 --preview=+profileSharing0806",
    "PS C:\\> polygraphy convert m.onnx `\n -o e.plan --trt-min-shapes x:[1,3] --pool-limit workspace:1e9 "
    "--tensor-dtypes x:float16 --tensor-formats y:[linear] --layer-precisions a:int8 --precision-constraints obey",
    "tensorRT_optimization --modelType=onnx --onnxFile=m.onnx --batchSize=2 --useDLA --precisionConfig=c.json",
]
PIECES = [
    *"\"'`^\\$%{}()[]#;&|<>=,:*+-x0 \n\t\x00\u2013\u201c\u201d\u00b2\udc80~@",
    *("9" * 30, "9" * 5000, "1e99", "-1", "$(", "${", "%~", "trtexec ", "polygraphy run ", "re:(", "TensorRT-1.2/"),
    *(f" {flag}=" for table in (trtexec_flags.NUMBERS, trtexec_flags.RULES, trtexec_flags.FORMATS) for flag in table),
    *(f" {flag} " for flag in list(polygraphy_flags.ARITY)[:60]),
]
CONFIG = json.dumps({"r.*": {"precision": "int8", "output_types": {"y": "fp16"}}, "tensor_scales": {"x": 2.5}})


def damaged(rng, text):
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        insertion = rng.choice([rng.choice(PIECES), rng.choice(PIECES), "", text[other : other + 12]])
        text = text[:at] + insertion + text[at + rng.choice([0, 0, 1, 3, 9]) :]
    return text


@fuzz_test
def test_damaged_commands(saved, tmp_path, monkeypatch):
    saved(parse("g (float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }"), "m.onnx")
    monkeypatch.chdir(tmp_path)
    answered = 0
    for seed in seeds(600):
        rng = random.Random(seed)
        texts = [damaged(rng, rng.choice(SEEDS)), *rng.sample(SEEDS, rng.choice([0, 0, 0, 1]))]
        config = damaged(rng, CONFIG) if rng.random() < 0.5 else CONFIG
        (tmp_path / "c.json").write_text(config, "utf-8", "replace")
        try:
            answered += bool(json.dumps(explain(*texts), allow_nan=False))
            from_command(texts)
        except InputError as error:
            assert str(error)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {texts!r} with {config!r}") from error
    assert seed // 20 < answered < seed


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "piece", [*" \\^`'\"\n$%&1", "$(", "${", "a=", " --fp16", "\nA=$A$A$A", "&&&& ", " trtexec -v;"]
)
def test_long_repeats_do_not_hang(piece):
    for text in (
        f"A=1{piece * 6000}\ntrtexec --onnx=$A",
        f"trtexec --onnx=m --memPoolSize=workspace:{piece * 6000}!",
    ):
        with contextlib.suppress(InputError):
            assert read_command(text).tool == "trtexec"


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "text",
    [
        "a = 9**9**9**9\nb = 1 << 10**9\nc = 'x' * 10**12\nd = '{:9999999999}'.format(1) + '%9999999999d' % 1",
        "a = [1]\n" + "a = [a, a]\n" * 60 + "run(a)\no = {'trt_fp16_enable': a, 'trt_int8_enable': f'{a}'}",
        "a = [1]\nb = [1]\n" + "a = [a, a]\nb = [b, b]\n" * 60 + "c = a == b",
        "a = 'x'\n" + "a += a\n" * 60,
        "a = ['x']\n" + "a += a\n" * 60,
        "def f():\n" + "    f()\n" * 50 + "f()",
        "x = " + "[" * 5000,
        "x = 1" + " + 1" * 5000,
        "A=$((9**9**9))\nB=" + "${A:-" * 2000 + "}" * 2000,
        "$a = " + "@(" * 2000 + ")" * 2000,
        "$a = " + "(1 + " * 19 + "'x'" + " + 1)" * 19,
        "a=(\n" * 3000,
        "CMD [" + " \n" * 6000,
        "CMD [" + "a , #\n" * 3000,
        "trt_fp16_enable: " + " " * 20000,
    ],
    ids=range(15),
)
def test_values_that_grow_or_nest_do_not_hang(text):
    for ending in ("run('trtexec --onnx=m --fp16')", "trtexec --onnx=m --fp16"):
        with contextlib.suppress(InputError):
            assert read_command(f"{text}\n{ending}").tool in ("trtexec", "onnxruntime")


def test_an_input_named_like_a_broken_pattern_is_only_an_unknown_input(saved):
    model = saved(parse("g (float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }"))
    assert "has no input 're:('" in json.dumps(explain(f"trtexec --onnx='{model}' --optShapes='re:(:2x3'"))


@pytest.mark.parametrize("flag", ["--plugins=", "--int8 --calib=", "--timingCacheFile=missing/"])
def test_a_file_name_too_long_for_the_system_is_refused(saved, flag):
    model = saved(parse("g (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }"))
    with pytest.raises(InputError, match=r"does not exist|cannot be written"):
        from_command([f"trtexec --onnx='{model}' {flag}{'9' * 5000}"])
