import msgspec
import pytest

from buildprof.bottleneck.from_log import blame, read_from_log
from buildprof.buildlog.names import nodes_of_layers
from buildprof.graph.io.load import load_model
from buildprof.schema.timeline import LayerTime, Timeline
from buildprof.schema.trials import TrialResult
from tests.buildlog.logs import network_of, recorded, tracked
from tests.support import parse

OWNERS = {"conv": "conv", "relu": "relu", "add (1), b": "add (1), b", "conv_out": "conv", "w": "conv", "7": "7"}


@pytest.mark.parametrize(
    ("layer", "nodes"),
    [
        ("conv + relu", ("conv", "relu")),
        ("conv || relu", ("conv", "relu")),
        ("PWN(PWN(w + (Unnamed Layer* 3) [Shuffle], relu), 7)", ("conv", "relu", "7")),
        ("add (1), b", ("add (1), b",)),
        ("Optimizer Reformat(<in> -> conv_out)", ("conv",)),
        ("Optimizer Reformat(reshape_before_conv_out_tensor -> <out>)", ("conv",)),
        ("Optimizer Reformat(relu__tensor12 -> <out>)", ("relu",)),
        ("PWN(relu__part3, conv__part4)", ("relu", "conv")),
        ("conv_out copy", ("conv",)),
        ("{ForeignNode[w...relu]}", ("conv", "relu")),
        ("(Unnamed Layer* 7) [Shuffle]", ()),
        ("convolution", ()),
    ],
)
def test_layer_names_lead_to_nodes(layer, nodes):
    assert nodes_of_layers([layer], OWNERS) == {layer: nodes}


def test_an_unnamed_layer_goes_with_its_neighbours_but_not_with_distant_ones():
    layers = ["PWN((Unnamed Layer* 50) [Unary], relu)", "(Unnamed Layer* 48) [Shuffle]", "(Unnamed Layer* 9) [Shuffle]"]
    assert list(nodes_of_layers(layers, OWNERS).values()) == [("relu",), ("relu",), ()]


def test_the_parser_s_lines_map_nine_tenths_of_a_recorded_build():
    tracker = tracked(recorded("asymformer_level0"))
    op_types, timeline = tracker.network.op_types, tracker.timeline()
    found = blame(TrialResult(1, "built", 1, timeline=timeline), op_types, {it: (it,) for it in op_types}, fits=False)
    assert found.mapped_share > 0.9
    fused = next(layer for layer in timeline.layers if layer.work == "pointwise")
    assert [op_types[node] for node in fused.nodes] == ["BatchNormalization", "Add"]


def test_the_model_maps_what_the_log_does_not(saved):
    proto = parse("g (float[2] x) => (float[2] y) { [first] t = Relu(x)\n [second] y = Tanh(t) }")
    layers = [("Optimizer Reformat(x -> <out>)", 1.0), ("PWN(second__part0)", 6.0), ("other", 3.0)]
    timeline = Timeline(
        layers=tuple(LayerTime(it, "pointwise", s, 1, True) for it, s in layers), work={"pointwise": 10}
    )
    found = read_from_log(TrialResult(1, "built", 10, timeline=timeline), load_model(saved(proto)), fits=False)
    assert (found.node_seconds, found.mapped_share) == ({"second": 6, "first": 1}, 0.7)


def test_each_precision_of_a_foreign_node_is_timed():
    timeline = tracked(recorded("bert_level3")).timeline()
    assert timeline.layers[0].precisions == pytest.approx({"fp32": 48.1, "fp16": 39.2}, abs=0.1)
    assert (timeline.layers[0].formats, timeline.layers[0].tactics) == (2, 2)
    assert "fp32 48.1 s, fp16 39.2 s" in blame(TrialResult(1, "built", 1, 0, timeline), {}, {}, fits=False).explanation
    assert [round(it.seconds) for it in timeline.silences if it.work == "compiler"] == [47, 38]
    assert [round(it.seconds) for it in timeline.stretches] == [87]
    assert max(it.host_bytes for it in timeline.memory) == 3059 << 20


def test_what_is_stored_is_bounded_and_tiny_for_a_short_build():
    long = tracked(network_of([("Conv", channels, 1 + channels / 100) for channels in range(200)])).timeline()
    assert len(long.stretches) <= 151 and max(it.seconds for it in long.stretches) == pytest.approx(2.99)
    assert [it.start for it in long.stretches] == sorted(it.start for it in long.stretches)
    assert len(msgspec.json.encode(tracked(network_of([("Conv", 1, 0.1)])).timeline())) < 1000


def test_the_slowest_layer_goes_by_its_nodes_and_comes_with_those_that_would_take_over_its_cost():
    op_types = {"bn1": "BatchNormalization", "bn2": "BatchNormalization", "relu": "Relu", "add1": "Add", "add2": "Add"}
    layers = (
        LayerTime("PWN((Unnamed Layer* 4) [Unary], bn1, add1)", "pointwise", 50, 1, True, nodes=("bn1", "add1")),
        LayerTime("PWN(relu)", "pointwise", 9, 1, True, nodes=("relu",)),
        LayerTime("bn2 copy", "reformat", 5, 1, True, nodes=("bn2", "add2")),
        LayerTime("PWN(add2, bn2)", "pointwise", 3, 1, True, nodes=("add2", "bn2")),
    )

    def explained(layers):
        result = TrialResult(1, "built", 67, timeline=Timeline(layers=layers, work={"pointwise": 62, "reformat": 5}))
        return blame(result, op_types, {it: (f"user/{it}",) for it in op_types}, fits=False).explanation

    assert "was user/bn1 + user/add1 (50 s). 1 more layer of the same ops took 3 s" in explained(layers)
    assert explained(layers[1:]).endswith("was PWN(relu) (9 s).")
    assert explained((LayerTime("PWN(relu)", "pointwise", 9, 1, False, nodes=("relu",)),)).endswith("(over 9 s).")
