"""Jobs, GPU turns and memory, over the models of one run."""

from buildprof.schema.options import Options
from buildprof.schema.traits import traits_of
from buildprof.schema.trials import BuilderInfo, Memory
from buildprof.search.actions import Claim
from buildprof.search.shared_jobs import Share, SharedJobs

RTX, CLASSIC = BuilderInfo("rtx", "1.1"), BuilderInfo("tensorrt", "10.3", gpus=(0,))


def wants(name, *, started=False, can_wait=False, use="compiling"):
    return Claim(name, use, Memory(4, 0), started, name.endswith("own"), can_wait)


def two_models(jobs, builder=RTX, room=100):
    shared, options = SharedJobs(), Options(builder, traits_of(builder), None, jobs=jobs)
    return [lambda *own, at=at: Share(shared, at).take(own, options, Memory(room, 0))[1] for at in range(2)]


def test_a_cure_takes_a_later_models_job_once_that_is_paused():
    first, second = two_models(jobs=2)
    assert first(wants("a own")) == ["a own"]
    assert second(wants("b own"), wants("b cure")) == ["b own"]
    assert first(wants("a own", started=True), wants("a cure")) == ["a own"]
    assert second(wants("b own", started=True), wants("b cure")) == []
    assert first(wants("a own", started=True), wants("a cure")) == ["a own", "a cure"]


def test_what_can_wait_gives_way_to_another_model():
    first, second = two_models(jobs=1)
    assert first(wants("a probe", can_wait=True)) == ["a probe"]
    assert second(wants("b own")) == []
    assert first(wants("a probe", started=True, can_wait=True)) == []
    assert second(wants("b own")) == ["b own"]


def test_memory_and_the_gpu_are_shared():
    for limits, use in (({"room": 6}, "compiling"), ({"builder": CLASSIC}, "tactics")):
        first, second = two_models(jobs=8, **limits)
        assert first(wants("a own", use=use)) == ["a own"]
        assert second(wants("b own", use=use)) == []
        assert first() == []
        assert second(wants("b own", use=use)) == ["b own"]
