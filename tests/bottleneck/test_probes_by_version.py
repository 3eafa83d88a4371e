"""What probes build, and how they judge its time, on builders that cannot be run here."""

import math
from concurrent.futures import Future
from dataclasses import replace

import onnx
import pytest

from benchmarks.slow_models import make
from buildprof import Settings
from buildprof.bottleneck.diagnosis import Diagnosis
from buildprof.bottleneck.locator import Locator
from buildprof.bottleneck.probes import Prober, ProbeRunner
from buildprof.examples.catalogue import plain_transformer
from buildprof.graph.fp16.converter import Fp16Converter, has_fp16
from buildprof.graph.io.load import load_model
from buildprof.graph.variant import Variant
from buildprof.schema.options import Options
from buildprof.schema.traits import traits_of
from buildprof.schema.trials import BuilderInfo, TrialResult
from tests.support import mlp, model_of


class Builds:
    """Each takes a fixed time and so much for a node. The first takes 2 s more."""

    def __init__(self, fixed, rate):
        self._fixed, self._rate, self.in_fp16 = fixed, rate, []

    def start(self, trial):
        seconds = self._fixed + self._rate * len(onnx.load(trial.build_input.path).graph.node) + 2 * (not self.in_fp16)
        self.in_fp16.append(has_fp16(load_model(trial.build_input.path)))
        future = Future()
        future.set_result(TrialResult(len(self.in_fp16), "built", seconds))
        return future

    def clock(self, *_):
        return 0.0

    wait = stop = clock


def probe_runner_for(builder, variant, builds):
    options = Options(builder, traits_of(builder), Settings(fp16=True), 60.0)
    diagnosis = Diagnosis(variant, options.settings, TrialResult(1, "timeout", 60.0), 60.0)
    return ProbeRunner(builds, options, None, diagnosis.probe_settings(options), math.inf)


@pytest.mark.parametrize(("kind", "version", "in_fp16"), [("tensorrt", "11.0", False), ("rtx", "1.7", True)])
def test_probes_are_converted_to_fp16_only_where_that_times_no_tactics(variant_of, kind, version, in_fp16):
    plain, builds = variant_of(model_of(mlp, 2)), Builds(1.0, 0.01)
    fp16_converter = Fp16Converter(plain.model, plain.scratch.folder, lambda event: None)
    variant = Variant(plain.model, plain.profiles, replace(plain.scratch, fp16_converter=fp16_converter))
    probe_runner = probe_runner_for(BuilderInfo(kind, version, lacks=("fp16",)), variant, builds)
    Prober(probe_runner, variant, probe_runner.calibrate(variant), compiler_bound=False).result_of(
        range(len(variant.flow)), 10.0
    )
    assert builds.in_fp16 == [in_fp16] * 4


def test_the_fixed_cost_of_a_foreign_node_is_not_taken_for_its_nodes(variant_of):
    variant = variant_of(plain_transformer(2))
    found = probe_runner_for(BuilderInfo("tensorrt", "10.16"), variant, Builds(6.0, 0.01)).calibrate(variant)
    assert found.fixed == pytest.approx(6.0, rel=0.05)
    assert found.rate * len(variant.flow) == pytest.approx(0.01 * len(variant.model.nodes), rel=0.1)
    assert found.unit >= 2.0  # a new worker's first build must not look like a culprit


class GradualBuilds:
    """From the first of them on, the `slow` nodes cost as a power of their number, so no short part of them is slow."""

    def __init__(self, slow):
        self._slow, self.seconds = slow, 0.0

    def start(self, trial):
        names = {node.name for node in onnx.load(trial.build_input.path).graph.node}
        share = len(names.intersection(self._slow)) / len(self._slow) * (self._slow[0] in names)
        seconds = min(0.1 + 0.002 * len(names) + 200 * share**5, trial.limit)
        self.seconds += seconds
        future = Future()
        future.set_result(TrialResult(1, "built" if seconds < trial.limit else "timeout", seconds))
        return future

    wait = stop = clock = Builds.clock


def test_narrowing_a_gradual_cost_does_not_hold_up_the_cures(variant_of):
    proto, truth = make("needle_irregular")
    variant, slow = variant_of(proto), [node.name for node in proto.graph.node if node.name in truth.must]

    def located(always_locate):
        runner = probe_runner_for(BuilderInfo("rtx", "1.7"), variant, builds := GradualBuilds(slow))
        runner = replace(runner, options=replace(runner.options, always_locate=always_locate))
        prober = Prober(runner, variant, runner.calibrate(variant), compiler_bound=False)
        return Locator(prober, 10.0).run(), builds.seconds

    (quick, quick_seconds), (thorough, thorough_seconds) = located(False), located(True)
    assert (quick.finished, thorough.finished) == (False, True)
    assert quick_seconds < thorough_seconds / 2
    assert slow[0] in map(variant.name_at, quick.culprits[0].positions)
