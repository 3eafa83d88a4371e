"""Only classic TensorRT has a timing cache, so a stand-in holds a set of entries in its place."""

import struct
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from subprocess import PIPE, Popen

import pytest

from buildprof import Settings
from buildprof.executor.timing_cache import SharedCache
from buildprof.schema.trials import BuilderInfo
from buildprof.trt_worker import timing_cache
from buildprof.trt_worker.stamped_log import StampedLog
from buildprof.trt_worker.timing_cache import CACHE_REJECTED, TimingCache


class Cache:
    def __init__(self, data):
        self.entries = set(data.split()[1:])

    def serialize(self):
        return b" ".join([b"cache", *sorted(self.entries)])

    def combine(self, other, ignore_mismatch):
        self.entries |= other.entries
        return True


class Config:
    def __init__(self, log):
        self._log = log

    def create_timing_cache(self, data):
        if data and not data.startswith(b"cache"):
            self._log.write("E", CACHE_REJECTED)  # and yet it hands one back
        return Cache(data)

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache
        return True


def start(path, entry, of_the_run=None):
    log = StampedLog()
    cache, config = TimingCache(str(path), log, of_the_run and str(of_the_run)), Config(log)
    with log.writing_to(f"{path}.log"):
        warm = cache.attach(config)
    config.cache.entries.add(entry)
    return cache, config, warm


def build(path, entry, of_the_run=None):
    cache, config, warm = start(path, entry, of_the_run)
    cache.save(config)
    return warm


def test_a_later_build_starts_warm(tmp_path):
    assert [build(tmp_path / "c", entry) for entry in (b"a", b"b")] == [False, True]
    assert (tmp_path / "c").read_bytes() == b"cache a b"


def test_builds_in_several_processes_lose_nothing(tmp_path):
    entries = [b"%d" % number for number in range(60)]
    with ProcessPoolExecutor(3) as pool:
        list(pool.map(build, [tmp_path / "c"] * len(entries), entries))
    assert set((tmp_path / "c").read_bytes().split()[1:]) == set(entries)


def test_what_a_killed_build_had_timed_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(timing_cache, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    start(tmp_path / "c[1]", b"a")[0].snapshot()
    assert build(tmp_path / "c[1]", b"b")
    assert (tmp_path / "c[1]").read_bytes() == b"cache a b" and not list(tmp_path.glob("*.snapshot"))


def test_a_rejected_file_is_reported_and_left_alone(tmp_path):
    (tmp_path / "c").write_bytes(b"my thesis")
    assert not build(tmp_path / "c", b"a")
    assert (tmp_path / "c").read_bytes() == b"my thesis" and CACHE_REJECTED in (tmp_path / "c.log").read_text()


def test_a_snapshot_that_cannot_be_read_back_is_replaced_without_a_warning(tmp_path):
    (path := tmp_path / f"c.{'a1' * 12}.snapshot").write_bytes(b"not for this builder")
    assert [build(path, b"a"), build(path, b"b")] == [False, True]
    assert CACHE_REJECTED not in Path(f"{path}.log").read_text()


def shared_cache(**settings):
    return SharedCache.choose(
        BuilderInfo("tensorrt", "11.0", gpu="G"), Settings(**settings), "", Path(), cold=False
    ).path


def test_a_rejected_cache_of_buildprofs_own_makes_way(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDPROF_CACHE", str(tmp_path))
    own, users = shared_cache(), shared_cache(timing_cache=str(tmp_path / "mine"))
    for path in (own, users):
        path.write_bytes(b"for another CUDA")
    assert [build(path, b"a") for path in (own, own, users, users)] == [False, True, False, False]
    assert Path(f"{own}.rejected").read_bytes() == users.read_bytes() == b"for another CUDA"
    assert CACHE_REJECTED not in Path(f"{own}.log").read_text()


def test_only_a_cache_of_buildprofs_own_is_begun_again_when_too_large(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDPROF_CACHE", str(tmp_path))
    monkeypatch.setattr("buildprof.executor.timing_cache._LARGEST_CACHE", 8)
    for settings in ({}, {"timing_cache": str(tmp_path / "mine")}):
        build(shared_cache(**settings), b"a")
        assert build(shared_cache(**settings), b"long")
        assert shared_cache(**settings).exists() == bool(settings)


@pytest.mark.parametrize(("version", "lasting"), [("8.6", b"cache a b c"), ("10.16", b"cache a")])
def test_what_a_foreign_node_timed_on_a_shared_gpu_ends_with_the_run(tmp_path, monkeypatch, version, lasting):
    monkeypatch.setenv("BUILDPROF_CACHE", str(tmp_path / "home"))
    shared = SharedCache.choose(BuilderInfo("tensorrt", version, gpu="G"), Settings(), "", tmp_path, cold=False)
    build(shared.path, b"a", shared.of_the_run)
    cache, config, _ = start(shared.path, b"b", shared.of_the_run)
    shared.note_a_shared_gpu()
    cache.save(config)
    build(shared.path, b"c", shared.of_the_run)
    assert shared.path.read_bytes() == lasting
    assert start(shared.path, b"d", shared.of_the_run)[1].cache.entries == {b"a", b"b", b"c", b"d"}


def test_a_worker_reads_a_cache_again_only_when_another_has_changed_it(tmp_path, monkeypatch):
    cache, config, _ = start(tmp_path / "c", b"a")
    cache.save(config)
    with monkeypatch.context() as patch, cache._log.writing_to(str(tmp_path / "log")):
        patch.setattr(timing_cache, "open", None, raising=False)
        assert cache.attach(config)
    build(tmp_path / "c", b"b")
    with cache._log.writing_to(str(tmp_path / "log")):
        cache.attach(config)
    assert config.cache.entries == {b"a", b"b"}


def blob(text):
    size = struct.pack("<Q", len(text))
    body = b"entries" * 9 + size + b"\x01\x80\x03\x80\x01\x00" + size + text
    return b"ptrt".ljust(16, b"\0") + struct.pack("<Q", len(body)) + body


@pytest.mark.parametrize(
    ("data", "kept"),
    [(blob(b"file_format_version=1\n1 2 3\n"), blob(b"")), (blob(b"file_format_version=1\n") + b"more", None)],
)
def test_the_part_that_8_6_0_cannot_read_is_dropped(data, kept):
    assert timing_cache._without_compiler_timings(data) == (kept or data)


def test_a_lock_that_is_never_freed_blocks_nobody_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(timing_cache, "_SECONDS_FOR_A_LOCK_TO_SAVE", 0.1)
    build(tmp_path / "c", b"a")
    hold = (
        "import sys; from buildprof.trt_worker.locking import locked\n"
        "with locked(sys.argv[1], 9): print(flush=True); sys.stdin.read()"
    )
    with Popen([sys.executable, "-c", hold, tmp_path / "c"], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        assert build(tmp_path / "c", b"b") and (tmp_path / "c").read_bytes() == b"cache a"
    build(tmp_path / "c", b"c")
    assert (tmp_path / "c").read_bytes() == b"cache a b c"
