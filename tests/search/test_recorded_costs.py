"""The default strategy on what real-width models were measured to cost on TensorRT 8.6.0, in FP16 on an H100."""

from dataclasses import dataclass, replace

import pytest

from buildprof import Settings
from buildprof.examples.catalogue import plain_transformer
from buildprof.schema.plans import Partition, RollBlocks, ShareBlocks
from buildprof.search.passes import roll
from buildprof.search.strategy import load_strategy
from tests.search.simulator import CLASSIC, CLASSIC_10, CLASSIC_11, Search, Simulator, blocks_in
from tests.support import mlp, model_of

BUILDERS = pytest.mark.parametrize("builder", [CLASSIC, CLASSIC_10, CLASSIC_11], ids=lambda it: it.version)
FOREIGN_NODE_SINCE_10 = 7  # seconds, in public logs of 10.16


@dataclass(frozen=True)
class Recorded:
    blocks: int
    plain: float
    one_block: float
    refit: float
    is_wide: bool = True

    def cost(self, builder):
        extra = 0 if builder is CLASSIC else FOREIGN_NODE_SINCE_10
        each = (self.plain - self.one_block) / (self.blocks - 1)

        def seconds(trial, nodes):
            count = blocks_in(nodes)
            return extra + (self.one_block + each * (count - 1) if count else 3)

        return seconds


MODELS = {
    "vit_large": Recorded(24, 166, 32, 0.27),
    "smollm_kv": Recorded(30, 278, 36, 0.1),
    "llama1b_kv": Recorded(16, 157, 36, 0.48),
    "dit": Recorded(20, 350, 22, 0.27),
    "narrow_llama": Recorded(32, 166, 14, 0.1, is_wide=False),
}


@pytest.fixture
def search(variant_of, monkeypatch):
    def run(model, builder=CLASSIC, jobs=3, **options):
        if model.is_wide:  # its stand-in is not
            monkeypatch.setattr(roll, "_MOST_BYTES_IN_A_BLOCK", 0)
        executor = Simulator(model.cost(builder), jobs=jobs, refit_seconds=model.refit)
        options = {"budget": model.plain / 3, "deadline": 4 * model.plain, "first": True, "check_seconds": 3} | options
        variant = variant_of(plain_transformer(model.blocks))
        return Search(executor, variant, builder=builder, settings=Settings(fp16=True), **options), executor

    return run


@BUILDERS
@pytest.mark.parametrize("name", MODELS)
def test_one_block_is_compiled_and_the_engine_is_in_hand_in_half_the_time(search, name, builder):
    model = MODELS[name]
    found, executor = search(model, builder)
    assert found.outcome == "built" and found.best.plan.transform(ShareBlocks if model.is_wide else RollBlocks)
    assert found.delivered[0][1] < model.plain / 2 and found.bottleneck.verdict == "spread"
    own = executor.build_of("as given")
    assert not own.was_paused and own.ended == pytest.approx(found.delivered[0][1])


@BUILDERS
def test_a_model_that_times_tactics_among_small_foreign_nodes_is_built_in_pieces_at_level_1(variant_of, builder):
    variant = variant_of(model_of(mlp, 2))  # too short to hold a run of blocks

    def asymformer(trial, nodes):
        share = {None: 1, 2: 0.95, 1: 0.62 if builder is CLASSIC and not trial.settings.layer_precisions else 0.36}
        scale = share.get(trial.settings.optimization_level, 0.3) * (0.55 if trial.role == "piece" else 1)
        return {"compiler": 200 * scale, "convolution": 40 * scale, "reformat": 31 * scale}

    executor = Simulator(asymformer, jobs=4, forecasts=True)
    options = {"budget": 90, "settings": Settings(fp16=True), "latencies": {"level 0": 2.0}}
    best = Search(executor, variant, builder=builder, first=True, **options).best
    assert best.fits and best.plan.transform(Partition) and best.plan.settings.optimization_level == 1


@pytest.mark.parametrize("jobs", [2, 3])
def test_with_a_budget_that_nothing_meets_one_block_still_comes_sooner_than_waiting(search, jobs):
    model = MODELS["vit_large"]
    found, _ = search(model, jobs=jobs, budget=5)
    assert found.outcome == "over_budget" and found.delivered[0][1] < 0.6 * model.plain


def test_the_users_build_is_delivered_when_every_cure_is_wrong(search):
    class AllButTheFirst:
        def __contains__(self, label):
            return label != "as given"

    model = MODELS["llama1b_kv"]
    found, executor = search(model, wrong=AllButTheFirst())
    assert found.delivered == [("as given", pytest.approx(model.plain + 3, abs=2))] and found.outcome == "over_budget"
    assert executor.labels().count("as given") == 1


def test_with_one_job_the_users_build_is_paused_and_goes_on_where_it_was(search):
    model = MODELS["llama1b_kv"]
    found, executor = search(model, jobs=1, budget=20, deadline=1000, wrong=["blocks shared"], max_pieces=20)
    assert executor.build_of("as given").was_paused and executor.labels().count("as given") == 1 and found.best


def test_a_build_that_ends_within_the_budget_wins_over_a_cure_that_is_still_building(search):
    found, executor = search(Recorded(24, 50, 45, 0.3), budget=55)
    assert [label for label, _ in found.delivered] == ["as given"] and found.bottleneck.verdict == "none"
    assert executor.labels("piece") and executor.now < 55


def test_the_baseline_is_finished_on_request(search):
    found, executor = search(MODELS["vit_large"], finish_baseline=True)
    assert found.best.label == "blocks shared" and executor.build_of("as given").future.result().built


@pytest.mark.parametrize(
    ("gpu_bytes", "is_wrong", "narrowed"), [(1, False, False), (1 << 30, False, True), (1 << 30, True, False)]
)
def test_spare_budget_goes_into_fewer_engines_and_16_bits_where_fp32_was_kept(search, gpu_bytes, is_wrong, narrowed):
    class Narrowed:
        def __contains__(self, label):
            return is_wrong and "no mixed precision" in label

    steps = [step for step in load_strategy("default").steps if step.action != "locate"]
    options = {"latencies": {"blocks shared": 1.2}, "gpu_bytes": gpu_bytes, "wrong": Narrowed(), "steps": steps}
    best = search(MODELS["smollm_kv"], first=False, **options)[0].best
    assert best.fits and best.plan.transform(ShareBlocks).blocks_in_a_piece > 1
    assert bool(best.plan.settings.layer_precisions) == narrowed


@BUILDERS
def test_what_is_paid_once_is_not_charged_to_the_blocks(search, builder):
    model = MODELS["vit_large"]
    found, executor = search(model, builder, first=False)
    blocks, whole = found.bottleneck.blocks, model.plain + (builder is not CLASSIC) * FOREIGN_NODE_SINCE_10
    assert blocks.count == 24 and blocks.low < 134 / 23 < blocks.high and blocks.seconds_each < model.one_block / 3
    assert found.bottleneck.low < whole < found.bottleneck.high
    assert found.bottleneck.costs[0].what == "the attention core"  # which is all that these costs go by
    assert min(it.began for it in executor.builds if it.trial.role == "probe") >= found.delivered[-1][1]


@pytest.mark.parametrize(("latency", "stays"), [(0.8, True), (1.2, False)])
def test_where_a_strategy_begins_with_a_cure_the_faster_engine_stays(search, latency, stays):
    steps = [step for step in load_strategy("default").steps if step.name == "blocks shared"]
    best = search(MODELS["smollm_kv"], first=False, steps=steps, latencies={"blocks shared": latency})[0].best
    assert (best.label == "blocks shared") == stays


def mostly_tactics(trial, nodes):
    """AsymFormer's whole build: 83 s of ForeignNodes in 390."""
    narrowed = trial.settings.optimization_level == 1 and trial.settings.layer_precisions
    tactics, scale = (
        0.2 if narrowed else 0.6 if trial.settings.optimization_level == 0 else 1,
        1 - 0.5 * (trial.role == "piece"),
    )
    return {"compiler": 83 * scale, "convolution": 150 * tactics * scale, "reformat": 157 * tactics * scale}


@pytest.mark.parametrize(("budget", "outcome"), [(90, "built"), (60, "over_budget")])
def test_pieces_share_the_gpu_where_their_settings_leave_mostly_compiling(variant_of, budget, outcome):
    options = {"budget": budget, "deadline": 200, "settings": Settings(fp16=True), "first": True}
    found = Search(Simulator(mostly_tactics, jobs=8, forecasts=True), variant_of(model_of(mlp, 2)), **options)
    assert (found.outcome, found.best.label) == (outcome, "3 pieces at level 1, no mixed precision")


def test_pieces_that_have_begun_go_on_beside_a_build_that_turns_out_to_have_no_time_to_spare(variant_of):
    class LowAtFirst(Simulator):
        def _forecast(self, build):
            forecast = super()._forecast(build)
            return replace(forecast, seconds=forecast.seconds / 2) if forecast and build.seconds < 30 else forecast

    steps = [it for it in load_strategy("default").steps if it.name == "as given" or it.pieces]
    executor, options = LowAtFirst(mostly_tactics, jobs=8, forecasts=True), {"settings": Settings(fp16=True)}
    found = Search(executor, variant_of(model_of(mlp, 2)), budget=90, deadline=500, steps=steps, **options)
    assert found.outcome == "built" and not any(build.was_paused for build in executor.builds)


@pytest.mark.parametrize(("proto", "simplified"), [(model_of(mlp, 2), True), (plain_transformer(8), False)])
def test_a_model_with_no_blocks_to_share_is_simplified_before_its_build_has_missed(variant_of, proto, simplified):
    executor = Simulator(lambda trial, nodes: 50, "convolution", jobs=3)
    found = Search(executor, variant_of(proto), budget=90, simplifiers=("onnxsim",))
    assert executor.labels() == ["as given"] and bool(found.seen.models) == simplified
