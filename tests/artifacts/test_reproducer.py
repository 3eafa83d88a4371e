from benchmarks.slow_models import make
from buildprof.artifacts.reproducer import Problem, _parts_to_try
from buildprof.bottleneck.located import Culprit
from buildprof.bottleneck.scaling import Growth, Point
from buildprof.schema.findings import Bottleneck
from buildprof.schema.trials import TrialResult


def test_the_whole_culprit_follows_its_first_steps_in_case_those_build_quickly(variant_of):
    proto, truth = make("needle_gather_add", size=20, layers=2)
    variant = variant_of(proto)
    growth = Growth((Point(8, 0.1), Point(12, 1.6)), noise=0.05)
    culprit = Culprit(variant, variant.positions_of(truth.must), 400, "estimated", growth, unit=2)
    problem = Problem(variant, TrialResult(1, "timeout", 30), Bottleneck(), [culprit])
    assert [part.model.size for part, _ in _parts_to_try(problem, budget=10)] == [2 * 16, 2 * 20]
