"""The default strategy, with each build costing what it did in a recorded run on TensorRT 8.6.0."""

import json
import lzma
from pathlib import Path

import pytest

from buildprof import Settings
from buildprof.examples.catalogue import plain_transformer
from buildprof.search.strategy import load_strategy
from tests.search.simulator import CLASSIC, CLASSIC_10, CLASSIC_11, Search, Simulator, store_of

RECORDS = Path(__file__).parents[1] / "data" / "recorded"
# A plain build in a fresh process. The records' own builds were stopped.
PLAIN = {"bert_large_alone": 92, "bert_large": 130, "flux": 380, "llama3b_kv": 380, "sam_base": 91}
CHECK = 5
WIDE = [step for step in load_strategy("default").steps if step.action != "roll"]  # which the stand-in is not


class Record:
    def __init__(self, name, plain=None):
        events = list(map(json.loads, lzma.decompress((RECORDS / f"{name}.events.jsonl.xz").read_bytes()).splitlines()))
        labels = {it["number"]: it["label"] for it in events if it["event"] == "trial_started"}
        results = [it["result"] for it in events if it["event"] == "trial_finished"]
        self.results = {labels[it["number"]]: it for it in reversed(results)}
        self.latencies = {it["check"]["label"]: it["check"]["latency_ms"] for it in events if it["event"] == "checked"}
        self.plain = plain or self.results["as given"]["seconds"]
        self.first_engine, self.exit = next(it["at"] for it in events if it["event"] == "delivered"), events[-1]["at"]
        self.start_up = events[0]["at"]

    def longest(self, step):
        """None if it was cut short, or not tried."""
        results = [it for label, it in self.results.items() if label.split(":")[0] == step]
        return max(it["seconds"] for it in results) if any(it["status"] == "built" for it in results) else None

    def cost(self, trial, nodes):
        step, _, part = trial.label.partition(":")
        if step == "as given":
            work = self.results[step]["timeline"]["work"]
            return {kind: seconds * self.plain / sum(work.values()) for kind, seconds in work.items()}
        if trial.role == "probe":
            return 10
        return (self.longest(step) or self.plain) * (0.2 if part.startswith(" piece") and "shared" in step else 1)


@pytest.fixture(scope="module")
def replay(variant_of):
    store = store_of(variant_of(plain_transformer(8)))

    def run(record, jobs=8, forecasts=0, builder=CLASSIC, builds_that_fit=8, **options):
        executor = Simulator(record.cost, jobs=jobs, forecasts=forecasts, builds_that_fit=builds_that_fit)
        options = {"budget": None, "deadline": 1e6, "steps": WIDE, "latencies": record.latencies} | options
        shared = {} if builder is CLASSIC_11 else {"store": store}
        settings = Settings(fp16=True)
        found = Search(
            executor, store.original, builder=builder, settings=settings, check_seconds=CHECK, **shared, **options
        )
        return found, executor

    return run


@pytest.mark.parametrize("builder", [CLASSIC, CLASSIC_10, CLASSIC_11], ids=lambda it: it.version)
@pytest.mark.parametrize("name", ["bert_large_alone", "bert_large", "flux", "llama3b_kv"])
def test_nothing_but_the_longest_compile_and_the_check_comes_before_the_engine(replay, name, builder):
    record = Record(name, PLAIN[name])
    found, executor = replay(record, builder=builder)
    ((label, at),) = found.delivered
    assert label == "blocks shared" and at < record.longest(label) + CHECK + 5 < record.first_engine - record.start_up
    assert executor.now <= 1.05 * max(60, at) and not executor.build_of("as given").was_paused
    assert found.bottleneck.verdict != "region" and not executor.labels("probe")


@pytest.mark.parametrize("short_of", [{"jobs": 1}, {"builds_that_fit": 1}])
def test_on_a_small_machine_the_blocks_go_first(replay, short_of):
    record = Record("bert_large_alone", 92)
    found, _ = replay(record, **short_of)
    assert found.delivered[0][0] == "blocks shared" and found.delivered[0][1] < 0.35 * record.plain


@pytest.mark.parametrize("budget", [None, 30])
def test_a_build_that_is_nearly_done_ends_and_its_engine_is_held(replay, budget):
    record = Record("sam_base", 91)
    record.latencies |= {"as given": 2.55, "blocks shared": 3.37}
    found, executor = replay(record, forecasts=1, budget=budget, deadline=1000, default_until=120 if budget else 1000)
    assert "as given" in [it.label for it in (found.best, *found.kept)] or (not budget and executor.now < 70)
    assert executor.now < 1.2 * record.plain < record.exit


def test_where_chains_are_forbidden_the_run_ends_with_the_users_build(replay):
    record = Record("vit12_one_engine")
    found, executor = replay(record, budget=40, default_until=160, max_pieces=1)
    assert found.best.label == "as given" and executor.now < 1.25 * (record.plain + CHECK) < record.exit


def test_the_minute_is_not_waited_out_for_a_build_that_its_blocks_show_to_be_longer(replay):
    record = Record("llama3b_kv", 380)
    found, executor = replay(record)
    assert executor.now < found.delivered[0][1] + 2 < 50
