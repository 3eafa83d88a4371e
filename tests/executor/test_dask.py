"""A real Dask scheduler and two workers, as processes on the loopback interface."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import psutil
import pytest

import buildprof
from buildprof import InputError
from buildprof.examples.patterns import gather_add
from buildprof.store.journal import read_run
from tests.support import SPLIT_ONLY, assert_same_output, eventually, mlp, model_of

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@contextmanager
def cluster(folder, *environments):
    from distributed import Client

    def dask(program, *arguments, **environment):
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *LOOPBACK, *map(str, arguments)]
        started.append(psutil.Popen(command, cwd=folder, env=os.environ | environment, stderr=subprocess.DEVNULL))

    started, file = [], folder / "scheduler.json"
    try:
        dask("scheduler", "--port", 0, "--scheduler-file", file)
        for environment in environments:
            dask("worker", "--scheduler-file", file, "--no-nanny", "--nthreads", 1, TMPDIR=str(folder), **environment)
        eventually(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(len(environments), timeout=60)
        yield address, started[1:]
    finally:
        for process in started:
            if process.poll() is None:
                process.kill()
            process.wait()


def busiest(nodes):
    """The node whose builder has been compiling for a while, if there is one."""
    try:
        return next((it for it in nodes if any(child.cpu_times().user > 2 for child in it.children())), None)
    except psutil.Error:
        return None


def test_diagnose_outlives_a_node_and_leaves_no_builder_running(saved, tmp_path):
    proto = model_of(lambda g, x: mlp(g, gather_add(g, x, 22), 2))
    model = saved(proto, save_as_external_data=True, location="weights.bin", size_threshold=1024)
    (tmp_path / "s.toml").write_text('[[step]]\nname = "as given"\nmodel = "original"\n' + SPLIT_ONLY)
    with cluster(tmp_path, {}, {}) as (address, nodes):
        killer = threading.Thread(target=lambda: eventually(lambda: busiest(nodes)).kill(), daemon=True)
        killer.start()
        result = buildprof.diagnose(
            model, out=tmp_path / "run", budget=6, strategy=tmp_path / "s.toml", cluster=address
        )
        killer.join()
        survivors = [node for node in nodes if node.poll() is None]
        assert len(survivors) == 1 and eventually(lambda: not survivors[0].children())
    lost, again, *_ = result.report["trials"]
    assert (lost["status"], lost["error"]) == ("stopped", "Its node left the cluster.")
    assert (again["label"], again["status"], max(again["work"], key=again["work"].get)) == (
        "as given",
        "timeout",
        "compiler",
    )
    assert result.outcome == "built" and read_run(tmp_path / "run/events.jsonl").start.jobs == 2
    assert all(engine.read_bytes().startswith(b"vtrt") for engine in result.engines)
    assert_same_output(model, [result.folder / piece["onnx"] for piece in result.report["result"]["pieces"]])


def test_nodes_with_different_versions_are_refused(saved, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import tensorrt_rtx\ntensorrt_rtx.__version__ = '9.9'\n")
    other = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *filter(None, sys.path)])}
    with cluster(tmp_path, {}, other) as (address, _), pytest.raises(InputError, match=r"mixes builders .*9\.9"):
        buildprof.diagnose(saved(model_of(mlp, 1)), out=tmp_path / "run", cluster=address)


def test_a_local_run_imports_no_dask(saved, tmp_path):
    script = "import sys, buildprof; buildprof.diagnose(sys.argv[1], out=sys.argv[2]); print({*sys.modules} & {'dask'})"
    done = subprocess.run(
        [sys.executable, "-c", script, saved(model_of(mlp, 1)), tmp_path / "run"], capture_output=True
    )
    assert done.stdout.strip() == b"set()"
