from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from buildprof import Settings
from buildprof.api.lifecycle.validator import Validator
from buildprof.schema.trials import BuilderInfo
from buildprof.search.accept import accept
from buildprof.transforms.base import Plan


@pytest.mark.parametrize("settings", [Settings(strip_weights=True), Settings(builder_flags=("STRIP_PLAN",))])
def test_a_stripped_plan_is_delivered_without_being_run(settings):
    options = SimpleNamespace(builder=BuilderInfo("tensorrt", "10.16", cannot_run=""))
    run = SimpleNamespace(job=SimpleNamespace(options=options), executor=Mock())
    check = Validator(run).run_and_compare("as given", [], settings, [])
    assert check.status == "not_run" and "refitted first" in check.note
    assert accept(Plan((), settings), check, SimpleNamespace(any_error_will_do=False), compared=False)[0] == "accepted"
