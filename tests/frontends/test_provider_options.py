"""The options of onnxruntime's TensorRT provider: read in each form, and written back."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from buildprof import InputError, Settings, explain
from buildprof.api.diagnose.from_command import from_command
from buildprof.examples.patterns import WIDTH
from buildprof.frontends.reading import read_command
from buildprof.frontends.versions import dotted, effective
from buildprof.frontends.writing import equivalent_commands
from buildprof.schema.trials import BuilderInfo
from tests.frontends.test_round_trip import maybe, names, paths, ranges, sizes
from tests.support import cli, mlp, model_of, parse

SHAPES = {f"trt_profile_{point}_shapes": f"a:{n}x3,b:0:{n}x3" for point, n in (("min", 1), ("opt", 2), ("max", 8))}
OPTIONS = {"trt_fp16_enable": True, "trt_max_workspace_size": 2 << 30, "trt_builder_optimization_level": 2, **SHAPES}
VARIABLES = {f"ORT_TENSORRT_{name[4:].upper()}": 1 if it is True else it for name, it in OPTIONS.items()}
TRITON = {"precision_mode": "FP16", "max_workspace_size_bytes": 2 << 30, "trt_builder_optimization_level": 2, **SHAPES}
REST = {name: it for name, it in OPTIONS.items() if name not in ("trt_fp16_enable", "trt_max_workspace_size")}


def lines(template, values, glue="\n"):
    return glue.join(template.format(name, it, json.dumps(it)) for name, it in values.items())


def triton(values):
    parameters = lines('  parameters {{ key: "{0}" value: "{1}" }}', values)
    return (
        'name: "m"\nbackend: "onnxruntime"\ninput [{ name: "a" dims: [3] }]\n'
        'optimization { execution_accelerators { gpu_execution_accelerator: [{\n  name: "tensorrt"\n'
        f'  # parameters {{ key: "precision_mode" value: "INT8" }}\n{parameters}\n'
        '}, { name: "cuda" parameters { key: "use_tf32" value: "0" } }] } }'
    )


FORMS = {
    "dict": repr(OPTIONS),
    "JSON": json.dumps({"session": {"TensorrtExecutionProvider": OPTIONS}}, indent=2),
    "a provider": f"    ('TensorrtExecutionProvider', {OPTIONS}),",
    "a script": f"""import onnxruntime as ort
GIB = 1024**3
base = {REST}
options = dict(base, trt_max_workspace_size=2 * GIB)
providers = [("TensorrtExecutionProvider", options), ("CUDAExecutionProvider", {{"device_id": 0}})]
options["trt_fp16_enable"] = True
session = ort.InferenceSession("m.onnx", providers=providers)
options["trt_int8_enable"] = True""",
    "a class": f"""class Model:
    def __init__(self, half=True):
        self.session = InferenceSession("m.onnx", None, ["CUDAExecutionProvider", "TensorrtExecutionProvider"],
                                        [{{}}, self.options(half)])
    def options(self, half):
        return {{"trt_fp16_enable": half, "trt_max_workspace_size": 2 << 30, **{REST}}}""",
    "in a branch": f"if gpu:\n    p = [('TensorrtExecutionProvider', {OPTIONS})]\nelse:\n    p = []\nmake(providers=p)",
    "Optimum": f"ORTModel.from_pretrained('x', provider='TensorrtExecutionProvider', provider_options={OPTIONS})",
    "a forum post": f"It's slow:\n```python\nopts = {OPTIONS}\n```\nWhy?",
    "a scrap": "  'trt_fp16_enable': True,  # 'trt_int8_enable': True\n  'trt_max_workspace_size': 2 * 1024 ** 3,\n"
    + lines("  '{0}': {2},", REST)
    + "\n  }),\n])",
    "YAML": "tensorrt:\n" + lines("  {0}: {1}", OPTIONS),
    "C++": lines("trt_options.{0} = {2};", REST)
    + "\ntrt_options.trt_fp16_enable = 1; // on\ntrt_options.trt_max_workspace_size = 2ULL << 30;",
    "the C API": f"keys{{{lines('{0!r}', OPTIONS, ', ')}}};\nvalues{{{lines('{2}', OPTIONS, ', ')}}};".replace(
        "'", '"'
    ),
    "C#": "new Dictionary<string, string> {\n" + lines('{{ "{0}", "{1}" }},', OPTIONS) + "\n};",
    "perf test": f'onnxruntime_perf_test -e tensorrt -i "{lines("{0}|{1}", OPTIONS, " ")}" m.onnx',
    "export": "G=2\n" + lines("export {0}={2}", VARIABLES).replace(str(2 << 30), "$((G << 30))") + "\npython app.py",
    "before a command": lines("{0}={1}", VARIABLES, " ") + " python app.py",
    "docker run": f"docker run {lines('-e {0}={1}', VARIABLES, ' ')} image",
    "ENV": lines("ENV {0} {2}", VARIABLES),
    "set": lines('set "{0}={1}"', VARIABLES),
    "PowerShell": lines("$env:{0} = {2}", VARIABLES),
    "Kubernetes": lines('- name: {0}\n  value: "{1}"', VARIABLES),
    "os.environ": "import os\n" + lines('os.environ["{0}"] = "{1}"', VARIABLES),
    "variables in JSON": json.dumps({"env": VARIABLES}),
    "config.pbtxt": triton(TRITON),
    "Triton's JSON": json.dumps({"gpu_execution_accelerator": [{"name": "tensorrt", "parameters": TRITON}]}),
}


def warnings(data):
    return " ".join(it["message"] for it in data["findings"] if it["severity"] != "note")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_build(form):
    data = explain(FORMS[form])
    command = read_command(FORMS[form])
    assert (data["tool"], warnings(data), "second" in data) == ("onnxruntime", "", False)
    assert command.settings == Settings(fp16=True, workspace_bytes=2 << 30, optimization_level=2)
    assert {name: it.points for name, it in command.profiles[0].items()} == dict.fromkeys(
        ("a", "b:0"), ((1, 3), (2, 3), (8, 3))
    )
    assert data["provider_options"] == OPTIONS | {"trt_engine_cache_enable": True, "trt_timing_cache_enable": True}


@pytest.mark.parametrize(
    ("text", "expected", "said"),
    [
        ("InferenceSession('m.onnx', providers=['TensorrtExecutionProvider'])", {"strongly_typed": True}, ""),
        ("{'trt_int8_enable': False, 'trt_max_workspace_size': 0}", {"strongly_typed": True}, ""),
        ("{'trt_fp16_enable': 1}", {"fp16": True}, "only True or False"),
        ("ORT_TENSORRT_FP16_ENABLE=true", {"fp16": True}, "only a number"),
        ("{'trt_fp16_enable': True, 'trt_max_workspace_size': '4G'}", {"fp16": True, "workspace_bytes": 4}, "4 bytes"),
        ("{'trt_bf16_enable': True, 'trt_dla_enable': True}", {"bf16": True}, "A DLA needs"),
        ("{'trt_fp16_enable': True, 'trt_engine_hw_compatible': True}", {"fp16": True}, "trt_engine_cache_enable"),
        ("{'trt_fp16_enable': True, 'trt_layer_norm_fp32_fallback': True}", {"fp16": True}, "is not applied"),
        ("{'trt_fp16_enable': True, 'trt_layer_norm_fp32_fallback': False}", {"fp16": True}, ""),
        ("{'trt_fp16_enable': True, 'trt_of_next_year': 1}", {"fp16": True}, "trt_of_next_year"),
        (
            "{'trt_fp16_enable': True, 'device_id': rank, 'trt_engine_cache_path': here(), **more}",
            {"fp16": True},
            "more",
        ),
        ("{'trt_fp16_enable': args.half}", {}, "args.half"),
        ("[('TensorrtExecutionProvider', {\n  'trt_fp16_enable': not args.fp32,\n}),", {}, "not args.fp32"),
        ("o.trt_fp16_enable = 1;\no.trt_max_workspace_size = cfg.gb << 30;", {"fp16": True}, "cfg.gb"),
        ("o = {'trt_int8_enable': False}\nif half:\n    o['trt_fp16_enable'] = True", {}, "True if half"),
        ("if [ $H ]; then\n  export ORT_TENSORRT_FP16_ENABLE=1\nfi", {}, "only running"),
        ("os.environ['ORT_TENSORRT_INT8_ENABLE'] = '1'\no = {'trt_fp16_enable': True}", {"fp16": True}, "INT8_ENABLE"),
        ("{'trt_fp16_enable': True, 'trt_profile_max_shapes': 'a:1'}", {"fp16": True}, "all three"),
        (triton({"trt_fp16_enable": 1}), {"fp16": True}, "Use precision_mode"),
        (
            "{'trt_fp16_enable': True, 'trt_tactic_sources': '-JIT_CONVOLUTIONS,+CUBLAS'}",
            {"fp16": True, "tactic_sources": ("CUBLAS", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")},
            "only adds",
        ),
    ],
)
def test_what_onnxruntime_makes_of_its_options(text, expected, said):
    assert read_command(text).settings == Settings(**expected)
    assert said in warnings(explain(text)) and bool(said) == bool(warnings(explain(text)))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("{'trt_fp16_enabled': True}", "Did you mean trt_fp16_enable"),
        ("ORT_TENSORRT_FP16_ENABLED=1", "Did you mean ORT_TENSORRT_FP16_ENABLE"),
        ("{'trt_max_workspace_size': 'lots'}", "not a number of bytes"),
        ("{'trt_profile_min_shapes': 'a:1,a:2', 'trt_profile_max_shapes': 'a:4'}", "once for each profile"),
        (triton({"precision_mode": "FP64"}), "not one of its values"),
        (triton(TRITON).replace("onnxruntime", "tensorflow"), "TensorFlow"),
        ("InferenceSession('m.onnx', providers=['CUDAExecutionProvider'])", "There is no"),
    ],
)
def test_refusals_say_what_to_do(text, advice):
    with pytest.raises(InputError, match=advice):
        explain(text)


@st.composite
def builds(draw):
    values = {
        **dict.fromkeys(("fp16", "bf16", "int8", "sparsity", "strip_weights"), st.booleans()),
        "workspace_bytes": maybe(sizes),
        "optimization_level": maybe(st.integers(0, 5)),
        "max_aux_streams": maybe(st.integers(0, 4)),
        "hardware_compatibility": st.sampled_from([None, "ampere_plus"]),
        "preview_features": st.sampled_from([(), (("ALIASED_PLUGIN_IO_10_03", True),)]),
        "plugins": st.lists(paths.filter(lambda it: ";" not in it), unique=True, max_size=2).map(tuple),
    }
    drawn = draw(st.fixed_dictionaries(values))
    if drawn["int8"]:
        drawn |= {"calibration_cache": draw(maybe(paths)), "dla_core": 1, "gpu_fallback": True}
    inputs = draw(st.lists(names, unique=True, min_size=1, max_size=2))
    return Settings(**drawn), draw(st.lists(st.fixed_dictionaries(dict.fromkeys(inputs, ranges())), max_size=3))


@given(builds(), paths, st.sampled_from([(8, 6), (10, 16)]))
def test_round_trip(build, onnx, version):
    settings, profiles = build
    text = equivalent_commands(onnx, "e", settings, profiles, BuilderInfo("tensorrt", dotted(version)))["onnxruntime"]
    command = read_command(text, dotted(version))
    typed = version > (9, 0) and not (settings.fp16 or settings.bf16 or settings.int8)
    assert effective(command.settings, version).changes_from(effective(settings, version)) == (
        {"strongly_typed": True} if typed else {}
    )
    assert (command.onnx, list(command.profiles)) == (onnx, profiles) and "cannot set" not in text
    once = explain(text, tensorrt=dotted(version))
    again = explain(json.dumps(once["provider_options"]), tensorrt=dotted(version))
    assert (again["settings"], again["provider_options"]) == (once["settings"], once["provider_options"])


def test_what_no_option_can_set_is_named():
    settings = Settings(tf32=False, max_tactics=2, tactic_sources=())
    text = equivalent_commands("m.onnx", "e", settings, [], BuilderInfo("tensorrt", "10.16"))["onnxruntime"]
    assert text.endswith("# onnxruntime cannot set: tf32, tactic sources, max tactics")


@pytest.fixture
def repository(saved, tmp_path):
    """A Triton model's folder, whose newest version is 10."""
    for version in ("2", "10"):
        (tmp_path / version).mkdir()
    saved(parse("g (float[n, 3] a) => (float[n, 3] y) { y = Relu(a) }"), "10/model.onnx")
    return tmp_path


def job_for(repository, values):
    (repository / "config.pbtxt").write_text(triton(values))
    return from_command(f"@{repository / 'config.pbtxt'}")


def test_a_triton_config_finds_its_model_and_fixes_no_shape(repository):
    job = job_for(repository, {"precision_mode": "FP16"})
    assert (job.model, job.profiles) == (repository / "10/model.onnx", [])
    assert any("again for each shape" in it.message for it in job.findings)


def test_only_a_timing_cache_that_exists_is_used(repository):
    values = {"trt_timing_cache_enable": "true", "trt_engine_cache_path": "2"}
    assert job_for(repository, values).settings.timing_cache is None
    (cache := repository / "2/TensorrtExecutionProvider_cache_sm89.timing").touch()
    assert job_for(repository, values).settings.timing_cache == str(cache)


def test_the_scales_of_onnxruntimes_own_calibrator_are_read(repository):
    from onnxruntime.quantization import write_calibration_table
    from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData

    values = {"precision_mode": "INT8", "int8_calibration_table_name": "calibration.flatbuffers"}
    with pytest.raises(InputError, match="does not exist"):
        job_for(repository, values)
    (repository / "calibration.flatbuffers").write_text("TRT-8600-EntropyCalibration2\n")
    with pytest.raises(InputError, match="native"):
        job_for(repository, values)
    extremes = {"a": (np.array(-1, "f"), np.array(2.5, "f"))}
    write_calibration_table(TensorsData(CalibrationMethod.MinMax, extremes), str(repository))
    assert job_for(repository, values).settings.tensor_ranges == (("a", 2.5),)


def test_diagnose_ends_with_options_that_repeat_its_build(saved, tmp_path):
    model = saved(model_of(mlp, 1, shape=("n", 8, WIDTH)))
    options = {"trt_max_workspace_size": 1 << 30} | {name: f"x:{it[2]}x8x{WIDTH}" for name, it in SHAPES.items()}
    ran = cli("diagnose", model, "--command", repr(options), "--fp16", "--out", tmp_path / "run")
    assert ran.returncode == 0 and "has no setting" not in ran.stdout
    printed = ran.stdout.partition("with your own model")[2].splitlines()[1]
    assert explain(printed)["settings"] == explain(repr(options | {"trt_fp16_enable": True}))["settings"]
