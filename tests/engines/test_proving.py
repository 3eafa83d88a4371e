"""What is concluded from a worker's answer."""

import pytest

from buildprof.engines.cases import sample_points, sampled_case
from buildprof.engines.proving import Timing, prove
from buildprof.processes.child import Reply
from buildprof.worker.running import load_arrays, save_arrays
from tests.support import parse, run_chain

PLAIN = parse("g (float[n,8] x) => (float[n,8] y) { y = Exp(x) }")
CHOOSING = parse("g (float[n,8] x) => (int64[n,1] y) { y = ArgMax<axis=1>(x) }")
RANDOM = parse("g (float[n,8] x) => (float[n,8] y) { y = RandomNormalLike(x) }")


def check(variant, ask):
    cases = [sampled_case(variant.model, it, variant.workshop, 60) for it in sample_points(variant.profiles)]
    return prove(ask, "test", [], variant.model, cases, 0.02, Timing())


@pytest.mark.parametrize(
    ("proto", "fault", "status", "note"),
    [
        (PLAIN, lambda y: y * 1.001, "matches", ""),
        (PLAIN, lambda y: y * (2 if len(y) == 4 else 1), "differs", "at x:4x8"),
        (CHOOSING, lambda y: y + 1, "not_compared", "With ArgMax"),
        (RANDOM, lambda y: y, "not_compared", "random numbers"),
    ],
)
def test_outputs_are_compared_at_every_shape(variant_of, proto, fault, status, note):
    def ask(request):
        for inputs, outputs in request["cases"]:
            save_arrays(outputs, {"y": fault(run_chain([proto], load_arrays(inputs))["y"])})
        return Reply("done", 1, 0, {"milliseconds": [9, 2, 1], "gpu_bytes": 5, "cuda_graph": False})

    found = check(variant_of(proto), ask)
    assert (found.status, found.latency_ms) == (status, 2) and note in found.note


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (Reply("crashed", 1, 0, error="signal 11"), "failed"),
        (Reply("done", 1, 0, {"failed": "it failed to run"}), "failed"),
        (Reply("done", 1, 0, {"unsupported": "BF16"}), "not_run"),
        (Reply("error", 1, 0, error="CUDA's cuMemAlloc_v2 failed: out of memory"), "not_run"),
        (Reply("timeout", 1, 0), "not_run"),
    ],
)
def test_only_the_engines_own_faults_count_against_it(variant_of, reply, status):
    assert check(variant_of(PLAIN), lambda request: reply).status == status
