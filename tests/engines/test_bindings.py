import msgspec
import pytest

from buildprof.engines.bindings import compare_bindings, input_findings
from buildprof.graph.io.load import load_model
from buildprof.schema.bindings import Binding, BindingCheck
from buildprof.schema.shapes import parse_profiles
from buildprof.trt_worker.inspect_engine import network_bindings
from tests.engines.samples import parsed_by_rtx
from tests.support import parse

MODEL = """g (float[N,4] image, int64[N] ids, float[2] idle, float[N,4] like) => (float[N,4] boxes, int64[N] labels)
    <float[1] gain = {2}> {
    inner = Mul(image, gain)  s = Shape(like)  boxes = Expand(inner, s)  labels = Add(ids, ids)
}"""
NAMES = ("image", "ids", "idle", "like", "boxes", "labels")


@pytest.fixture
def model(saved):
    return load_model(saved(parse(MODEL)))


def said(check, code):
    return " ".join(it.message for it in check.findings if it.code == code)


def test_what_the_parser_makes_matches(model):
    _, _, network, _alive = parsed_by_rtx(parse(MODEL))
    bindings = msgspec.convert(network_bindings(network), list[Binding])
    assert (bindings[1], bindings[4]) == (
        Binding("ids", "input", "int64", (-1,)),
        Binding("boxes", "output", "float32", (-1, 4)),
    )
    check = compare_bindings(model, bindings)
    assert check == BindingCheck(findings=tuple(input_findings(model)))
    assert "'idle'" in said(check, "input_unused")


@pytest.mark.parametrize(
    ("lost", "gained", "cause"),
    [
        ("idle", (), "Nothing that leads to an output reads it"),
        ("like", (), "Only its shape is read"),
        ("ids", (), "Tracing freezes"),
        ("image", ("images",), "'images' under another name"),
        ("labels", (), "cut off or unmarked"),
    ],
)
def test_a_missing_binding_has_a_cause(model, lost, gained, cause):
    check = compare_bindings(model, [Binding(name) for name in (*NAMES, *gained) if name != lost])
    assert (check.missing, check.extra, check.reordered) == ((lost,), gained, False)
    assert cause in said(check, "binding_missing")
    assert check.findings[0].severity == "error"


@pytest.mark.parametrize(("name", "cause"), [("gain", "it is a constant"), ("inner", "inner tensor"), ("nms", "NMS")])
def test_an_extra_binding_has_a_cause(model, name, cause):
    check = compare_bindings(model, [*map(Binding, NAMES), Binding(name, "output")])
    assert (check.missing, check.extra) == ((), (name,))
    assert cause in said(check, "binding_extra")


def test_order_type_and_shape(model):
    bindings = [
        Binding("image", "input", "float16", (1, 4)),
        Binding("ids", "input", "int32", (-1,)),
        Binding("idle", "input", "float32", (3,)),
        Binding("like"),
        Binding("labels", "output", "int64", (1,)),
        Binding("boxes", "output", "float32", (4,)),
    ]
    check = compare_bindings(model, bindings)
    assert (check.reordered, check.retyped, check.reshaped) == (True, ("image", "ids"), ("image", "idle", "boxes"))
    assert [it.severity for it in check.findings if it.code == "binding_retyped"] == ["warning", "note"]
    fixed_on_purpose = parse_profiles("image:1x4", None, None, None)
    assert compare_bindings(model, bindings, fixed_on_purpose).reshaped == ("idle", "boxes")


def test_bindings_whose_type_changed_alike_are_one_finding(model):
    bindings = [Binding("image", "input", "float16"), Binding("idle", "input", "float16")]
    (finding,) = (it for it in compare_bindings(model, bindings).findings if it.code == "binding_retyped")
    assert "inputs 'image', 'idle' are float32 in the model and float16 in the engine" in finding.message
