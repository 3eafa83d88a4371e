from unittest.mock import MagicMock, Mock

import pytest

from buildprof.executor.build_executor import BuildExecutor
from buildprof.executor.build_monitor import Running
from buildprof.schema.trials import BuilderInfo


@pytest.mark.parametrize(("gpus", "shared"), [((0,), True), ((0, 1), False)])
def test_the_cache_is_told_when_more_builds_run_than_there_are_gpus(gpus, shared):
    workers, cache = Mock(**{"builder.return_value": BuilderInfo("tensorrt", "11.0", gpus=gpus)}), Mock()
    executor = BuildExecutor(workers, Mock(), MagicMock(), memory=1, until=1, cache=cache)
    executor.running = {name: Running(None, None, tracker=Mock(), fills_the_cache=True) for name in "ab"}
    executor.pause("a", True)
    assert not cache.note_a_shared_gpu.called
    executor.pause("a", False)
    assert cache.note_a_shared_gpu.called == shared
