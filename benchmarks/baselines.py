"""What a user without buildprof would do: Polygraphy's reducer, or a ladder that looks at no evidence."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
import psutil

from . import plain
from .running import diagnose

BLIND_LADDER = Path(__file__).with_name("blind.toml")


def polygraphy_reduce(model, folder, budget, limit):
    """Seconds, how it ended, and the node names that it kept. A build that outlasts the budget counts as bad."""
    folder = Path(tempfile.mkdtemp(dir=folder))  # it refuses to start beside the files of an earlier reduction
    reduced = folder / "reduced.onnx"
    tool = [sys.executable, "-c", "from polygraphy.tools._main import main; raise SystemExit(main())"]
    check = plain.command("polygraphy_debug.onnx", budget)
    command = [*tool, "debug", "reduce", str(model), "-o", str(reduced), "--mode", "bisect", "--check", *check]
    began = time.monotonic()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            ending = "error" if process.wait(limit) else "done"
        except subprocess.TimeoutExpired:
            ending = "timeout"
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.Error):
                    each.kill()
    nodes = {node.name for node in onnx.load(reduced).graph.node} if ending == "done" and reduced.exists() else set()
    return time.monotonic() - began, ending, nodes


def blind_ladder(model, folder, budget, limit):
    """Seconds to engines that fit the budget, or None."""
    run = diagnose(model, folder / "blind", "--budget", budget, "--deadline", limit, "--strategy", BLIND_LADDER)
    return run.time_of("delivered") if run.status == 0 else None
