"""How twins get their weights, and with which settings they are built."""

import pytest
from msgspec.structs import replace

from buildprof import Settings
from buildprof.examples.patterns import LENGTH, WIDTH, transformer
from buildprof.search.strategy import Step
from buildprof.transforms.share_blocks import ShareBlocks
from tests.search.simulator import CLASSIC, CLASSIC_10, Search, Simulator
from tests.support import model_of
from tests.trt_worker.test_versions import V8, configured

SHARE = [Step("shared", "share", model="original")]


@pytest.fixture(scope="module")
def blocks(variant_of):
    return variant_of(model_of(transformer, 4, shape=("batch", LENGTH, WIDTH)))


@pytest.mark.parametrize("portable", [{"version_compatible": True}, {"runtime_platform": "windows_amd64"}], ids=str)
def test_engines_that_cannot_be_run_here_take_their_weights_as_inputs_at_once(blocks, portable):
    executor = Simulator(lambda trial, nodes: 1)
    search = Search(executor, blocks, builder=CLASSIC_10, settings=Settings(fp16=True, **portable), steps=SHARE)
    attempt = search.seen.attempts[0]
    how = attempt.plan.transform(ShareBlocks)
    assert (search.outcome, how.weights, how.fp16_between) == ("built", "inputs", False)


def test_on_8_6_twins_of_one_engine_may_all_use_its_profile(blocks):
    executor = Simulator(lambda trial, nodes: 1)
    search = Search(executor, blocks, builder=replace(CLASSIC, lacks=("refit",)), steps=SHARE)
    block = next(it for it in search.best.builds if it.piece.tensors)
    config, _ = configured(V8, preview_features=block.settings.preview_features)
    config.set_preview_feature.assert_called_once_with(V8.PreviewFeature.PROFILE_SHARING_0806, True)


def test_the_users_engine_is_kept_if_it_ends_while_a_chain_is_delivered(blocks):
    executor = Simulator(lambda trial, nodes: 12 if trial.role == "whole" else 1, jobs=4)
    steps = [Step("as given", model="original"), *SHARE]
    search = Search(executor, blocks, budget=None, steps=steps, first=True, delivery_seconds=20)
    assert (search.best.label, [it.label for it in search.kept]) == ("shared", ["as given"])
