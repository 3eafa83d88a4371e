"""What is said of a model's repeated blocks, against cost laws whose truth is known."""

import random

import onnx
import pytest

from benchmarks.block_costs import model_with
from buildprof.bottleneck.block_costs import BlockCosts
from buildprof.bottleneck.block_verdict import explain_blocks
from buildprof.examples.catalogue import plain_transformer
from buildprof.examples.patterns import gather_add, resize_chain
from buildprof.schema.findings import Bottleneck
from buildprof.schema.trials import TrialResult
from buildprof.search.strategy import load_strategy
from tests.search.simulator import RTX, Search, Simulator

STEPS = [step for step in load_strategy("default").steps if step.name in ("as given", "blocks rolled", "locate")]


def size(nodes):
    return sum(node.op_type != "Constant" for node in nodes)


def explained(variant, cost, **options):
    options = {"builder": RTX, "budget": 4, "steps": STEPS, "always_locate": True, **options}
    return Search(Simulator(cost, jobs=2), variant, **options).bottleneck


def test_a_mildly_costly_construct_in_every_block_is_ranked_first(variant_of):
    proto, planted = model_with(gather_add, 5, 12)
    found = explained(
        variant_of(proto),
        lambda trial, nodes: 0.2 + 0.002 * size(nodes) + 0.045 * sum(it.name in planted for it in nodes),
    )
    top, rest = found.costs
    assert len(planted.intersection(top.nodes)) > 0.9 * len(planted) and len(top.nodes) < 2.1 * len(planted)
    assert top.low < 12 * 0.47 < top.high and rest.seconds < top.seconds / 2 and not found.ops


@pytest.mark.parametrize("seed", range(3))
def test_noise_names_no_part_of_a_plain_block(variant_of, seed):
    noise = random.Random(seed)
    found = explained(
        variant_of(plain_transformer(32)), lambda trial, nodes: (0.2 + 0.004 * size(nodes)) * noise.uniform(1, 1.2)
    )
    assert [cost.what for cost in found.costs] == ["32 repeated blocks"] and "cannot tell" in found.explanation
    assert not found.ops and not found.node_seconds and found.low < 1.1 * (0.2 + 0.004 * 32 * 66) < found.high


def test_dynamic_shapes_are_priced(variant_of):
    def cost(trial, nodes):
        return 0.2 + 0.004 * size(nodes) * (1.5 if trial.build_input.dynamic else 1)

    found = explained(variant_of(plain_transformer(24, dynamic=True)), cost)
    blocks, shapes = found.costs
    assert shapes.what == "dynamic shapes" and not shapes.nodes
    assert shapes.seconds / blocks.seconds == pytest.approx(1 / 3, abs=0.1)
    assert found.blocks.low < 0.004 * 66 * 1.5 < found.blocks.high


def test_blocks_that_are_slow_only_together_are_still_taken_apart(variant_of):
    proto, planted = model_with(gather_add, 5, 8)

    def cost(trial, nodes):
        return 0.2 + 0.002 * size(nodes) + 0.5 * max(0, sum(it.name in planted for it in nodes) - 10)

    found = explained(variant_of(proto), cost, steps=[STEPS[0], STEPS[-1]], budget=40)
    assert set(found.costs[0].nodes) == planted and len(found.nodes) <= len(planted)


def test_a_probe_without_a_part_is_still_one_graph(variant_of):
    ends = {}

    def cost(trial, nodes):
        graph = onnx.load(trial.build_input.path).graph
        onnx.checker.check_model(trial.build_input.path)
        ends[trial.label] = len(graph.input), len(graph.output), size(nodes)
        return 0.2 + 0.004 * size(nodes)

    explained(variant_of(plain_transformer(24)), cost)
    whole, less = ends["probe: 8 blocks"], ends["probe: 8 blocks without the MLP"]
    assert less[0] == whole[0] == 1 and less[1] <= 2 and less[2] < whole[2]


def test_no_figure_counts_each_copy_of_a_construct_that_is_compiled_once(variant_of):
    proto, planted = model_with(resize_chain, 1, 12)

    def cost(trial, nodes):
        return 0.1 + 0.002 * size(nodes) + 3 * any(it.op_type == "Resize" for it in nodes)

    found = explained(variant_of(proto), cost, steps=[STEPS[0], STEPS[-1]], budget=2)
    (region,) = found.regions
    assert planted.intersection(region.nodes) and (region.low or region.seconds) <= 3.1


@pytest.mark.parametrize(("build_seconds", "verdict"), [(2.0, "spread"), (25.0, "unknown")])
def test_blocks_are_blamed_only_if_they_can_explain_the_build(build_seconds, verdict):
    costs = BlockCosts(("a", "b"), 7, 49, {1: 0.17, 2: 0.32, 4: 0.56, 7: 1.14}, noise=0.1)
    found = explain_blocks(costs, None, TrialResult(1, "built", build_seconds), Bottleneck("spread", trial=1))
    assert (found.verdict, bool(found.costs), found.trial) == (verdict, verdict == "spread", 1)


def test_without_locate_the_parts_of_a_block_are_not_probed(variant_of):
    executor = Simulator(lambda trial, nodes: 0.2 + 0.004 * size(nodes), jobs=2)
    found = Search(executor, variant_of(plain_transformer(32)), builder=RTX, budget=4, steps=STEPS).bottleneck
    assert [cost.what for cost in found.costs] == ["32 repeated blocks"] and not executor.labels("probe")
