import numpy as np
import onnx
import pytest

from buildprof.worker.chain import Chain
from buildprof.worker.channel import Refusal
from buildprof.worker.stamped_log import StampedLog
from tests.support import parse, run_chain
from tests.worker.host_runtime import HostCuda, tensorrt

PIECES = [
    parse("a (int64[n,3] ids) => (float[n,3] h, float[n,3] early) { h = Cast<to=1>(ids) early = Neg(h) }"),
    parse("b (float[n,3] x, float[n,3] h) => (float[n,3] g) { g = Sub(h, x) }"),
    parse("c (float[n,3] g, float[n,3] early) => (float[n,3] y) { y = Mul(g, early) }"),
]


@pytest.fixture
def chain_on(tmp_path):
    def chain(major, cuda=None):
        for number, piece in enumerate(PIECES):
            onnx.save(piece, tmp_path / f"{number}.engine")
        plans = sorted(map(str, tmp_path.iterdir()))
        return Chain(tensorrt(major), None, StampedLog(), cuda or HostCuda(), plans, ["y", "early"])

    return chain


@pytest.mark.parametrize("major", [8, 10])
def test_a_chain_runs_at_any_shape_and_only_its_outputs_leave_the_gpu(chain_on, major):
    random, chain = np.random.default_rng(0), chain_on(major, cuda := HostCuda())
    for calls, rows in enumerate((2, 2, 7, 7, 1), 1):
        feeds = {"x": random.normal(size=(rows, 3)).astype(np.float32), "ids": random.integers(0, 99, (rows, 3))}
        got, wanted = chain.infer(feeds), run_chain(PIECES, feeds)
        assert list(got) == ["y", "early"] and all(np.array_equal(got[name], wanted[name]) for name in got)
        assert cuda.downloads == 2 * calls


def test_an_integer_that_8_6_cannot_bind_is_refused(chain_on):
    feeds = {"ids": np.full((1, 3), 1 << 40), "x": np.ones((1, 3))}
    assert chain_on(10).infer(feeds)["early"][0, 0] == -(1 << 40)
    with pytest.raises(Refusal, match="int32, cannot hold"):
        chain_on(8).infer(feeds)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"ids": np.ones((1, 3), int)}, "'x' is missing"),
        ({"ids": np.ones((9, 3), int), "x": np.ones((9, 3))}, "from 1x3 to 4x3, not 9x3; or .* from 5x3 to 8x3"),
        ({"ids": [["a"]], "x": 1}, "not numbers"),
    ],
)
def test_bad_feeds_are_refused(chain_on, feeds, message):
    with pytest.raises(Refusal, match=message):
        chain_on(10).infer(feeds)
