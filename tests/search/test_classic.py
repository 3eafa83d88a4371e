"""The policy for builders that time tactics on a GPU, and whose engines can be run."""

import onnx
import pytest
from msgspec.structs import replace

from buildprof import Settings
from buildprof.examples.catalogue import plain_transformer
from buildprof.examples.patterns import LENGTH, WIDTH, transformer
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.options import Options
from buildprof.schema.timeline import Forecast
from buildprof.schema.traits import traits_of
from buildprof.search.accept import accept
from buildprof.search.build_pace import clearly_past
from buildprof.search.strategy import Step, load_strategy
from buildprof.store.models import ModelStore
from buildprof.transforms.base import Plan
from buildprof.transforms.rewrite import Rewrite
from buildprof.transforms.roll import RollBlocks
from buildprof.transforms.share_blocks import ShareBlocks
from buildprof.transforms.simplify import Simplify
from tests.search.simulator import CLASSIC, CLASSIC_10, RTX, Search, Simulator, blocks_in
from tests.support import mlp, model_of

NARROW, LEVEL_1_NARROW = "no mixed precision", "level 1, no mixed precision"
FP16 = Settings(fp16=True)
NO_PROBES = [step for step in load_strategy("default").steps if step.action != "locate"]


@pytest.fixture(scope="module")
def variant(variant_of):
    return variant_of(model_of(mlp, 4))


@pytest.fixture(scope="module")
def blocks(variant_of):
    return variant_of(plain_transformer(12))


def by_level(costs):
    return lambda trial, nodes: costs.get(trial.settings.optimization_level, 99)


def test_a_forecast_picks_the_next_build_without_waiting_for_the_budget(variant):
    executor = Simulator(by_level({0: 5}), "reformat", forecasts=True)
    search = Search(executor, variant, first=True)
    assert search.delivered == [("level 0", pytest.approx(7, abs=1))] and search.bottleneck.verdict == "layers"
    assert "level 1" not in executor.labels()


def test_the_only_build_of_a_strategy_runs_to_the_deadline(variant):
    executor = Simulator(by_level({}), "reformat", forecasts=True)
    Search(executor, variant, steps=load_strategy("profile").steps, deadline=40)
    assert executor.now == pytest.approx(40, abs=1)


def test_a_build_that_cannot_end_by_the_deadline_is_stopped(variant):
    executor = Simulator(lambda trial, nodes: 5000, "reformat", forecasts=True)
    assert Search(executor, variant, steps=NO_PROBES[:1] + NO_PROBES[-1:], max_pieces=1).best is None
    assert executor.now < 10


@pytest.mark.parametrize(
    ("options", "latency", "delivered"),
    [({}, 1.0, ["level 0", "level 1"]), ({}, 3.0, ["level 0"]), ({"first": True}, 1.0, ["level 0"])],
)
def test_the_rest_of_the_deadline_goes_into_a_faster_engine(variant, options, latency, delivered):
    executor = Simulator(by_level({None: 200, 0: 50, 1: 80}), "reformat", jobs=2, forecasts=True)
    steps = [it for it in NO_PROBES if it.name in ("as given", "level 1", "level 0")]
    search = Search(executor, variant, budget=100, steps=steps, latencies={"level 0": 2, "level 1": latency}, **options)
    assert [label for label, _ in search.delivered] == delivered


@pytest.mark.parametrize("is_wrong", [False, True])
def test_rolled_blocks_are_tried_again_with_all_layers_16_bit(blocks, is_wrong):
    executor = Simulator(lambda trial, nodes: 5 if "rolled" in trial.label else 99)
    steps = [step for step in NO_PROBES if step.action in ("build", "roll")]
    wrong, latencies = [f"blocks rolled, {NARROW}"] * is_wrong, {"blocks rolled": 2.0}
    best = Search(executor, blocks, settings=FP16, steps=steps, latencies=latencies, wrong=wrong).best
    assert best.plan.transform(RollBlocks) and bool(best.plan.settings.layer_precisions) != is_wrong


@pytest.mark.parametrize(("max_pieces", "is_tried"), [(1, True), (64, False)])
def test_where_blocks_cannot_be_shared_one_precision_is_tried_from_the_start(blocks, max_pieces, is_tried):
    executor = Simulator(lambda trial, nodes: 9 * blocks_in(nodes), jobs=4)
    steps = [step for step in load_strategy("default").steps if step.action != "roll"]
    Search(executor, blocks, budget=None, settings=FP16, steps=steps, max_pieces=max_pieces)
    assert [it.began < 5 for it in executor.builds if it.trial.label == NARROW] == [True] * is_tried
    assert "simplified" not in executor.labels()


@pytest.mark.parametrize(("status", "remedy"), [("differs", "--tolerance"), ("failed", "--max-shapes")])
def test_an_engine_that_does_not_run_gets_other_advice_than_one_that_differs(variant, status, remedy):
    class Checked(Search):
        def validate(self, attempt):
            return EngineCheck(label=attempt.label, status=status)

    advice = Checked(Simulator(lambda trial, nodes: 1), variant, steps=NO_PROBES).findings["no_right_engine"]
    assert [it for it in ("--tolerance", "--max-shapes") if it in advice] == [remedy]


def test_a_wrong_engine_never_wins(variant):
    def cost(trial, nodes):
        return 3 if trial.settings.layer_precisions or trial.settings.optimization_level == 0 else 99

    options = {"settings": FP16, "steps": NO_PROBES, "latencies": {"level 0": 2.0, LEVEL_1_NARROW: 1.5}}
    assert Search(Simulator(cost), variant, **options).best.label == NARROW
    search = Search(Simulator(cost), variant, wrong=[NARROW, LEVEL_1_NARROW], **options)
    assert search.best.label == "level 0" and NARROW in search.findings["engine_wrong"]
    unchecked = Search(Simulator(cost), variant, builder=replace(CLASSIC, cannot_run="no numpy"), **options)
    assert "could not be checked" in unchecked.skipped[NARROW]


@pytest.mark.parametrize(
    ("transforms", "changes", "status", "compared", "outcome"),
    [
        ((), (), "not_run", False, "accepted"),
        ((), ("numerics",), "not_compared", True, "unproven"),
        ((), ("numerics",), "not_run", True, "unproven"),
        ((), ("numerics",), "matches", True, "accepted"),
        ((Simplify(()),), (), "not_run", True, "accepted"),
        ((Simplify(()),), (), "not_run", False, "unproven"),
        ((Simplify(()),), (), "differs", True, "wrong"),
        ((RollBlocks(scan=True),), (), "not_compared", True, "unproven"),
        ((Rewrite("roll-into-loop", ()),), (), "not_run", True, "unproven"),
        ((ShareBlocks("refit"),), (), "not_compared", True, "unproven"),
        ((ShareBlocks("inputs"),), (), "not_run", True, "accepted"),
    ],
)
def test_each_change_needs_its_own_proof(transforms, changes, status, compared, outcome):
    plan, options = Plan(transforms, FP16, frozenset(changes)), Options(CLASSIC, traits_of(CLASSIC), FP16, max_pieces=8)
    assert accept(plan, EngineCheck(label="", status=status), options, compared=compared)[0] == outcome


@pytest.mark.parametrize(("allowed", "winner"), [((), None), (("precision",), "FP32 only")])
def test_only_another_precision_can_mend_a_wrong_first_engine(variant, allowed, winner):
    executor = Simulator(lambda trial, nodes: 0.5)
    best = Search(executor, variant, settings=FP16, wrong=["as given"], allowed=frozenset(allowed)).best
    assert (best and best.label, executor.labels()) == (winner, ["as given", *filter(None, [winner])])


def test_where_probes_prove_nothing_the_rolled_build_explains_the_time(blocks):
    executor = Simulator(lambda trial, nodes: "no" if "probe" in trial.label else 0.03 * len(nodes))
    search = Search(executor, blocks)
    (cost,) = search.bottleneck.costs
    assert search.bottleneck.verdict == "spread" and (cost.what, cost.basis) == ("12 repeated blocks", "lower_bound")
    assert 0 < cost.seconds < 0.03 * len(cost.nodes)
    assert "the number of its repeated blocks" in search.bottleneck.explanation


@pytest.mark.parametrize("fault", ["fails", "is wrong"])
def test_a_scan_gives_way_to_a_loop(blocks, fault):
    def is_scan(nodes):
        return any(node.op_type == "Scan" for node in nodes)

    class TheFirst(list):
        def __contains__(self, label):
            self.append(label)
            return len(self) == 1

    executor = Simulator(lambda trial, nodes: "no" if fault == "fails" and is_scan(nodes) else 0.03 * len(nodes))
    search = Search(executor, blocks, wrong=TheFirst() if fault == "is wrong" else (), first=True)
    assert search.best.plan.transform(RollBlocks) == RollBlocks(scan=False) and search.outcome == "built"


@pytest.mark.parametrize(("builder", "scan"), [(CLASSIC, False), (CLASSIC_10, True)])
def test_with_dynamic_shapes_8_6_gets_a_loop_at_once(variant_of, builder, scan):
    executor = Simulator(lambda trial, nodes: 5 if "rolled" in trial.label else 99)
    variant = variant_of(model_of(transformer, 12, shape=("batch", LENGTH, WIDTH)))
    assert Search(executor, variant, builder=builder, first=True).best.plan.transform(RollBlocks) == RollBlocks(scan)
    assert executor.labels() == ["as given", "blocks rolled"]


def test_a_model_without_blocks_is_not_rolled(variant):
    assert "too few" in Search(Simulator(by_level({0: 5})), variant).skipped["blocks rolled"]


@pytest.mark.parametrize(("work", "jobs", "cast"), [("compiler", 4, True), ("convolution", 2, False)])
def test_only_pieces_that_compile_share_a_gpu(variant_of, work, jobs, cast):
    executor = Simulator(lambda trial, nodes: 99 if len(nodes) > 60 else 4, work, jobs=4)
    steps = (Step("as given"), Step("split", "split"))
    search = Search(executor, variant_of(model_of(mlp, 32)), builder=replace(CLASSIC, gpus=(0, 1)), steps=steps)
    assert max(it.jobs for it in search.seen.attempts) == executor.most_at_once == jobs
    assert (onnx.load(search.best.pieces[1].build_input.path).graph.node[0].op_type == "Cast") == cast


def test_level_0_times_nothing_and_so_builds_beside_the_users_build(variant):
    executor = Simulator(by_level({None: 130, 0: 70}), "reformat", jobs=2, forecasts=True)
    search = Search(executor, variant, budget=100, deadline=10000, first=True)
    assert search.best.label == "level 0" and executor.build_of("level 0").began < 50


def test_pieces_that_time_tactics_are_not_built_at_once(variant_of):
    executor = Simulator(by_level({0: 5}), "convolution", jobs=4)
    search = Search(executor, variant_of(model_of(mlp, 12)), settings=FP16)
    assert not executor.labels("piece")
    assert search.best.label == "level 0" and executor.most_at_once == 2


def test_a_paused_build_gives_up_its_memory_and_is_built_after_all(variant):
    executor = Simulator(by_level({None: 30}), "convolution", jobs=2, builds_that_fit=1)
    search = Search(executor, variant, steps=[NO_PROBES[0], Step("l", set={"optimization_level": 0})])
    assert executor.most_in_memory == 1 and search.best.label == "as given" and search.outcome == "over_budget"


@pytest.mark.parametrize(("spent", "level", "stopped"), [(10, 3, False), (25, 3, True), (25, 1, False), (60, 3, False)])
def test_an_early_forecast_of_a_full_search_needs_less_of_a_margin(spent, level, stopped):
    assert clearly_past(Forecast(125, 1.5 * spent, spent / 125, {}), 100, Settings(optimization_level=level)) == stopped


@pytest.mark.parametrize(("at_least", "stopped"), [(60, False), (101, True)])
def test_on_a_shared_gpu_only_the_lower_bound_stops_a_build(at_least, stopped):
    assert clearly_past(Forecast(200, at_least, 0.2, {}), 100, Settings(), compiler_bound=True) == stopped


@pytest.mark.parametrize("parsing", [5, 80])
def test_a_build_that_is_past_the_budget_while_it_parses_does_not_rule_out_the_compiler(blocks, parsing):
    executor = Simulator(
        lambda trial, nodes: {"parsing": parsing, "compiler": 900} if len(nodes) > 500 else 0.5, jobs=2
    )
    search = Search(executor, blocks, budget=2, steps=NO_PROBES[:6], first=True)
    assert search.best.plan.transform(RollBlocks) and search.delivered[0][1] < 2.5 * parsing


@pytest.mark.parametrize("budget", [None, 90])
def test_workers_for_a_budgets_ladder_start_well_before_its_first_step(variant, budget):
    executor = Simulator(by_level({None: 300, 0: 60}), "reformat", jobs=8)
    Search(executor, variant, budget=budget, steps=NO_PROBES, first=True)
    if budget:
        ((when, workers),) = executor.readied
        assert when < executor.build_of("level 0").began - 10 and 1 < workers < 8
    else:
        assert not executor.readied


def test_a_step_that_has_hardly_begun_gives_the_gpu_to_a_quicker_one(variant_of):
    class SlowToCut(Simulator):
        def background(self, work):
            return super().background(lambda: (self.spend(1), work())[1])

    def cost(trial, nodes):
        seconds = 20 if trial.role == "piece" else 40 if trial.settings.optimization_level else 100
        return {"compiler": seconds, "reformat": 1.5 * seconds}

    steps = [it for it in NO_PROBES if it.name == "as given" or it.name.endswith(LEVEL_1_NARROW)]
    executor = SlowToCut(cost, jobs=8, forecasts=True)
    best = Search(executor, variant_of(model_of(mlp, 12)), budget=90, settings=FP16, steps=steps, first=True).best
    whole, pieces = executor.build_of(LEVEL_1_NARROW), [it for it in executor.builds if it.trial.role == "piece"]
    assert len(best.pieces) == 3 and whole.began < max(it.began for it in pieces) < whole.began + 5


def test_no_probe_follows_an_engine_whose_one_block_took_longer_than_explaining_may(blocks):
    executor = Simulator(lambda trial, nodes: 70 * blocks_in(nodes) or 5, jobs=8)
    steps = [step for step in load_strategy("default").steps if step.action != "roll"]
    search = Search(executor, blocks, budget=None, deadline=1e5, steps=steps, check_seconds=55)
    assert executor.now < search.delivered[0][1] + 5


@pytest.mark.parametrize("shared_seconds", [1, 900])
def test_once_rolled_blocks_are_slow_probes_go_before_shared_ones_which_still_get_their_turn(blocks, shared_seconds):
    def cost(trial, nodes):
        return {"probe": 0.1, "piece": shared_seconds}.get(trial.role, 900)

    executor = Simulator(cost, jobs=2)
    search = Search(executor, blocks, builder=RTX, budget=None, deadline=300)
    first = {role: min(it.began for it in executor.builds if it.trial.role == role) for role in ("probe", "piece")}
    assert first["probe"] < first["piece"] < first["probe"] + 30
    assert bool(search.best) == (shared_seconds == 1)


@pytest.mark.parametrize("simplified_seconds", [40, 300])
def test_a_step_begun_on_a_low_forecast_holds_no_other_once_the_forecast_has_risen(variant_of, simplified_seconds):
    class RisingForecasts(Simulator):
        """As on 8.6, for a model that begins with small ForeignNodes and then times tactics."""

        def _forecast(self, build):
            if build.seconds < 8:
                return None
            seconds = min(build.total, 40 + 4 * build.seconds)
            compiler = min(0.9 * seconds, 70 if build.seconds < 15 else 40)
            work = {"compiler": compiler, "reformat": seconds - compiler}
            return Forecast(seconds, 1.2 * build.seconds, build.seconds / seconds, work)

    def cost(trial, nodes):
        return {"as given": 300, "simplified": simplified_seconds}.get(trial.label, 50)

    whole, smaller = (variant_of(model_of(mlp, depth)) for depth in (12, 8))
    executor, store = RisingForecasts(cost, jobs=8), ModelStore(whole, lambda profiles, names: smaller)
    search = Search(executor, whole, budget=90, steps=NO_PROBES, first=True, simplifiers=("onnxsim",), store=store)
    ((label, at),) = search.delivered
    assert executor.build_of("simplified").began < 20 and at < 90
    assert (label == "simplified") == (simplified_seconds < 90)
