"""On classic TensorRT a culprit must explain the build, and the builds that are there anyway are asked first."""

import pytest
from msgspec.structs import replace

from buildprof.bottleneck.diagnosis import Diagnosis
from buildprof.bottleneck.free_evidence import BuiltPart, CompiledOnce
from buildprof.bottleneck.located import Culprit, Located
from buildprof.examples.builder import GraphBuilder
from buildprof.examples.patterns import transformer
from buildprof.graph.summary.outline import outline_of
from buildprof.schema.settings import Settings
from buildprof.schema.timeline import LayerTime, Timeline
from buildprof.schema.trials import TrialResult
from buildprof.search.strategy import Step
from tests.search.simulator import Search, Simulator, blocks_in
from tests.support import model_of

LOCATE = (Step("as given", model="original"), Step("locate", "locate"))
FOREIGN = "{ForeignNode[/Cos.../Exp]}"


def with_a_stem_and_head(layers):
    g = GraphBuilder()
    x = transformer(g, g("Cos", g("Sin", "x")), layers)
    return g.model(g("Exp", g("Abs", x)), [1, 64, 64])


def build(status, compiling, **pointwise):
    layers = [LayerTime(FOREIGN, "compiler", compiling, 1, status == "built")]
    layers += [LayerTime(f"PWN(/{op})", "pointwise", seconds, 4, True) for op, seconds in pointwise.items()]
    work = {"compiler": compiling, "pointwise": sum(pointwise.values())}
    timeline = Timeline(layers=tuple(sorted(layers, key=lambda it: -it.seconds)), work=work)
    return TrialResult(1, status, sum(work.values()), timeline=timeline)


def shared(variant, block, stem):
    nodes = tuple(name for name in variant.model.nodes if name.startswith("/layer"))
    parts = BuiltPart(("/Sin", "/Cos"), 1, stem), BuiltPart(nodes, 30, build("built", block))
    return CompiledOnce(nodes, 30, max(block, stem.seconds), parts)


@pytest.fixture
def variant(variant_of):
    return variant_of(with_a_stem_and_head(2))


def test_wide_blocks_and_a_new_process_do_not_convict_the_stem_or_head(variant_of):
    seen = set()

    def cost(trial, nodes):
        if "calibration" in trial.label:
            return 0.025 * len(nodes)
        is_cold = trial.role == "probe" and any(it.op_type == "Sin" for it in nodes) and not seen
        seen.update([True] * is_cold)
        return 0.11 * sum(it.op_type != "Constant" for it in nodes) + 13 * is_cold

    executor = Simulator(cost, jobs=2)
    found = Search(
        executor, variant_of(with_a_stem_and_head(12)), steps=LOCATE, budget=40, always_locate=True
    ).bottleneck
    (top,) = found.costs
    assert seen and (found.verdict, found.nodes, top.what) == ("spread", (), "12 repeated blocks")
    assert top.seconds == pytest.approx(executor.build_of("as given").total, rel=0.1)
    assert not any(" block" in label for label in executor.labels("probe"))


@pytest.mark.parametrize(
    ("seconds", "basis", "pointwise", "is_blamed"),
    [
        (19, "measured", {}, False),
        (60, "measured", {}, True),
        (19, "lower_bound", {}, True),
        (19, "lower_bound", {"Sin": 1.7}, False),
    ],
)
def test_a_culprit_needs_a_real_share_of_the_time_where_the_log_puts_it(variant, seconds, basis, pointwise, is_blamed):
    located = Located(variant, culprits=[Culprit(variant, variant.positions_of(["/Sin"]), seconds, basis)])
    found = Diagnosis(variant, Settings(), build("built", 87, **pointwise), 40, True, located).bottleneck
    assert found.nodes == ("/Sin",) * is_blamed and (found.verdict == "region") == is_blamed


def test_the_cures_builds_explain_a_stopped_build_with_no_probe(variant_of):
    steps = (LOCATE[0], Step("shared", "share", model="original"), LOCATE[1])
    executor = Simulator(lambda trial, nodes: 4 + 6 * blocks_in(nodes), jobs=4)
    found = Search(executor, variant_of(model_of(transformer, 12)), budget=None, steps=steps).bottleneck
    (top,) = found.costs
    assert (found.verdict, top.what, top.basis) == ("spread", "12 repeated blocks", "lower_bound")
    assert 0 < top.seconds < executor.build_of("as given").seconds and not executor.labels("probe")
    assert "a block took 10 s (one for 12)" in found.explanation


@pytest.mark.parametrize(
    ("block", "first", "count"), [(15, "30 repeated", 1), (4, "30 repeated", 2), (0.5, "timing", 2)]
)
def test_timed_layers_are_weighed_against_the_blocks_that_were_cut_short(variant, block, first, count):
    once = shared(variant, block, build("built", 1, Sin=11, Cos=11))
    found = Diagnosis(
        variant, Settings(), build("stopped", 14, Sin=10, Cos=10), 60, blocks_compiled_once=once
    ).bottleneck
    assert found.costs[0].what.startswith(first) and len(found.costs) == count
    assert ("/Sin" in found.explanation) == bool(found.ops) == (count == 2) and "/Exp" not in found.nodes
    assert not outline_of(variant.model, found, {}, "probes").root.share.blamed


def test_a_block_that_is_slow_by_itself_still_gives_a_verdict(variant):
    once = shared(variant, 65, build("built", 52))
    found = Diagnosis(variant, Settings(), build("stopped", 143), 60, blocks_compiled_once=once).bottleneck
    assert found.verdict == "spread" and [it.what for it in found.costs] == ["30 repeated blocks"]


def test_a_slow_stem_is_not_charged_to_the_blocks(variant):
    once = shared(variant, 1, build("built", 45))
    found = Diagnosis(variant, Settings(), build("stopped", 60), 60, blocks_compiled_once=once).bottleneck
    assert found.costs[0].nodes == ("/Sin", "/Cos") and "number of its repeated blocks" not in found.explanation


@pytest.mark.parametrize(
    ("error", "nodes"),
    [
        ("Error during shape inference of\n{tensor} : f32[1, 64, 64] = abs({operand}), name=abs", ("/Abs",)),
        ("Could not find any implementation for node {{ForeignNode[/Sin.../Exp]}}.", ("/Abs",)),
    ],
)
def test_an_error_is_blamed_on_its_tensors_node_and_never_on_a_foreign_nodes_ends(variant, error, nodes):
    message = error.format(tensor=variant.model.nodes["/Abs"].output[0], operand=variant.model.nodes["/Abs"].input[0])
    executor = Simulator(lambda trial, own: message if any(it.op_type == "Abs" for it in own) else 0.5)
    assert Search(executor, variant, steps=LOCATE).bottleneck.nodes == nodes
    assert bool(executor.labels("probe")) == ("ForeignNode" in error)


def test_blocks_that_a_stopped_build_had_not_come_to_outweigh_the_layers_before_them(variant):
    timed = build("stopped", 0, Sin=21, Cos=12)
    plain = replace(timed, timeline=replace(timed.timeline, layers=timed.timeline.layers[:2]))
    once = shared(variant, 15, build("built", 2, Sin=6))
    found = Diagnosis(variant, Settings(), plain, 60, blocks_compiled_once=once).bottleneck
    assert (found.costs[0].what, found.costs[0].basis, found.nodes) == ("30 repeated blocks", "lower_bound", ())
