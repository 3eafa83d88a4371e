"""The locator's policy, against cost laws that real builders were seen to follow."""

from collections import Counter

import pytest

from benchmarks.slow_models import make
from buildprof.bottleneck.scaling import Growth, Point
from buildprof.examples.builder import GraphBuilder
from buildprof.examples.catalogue import plain_transformer
from buildprof.examples.patterns import transformer
from buildprof.search.strategy import Step
from tests.search.simulator import RTX, Search, Simulator
from tests.support import model_of

LOCATE = (Step("as given", model="original"), Step("locate", "locate"))


RESIZES = [node.name for node in make("needle_resize_chain", 3, 18, 6)[0].graph.node if node.op_type == "Resize"]
UPWARDS = set(RESIZES[::2])


def healthy(nodes):
    count = sum(node.op_type != "Constant" for node in nodes)
    return 0.1 + 0.003 * count * max(1, count / 800) ** 0.5


def guilty_count(nodes, truth, op_type=None):
    inner = [it for node in nodes for attribute in node.attribute for it in attribute.g.node]
    return sum(node.name in truth.must and op_type in (None, node.op_type) for node in (*nodes, *inner))


def exponential(nodes, truth):
    return 0.002 * 1.8 ** guilty_count(nodes, truth, "Gather")


def additive(nodes, truth):
    return 1.2 * guilty_count(nodes, truth, "Resize")


def alternating(nodes, truth):
    """Only the resizes upwards are slow."""
    return 3 * sum(node.name in truth.must for node in nodes if node.name in UPWARDS)


def fan_in(nodes, truth):
    return sum(len(node.input) ** 2 / 1000 for node in nodes if node.name in truth.must)


def only_as_a_whole(nodes, truth):
    return 30 * (guilty_count(nodes, truth) / len(truth.must)) ** 2.8


def locate(variant, cost, steps=LOCATE, **options):
    executor = Simulator(lambda trial, nodes: cost(nodes), jobs=2)
    return Search(executor, variant, builder=RTX, steps=steps, **options), executor


@pytest.mark.parametrize(
    ("kind", "size", "laws"),
    [
        ("needle_gather_add", 24, [exponential]),
        ("needle_interleaved", 20, [exponential]),
        ("needle_dynamic", 20, [exponential]),
        ("needle_in_branch", 20, [exponential]),
        ("needle_resize_chain", 18, [additive]),
        ("needle_in_loop", 12, [additive]),
        ("needle_resize_chain", 18, [alternating]),
        ("needle_wide_concat", 200, [fan_in]),
        ("needle_unbind_stack", 200, [fan_in]),
        ("needle_newton", 256, [only_as_a_whole]),
        ("needle_irregular", 300, [only_as_a_whole]),
        ("two_gather_resize", 18, [exponential, additive]),
    ],
)
def test_each_kind_of_culprit_is_named(variant_of, kind, size, laws):
    proto, truth = make(kind, seed=3, size=size, layers=6)
    search, _ = locate(variant_of(proto), lambda nodes: healthy(nodes) + sum(law(nodes, truth) for law in laws))
    named = set(search.bottleneck.nodes)
    assert search.bottleneck.verdict == "region"
    assert len(named & truth.must) >= 0.9 * len(truth.must)
    assert len(named & truth.may) >= 0.8 * len(named)


def test_the_growth_is_reported_and_locating_costs_the_same_however_slow_the_build(variant_of):
    spent = []
    for size in (20, 40):
        proto, truth = make("needle_gather_add", size=size, layers=4)
        search, executor = locate(
            variant_of(proto), lambda nodes, truth=truth: healthy(nodes) + exponential(nodes, truth)
        )
        spent.append(max(it.ended for it in executor.builds if it.trial.role == "probe"))
        assert search.bottleneck.regions[0].growth in ("x1.7 a step", "x1.8 a step")
        assert "unrolled_loop" in search.findings
    assert spent[1] < 1.3 * spent[0]


def test_a_healthy_deep_model_is_spread_and_few_of_its_blocks_are_built(variant_of):
    search, executor = locate(variant_of(plain_transformer(60)), healthy)
    assert (search.bottleneck.verdict, search.bottleneck.nodes) == ("spread", ())
    assert "60 repeated blocks in /encoder" in search.bottleneck.explanation
    assert max(trial.build_input.nodes for trial in executor.trials[1:]) < executor.trials[0].build_input.nodes / 3


def test_one_slow_op_in_every_block_is_named_in_all_of_them(variant_of):
    def cost(nodes):
        return healthy(nodes) + 1.5 * sum(node.op_type == "Erf" and node.name.startswith("/layer") for node in nodes)

    nodes = locate(variant_of(model_of(transformer, 12)), cost)[0].bottleneck.nodes
    assert set(nodes) == {f"/layer.{layer}/mlp/Erf" for layer in range(12)}


def odd_pair():
    g = GraphBuilder()
    x = transformer(g, "x", 3)
    for op_type in ("Sin", "Cos", "Softsign", "Abs", "Exp", "Neg", "Floor", "Elu"):
        x = g(op_type, x)
    return g.model(transformer(g, x, 3), [1, 64, 64])


def test_an_irregular_stretch_is_narrowed_to_the_guilty_pair(variant_of):
    def cost(nodes):
        return healthy(nodes) + 500 * ({"Abs", "Exp"} <= {node.op_type for node in nodes})

    assert locate(variant_of(odd_pair()), cost)[0].bottleneck.nodes == ("/Abs", "/Exp")


def test_when_time_runs_out_the_narrowest_region_so_far_is_given(variant_of):
    def cost(nodes):
        return healthy(nodes) + 500 * any(node.op_type == "Exp" for node in nodes)

    search, _ = locate(variant_of(odd_pair()), cost, deadline=20)
    assert "/Exp" in search.bottleneck.nodes and len(search.bottleneck.nodes) > 1
    assert "locating_unfinished" in search.findings


def test_a_failure_that_names_no_node_is_located_and_other_failures_prove_nothing(variant_of):
    def cost(nodes):
        kinds = Counter(node.op_type for node in nodes)
        if kinds["Exp"]:
            return f"Internal Error (Assertion {len(nodes)} < limit failed)"
        return "Some other error" if kinds["Sin"] else healthy(nodes)

    assert locate(variant_of(odd_pair()), cost)[0].bottleneck.nodes == ("/Exp",)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_part_that_takes_another_path_alone_is_built_with_a_healthy_block(variant_of, seed):
    def work(nodes):
        return "compiler" if any(node.op_type == "Softmax" for node in nodes) else "pointwise"

    proto, truth = make("needle_gather_add", seed=seed, size=20)
    executor = Simulator(
        lambda trial, nodes: healthy(nodes) + exponential(nodes, truth) * (work(nodes) == "compiler"), work
    )
    named = set(Search(executor, variant_of(proto), steps=LOCATE).bottleneck.nodes)
    assert len(named & truth.must) >= 0.9 * len(truth.must) and len(named - truth.may) <= 2


def test_on_classic_no_probe_is_too_small_for_the_compiler(variant_of):
    sizes = []

    def cost(trial, nodes):
        sizes.append(len(nodes))
        return 0.03 * len(nodes)

    bottleneck = Search(Simulator(cost), variant_of(plain_transformer(12)), steps=LOCATE, always_locate=True).bottleneck
    assert min(sizes) > 40
    assert "12 repeated blocks" in bottleneck.explanation and "In a block" not in bottleneck.explanation


def test_probes_that_all_fail_clear_nothing(variant_of):
    variant = variant_of(plain_transformer(6))
    executor = Simulator(lambda trial, nodes: "no" if "probe" in trial.label else 99 if len(nodes) > 400 else 0.5)
    search = Search(executor, variant, builder=RTX, steps=LOCATE)
    assert search.bottleneck.verdict == "unknown" and "probes_inconclusive" in search.findings


def test_cuts_go_where_the_evidence_points(variant_of):
    proto, truth = make("needle_gather_add", size=22, layers=8, seed=1)
    search, executor = locate(
        variant_of(proto), lambda nodes: healthy(nodes) + exponential(nodes, truth), (*LOCATE, Step("s", "split"))
    )
    assert len(search.best.pieces) == len(executor.labels("piece")) == 2


def test_a_change_of_contract_is_offered_but_applied_only_if_allowed(variant_of):
    variant = variant_of(plain_transformer(1, dynamic=True))
    steps = (Step("as given"), Step("pinned", concedes="shapes"))
    executor = Simulator(lambda trial, nodes: 2 if trial.build_input.profiles[0]["x"].fixed else 99)
    offered = Search(executor, variant, steps=steps)
    assert offered.best.label == "as given" and "--allow shapes" in offered.findings["offer"]
    allowed = Search(executor, variant, steps=steps, allowed=frozenset({"shapes"}))
    assert allowed.seen.fits and "contract_changed" in allowed.findings


@pytest.mark.parametrize(
    ("law", "words"),
    [(lambda n: 0.2 * n, "linearly"), (lambda n: 0.01 * n**2, "as n^2.0"), (lambda n: 0.001 * 1.7**n, "x1.7 a step")],
)
def test_growth_laws_are_recognised_and_extrapolated(law, words):
    growth = Growth(tuple(Point(n, law(n)) for n in (4, 12, 16)), noise=0.05)
    assert str(growth) == words
    assert growth.seconds(24) == pytest.approx(law(24))


def test_a_loop_is_blamed_beside_a_concat_that_costs_more(variant_of):
    proto, truth = make("needle_lstm_unrolled", size=256)

    def cost(trial, nodes):
        concat = sum(len(node.input) ** 2 for node in nodes if node.op_type == "Concat") / 6000
        return 99 if trial.role == "whole" else 0.1 + 0.0022 * sum(it.op_type != "Constant" for it in nodes) + concat

    search = Search(Simulator(cost), variant_of(proto), builder=RTX, steps=LOCATE)
    assert len(truth.must.intersection(search.bottleneck.nodes)) > 0.9 * len(truth.must)


def test_noise_between_two_neighbouring_probes_does_not_set_the_reported_ratio():
    doubling = {8: 0.2, 11: 1.6 / 1.6, 12: 3.2 * 1.3}
    assert str(Growth(tuple(Point(*it) for it in doubling.items()), noise=0.05)) == "x2.1 a step"
    assert str(Growth((Point(11, doubling[11]), Point(12, doubling[12])), noise=0.05)) == "exponentially"


def test_one_stall_of_the_machine_does_not_convict_healthy_blocks(variant_of):
    proto, truth = make("needle_gather_add", size=24, layers=8)
    variant = variant_of(proto)

    def cost(trial, nodes):
        is_stalled = trial.label in to_stall
        to_stall.discard(trial.label)
        return healthy(nodes) + exponential(nodes, truth) + 3 * is_stalled

    _, undisturbed = locate(variant, lambda nodes: healthy(nodes) + exponential(nodes, truth))
    for label in sorted(set(undisturbed.labels("probe"))):
        to_stall = {label}
        named = set(Search(Simulator(cost, jobs=2), variant, builder=RTX, steps=LOCATE).bottleneck.nodes)
        assert len(named & truth.must) >= 0.9 * len(truth.must) and len(named & truth.may) >= 0.8 * len(named), label
