import msgspec
import pytest

from buildprof.schema.timeline import Timeline
from tests.buildlog.logs import SHARED, needs_shared, network_of, recorded, tracked

DISTINCT = [("Conv", channels, 2.0) for channels in range(60)]
NETWORKS = {
    "every layer is new": DISTINCT,
    "one block repeats": DISTINCT[:12] * 10,
    "one pointwise block repeats": [("Mul", channels, 2.0) for channels in range(12)] * 10,
    "the first kernel is compiled once for all": [("Mul", 0, 20.0), *(("Mul", it, 1.0) for it in range(1, 80))],
}


def forecasts(entries, steps=50):
    end = entries[-1][0]
    tracker, moments = tracked([]), [end * step / steps for step in reversed(range(steps))]
    for entry in entries:
        while moments and moments[-1] < entry[0]:
            if forecast := tracker.forecast(moments.pop()):
                yield forecast
        tracker.feed(*entry)


@pytest.mark.parametrize("layers", NETWORKS.values(), ids=NETWORKS)
def test_the_estimate_is_near_and_the_bound_holds(layers):
    entries = network_of(layers)
    end = entries[-1][0]
    forecast = tracked(entries, end * 0.3).forecast(end * 0.3)
    assert forecast.seconds == pytest.approx(end, rel=0.25)
    assert sum(forecast.work.values()) == pytest.approx(forecast.seconds, abs=0.01)
    assert max(it.at_least for it in forecasts(entries)) <= end


def test_a_build_that_cannot_fit_is_known_early():
    assert tracked(network_of(DISTINCT), 20).forecast(20).at_least > 60  # of 120 s


def test_every_profile_is_counted():
    assert tracked(network_of(DISTINCT, profiles=3), 30).forecast(30).seconds == pytest.approx(360, rel=0.15)


@needs_shared
def test_a_quarter_into_a_recorded_tactic_search():
    entries = recorded("asymformer_level3", SHARED / "recorded")
    start, end = 12.95, entries[-1][0]  # the builder's start-up is in this log
    now = start + (end - start) / 4
    assert tracked(entries, now).forecast(now).seconds - start == pytest.approx(end - start, rel=0.35)
    assert max(it.at_least for it in forecasts(entries)) <= end


def test_level_0_pays_nothing_for_reformats():
    entries = recorded("asymformer_level0")
    assert tracked(entries, 100).forecast(100).seconds == pytest.approx(entries[-1][0], rel=0.15)
    assert max(it.at_least for it in forecasts(entries)) <= entries[-1][0]


def test_a_foreign_node_gives_no_forecast_until_it_has_been_compiled_once():
    entries = recorded("bert_level3")
    assert tracked(entries, 70).forecast(70) is None
    assert tracked(entries, 90).forecast(90).seconds == pytest.approx(entries[-1][0], rel=0.15)


def test_only_a_build_that_was_cut_short_stores_its_forecast():
    tracker = tracked(network_of(DISTINCT), 30)
    stored = msgspec.json.decode(msgspec.json.encode(tracker.timeline(end=30)), type=Timeline)
    assert stored.forecast == tracker.forecast(30) is not None
    assert tracker.timeline().forecast is None


def test_layers_before_a_foreign_node_that_holds_the_model_say_nothing_of_it():
    entries = network_of([("Sin", it, 2.0) for it in range(6)] + [("MatMul", 0, 0.0)] * 300)
    fused = [(at, level, text.replace("removal: 306", "removal: 9")) for at, level, text in entries]
    assert tracked(entries, 9).forecast(9) and tracked(fused, 9).forecast(9) is None
