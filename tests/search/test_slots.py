from buildprof import Settings
from buildprof.schema.options import Options
from buildprof.schema.traits import traits_of
from buildprof.search.slots import Claim, allot
from tests.search.simulator import CLASSIC


def test_a_build_that_times_nothing_never_waits_for_the_gpu():
    options = Options(CLASSIC, traits_of(CLASSIC), Settings(), budget=60, jobs=4)
    uses = {"piece": "compiling", "baseline": "tactics", "level 0": "nothing", "level 1": "tactics"}
    claims = [Claim(name, use, 0, started=True) for name, use in uses.items()]
    assert [it.owner for it in allot(claims, options, kept=claims[1]).running] == ["piece", "baseline", "level 0"]
