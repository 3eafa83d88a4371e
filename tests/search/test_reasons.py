"""Which of the default steps each builder gets."""

import pytest
from msgspec.structs import replace

from buildprof import Settings
from buildprof.schema.options import Options
from buildprof.schema.timeline import Timeline
from buildprof.schema.traits import traits_of
from buildprof.schema.trials import BuilderInfo, TrialResult
from buildprof.search.evidence import Evidence, Skip
from buildprof.search.skip_reasons import cannot_apply, check_it_can_help
from buildprof.search.strategy import load_strategy

STEPS = {step.name: step for step in load_strategy("default").steps}
PRECISIONS = ("fp16", "bf16", "int8", "precision_constraints", "layer_precisions", "layer_output_types")
V8 = BuilderInfo("tensorrt", "8.6.0", lacks=("max_tactics", "tiling_level", "strip_weights"), cannot_run="")
V10 = BuilderInfo("tensorrt", "10.16.1", cannot_run="")
V11 = BuilderInfo("tensorrt", "11.0.0", lacks=PRECISIONS, cannot_run="")
FOR_TACTICS = {"fewer tactics", "level 2", "level 1", "3 pieces at level 1, no mixed precision"}


class InAForeignNode(Evidence):
    slow_build = TrialResult(1, "timeout", 100.0, timeline=Timeline(work={"compiler": 98.0, "graph": 2.0}))
    is_slow, baseline = True, None


def skipped(builder, steps=None, **settings):
    steps, reasons = steps or list(STEPS.values()), {}
    options = Options(builder, traits_of(builder), Settings(**settings), budget=10.0, max_pieces=8)
    for step in steps:
        try:
            reasons[step.name] = cannot_apply(step, options, first=step is steps[0], among=steps)
            reasons[step.name] or check_it_can_help(step, InAForeignNode(options, None))
        except Skip as skip:
            reasons[step.name] = skip.reason
    return {name: reason for name, reason in reasons.items() if reason and "GPU memory" not in reason}


def test_tactic_settings_reach_a_foreign_node_since_10():
    assert set(skipped(V8, fp16=True)) >= FOR_TACTICS
    assert FOR_TACTICS.isdisjoint({*skipped(V10, fp16=True), *skipped(V11, fp16=True)})


@pytest.mark.parametrize(("builder", "settings"), [(V11, {"fp16": True}), (V10, {"strongly_typed": True}), (V10, {})])
def test_a_network_that_is_in_one_precision_loses_only_steps_that_repeat_another(builder, settings):
    reasons = {name: it for name, it in skipped(builder, **settings).items() if "no mixed precision" in name}
    assert reasons.keys() == {"no mixed precision"}
    assert "'simplified' is the same" in reasons["no mixed precision"]
    assert not skipped(builder, [STEPS["as given"], *(STEPS[name] for name in reasons)], **settings)


def test_pieces_are_tried_although_the_level_is_the_users_already():
    reasons = skipped(V11, fp16=True, optimization_level=1)
    assert "level 1" in reasons and "3 pieces at level 1, no mixed precision" not in reasons


def test_two_narrow_precisions_cannot_become_one():
    assert "no choice" in skipped(V10, fp16=True, int8=True)["no mixed precision"]


def test_a_users_tiling_search_is_turned_off_and_nobody_elses_settings_change():
    assert STEPS["level 0"].changes(Settings(tiling_level=3), V10) == {"optimization_level": 0, "tiling_level": 0}
    assert STEPS["level 0"].changes(Settings(), V10) == {"optimization_level": 0}
    assert "already" in skipped(V8, optimization_level=1)["level 2"]


@pytest.mark.parametrize("asked", [{"refit": True}, {"strip_weights": True}, {"builder_flags": ("REFIT_IDENTICAL",)}])
def test_an_engine_that_will_be_refitted_keeps_the_names_of_its_weights(asked):
    renaming = {name for name, reason in skipped(V10, fp16=True, **asked).items() if "rename weights" in reason}
    assert renaming >= {"blocks rolled", "blocks shared", "simplified", "rewritten"} and "level 1" not in renaming


def test_a_stripped_engine_cannot_show_that_one_precision_holds():
    assert "stripped" in skipped(V10, fp16=True, strip_weights=True)["no mixed precision"]
    assert "no mixed precision" not in skipped(replace(V10, lacks=("strip_weights",)), fp16=True, strip_weights=True)
