"""The steps of one case of benchmarks.wait. Each saves its result, and is not made again."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import threading
import zlib
from contextlib import contextmanager, nullcontext
from pathlib import Path

from buildprof.artifacts.delivery import BASELINE_ENGINE
from buildprof.schema.shapes import format_point
from buildprof.util.units import parse_size

from .slow_models import KINDS
from .timed import ROOT, RunWatcher, StepFailed, checked, save, saved, timed

_EXAMPLES = ("mesh", "upsampler", "deep", "healthy")
_SHAPE_FLAGS = ("--min-shapes", "--opt-shapes", "--max-shapes")
_SECONDS_TO_TAKE_THE_GPU = 60
_SMALL_FILE = 20 << 20
_SETTINGS = argparse.ArgumentParser(add_help=False, allow_abbrev=False)  # the flags that a plain build follows too
_SETTINGS.add_argument("--fp16", action="store_true")
_SETTINGS.add_argument("--no-tf32", dest="tf32", action="store_false")
for _flag in ("--precision-constraints", "--workspace", "--shapes", *_SHAPE_FLAGS):
    _SETTINGS.add_argument(_flag)


def shape_flags(ranges):
    """From each input's three shapes."""
    points = (format_point({name: shapes[at] for name, shapes in ranges.items()}) for at in range(3))
    return [word for pair in zip(_SHAPE_FLAGS, points, strict=True) if pair[1] for word in pair]


class Steps:
    """Cases with one model share its folder, and with the same settings its plain build too."""

    def __init__(self, case, arguments, meter):
        self.case, self.arguments, self._meter = case, arguments, meter
        self.is_given = case.model.endswith(".onnx")
        self.folder = arguments.out / (case.name if self.is_given or case.layers else case.model)
        self.model = Path(case.model).absolute() if self.is_given else self.folder / "model" / "model.onnx"
        self.diagnosed = self.folder / "model" / "retrained" / "model.onnx" if case.retrained else self.model
        self.cache = arguments.out / "caches" / case.name
        self.is_followed = False  # by a case that begins with its cache
        self.settings = _SETTINGS.parse_known_args(case.flags)[0]
        self.plain_name = f"plain-{zlib.crc32(str(self.settings).encode()):08x}"
        self.run = self.folder / f"{case.name}.run"
        self.options, self.plain_result, self.plain_engine, self.plain_latency = (
            self.folder / f"{self.plain_name}.{it}" for it in ("options.json", "json", "engine", "latency.json")
        )
        self.result, self.latency_result, self.baseline_latency, self.claim = (
            self.folder / f"{case.name}.{it}.json" for it in ("diagnose", "latency", "baseline-latency", "claim")
        )
        self.plain_limit = arguments.limit if case.limit is None else case.limit
        self.folder.mkdir(parents=True, exist_ok=True)

    @property
    def flags(self):
        shapes = {} if self.is_given else saved(self.model.with_name("shapes.json"))
        builder = ["--builder", self.arguments.builder, "--builder-python", self.arguments.builder_python]
        return [*shape_flags(shapes), *self.case.flags, *builder]

    def _engines_to_time(self):
        pairs = [(self.plain_engine, self.plain_latency)] if (saved(self.plain_result) or {}).get("ended") else []
        if (saved(self.result) or {}).get("step"):
            pairs += [(self.run, self.latency_result), (self.run / BASELINE_ENGINE, self.baseline_latency)]
        return [(path, result) for path, result in pairs if path.exists() and not result.exists()]

    def lacks(self, stage):
        if stage == "plain":
            return bool(self.plain_limit) and not self.plain_result.exists()
        if stage == "latency":
            return bool(self._engines_to_time())
        if stage == "confirm":
            return self.arguments.confirm and not self.claim.exists()
        if stage == "diagnose":
            return not self.result.exists()
        return any(map(self.lacks, ("plain", "diagnose", "latency", "confirm")))

    def forget(self, stage):
        of_a_run = [self.latency_result, self.baseline_latency]
        files = {"plain": [self.plain_result, self.plain_latency], "diagnose": [self.result, *of_a_run]}
        for path in files[stage]:
            path.unlink(missing_ok=True)

    def export(self):
        log, limit = self.folder / "export.log", self.arguments.step_limit
        if not (self.is_given or (done := self.model.with_name("shapes.json")).exists()):
            self.model.parent.mkdir(exist_ok=True)
            checked(self._export_command(), log, limit)
            if not done.exists():
                save(done, {})
        if not self.diagnosed.exists():
            checked([sys.executable, "-m", "benchmarks.retrain", self.model, self.diagnosed], log, limit)
        if not self.options.exists():
            it, shapes = self.settings, self.folder / "profile.json"
            given = _SETTINGS.parse_known_args(self.flags)[0]
            words = json.dumps([given.shapes, given.min_shapes, given.opt_shapes, given.max_shapes])
            checked([sys.executable, "-m", "benchmarks.profile_of", self.model, words, shapes], log, limit)
            constraints = None if it.precision_constraints == "none" else it.precision_constraints
            workspace = it.workspace and parse_size(it.workspace, "--workspace")
            options = {"fp16": it.fp16, "tf32": it.tf32, "precision_constraints": constraints}
            save(self.options, options | {"workspace_bytes": workspace, "shapes": saved(shapes)})
            shapes.unlink()

    def _export_command(self):
        name, depth = self.case.model, self.case.layers or self.arguments.layers
        layers = ["--layers", depth] if depth else []
        if name in _EXAMPLES:
            self.model.unlink(missing_ok=True)
            return [sys.executable, "-m", "buildprof", "example", name, self.model]
        kind, _, size = name.partition("@")
        if kind in KINDS:
            return [sys.executable, "-m", "benchmarks.slow_models", kind, self.model, *["--size", size] * bool(size)]
        return [self.arguments.export_python, "-m", "benchmarks.real_models", name, self.model.parent, *layers]

    def _build_plainly(self, model, engine, options):
        script = Path(__file__).with_name("plain.py" if self.arguments.builder == "rtx" else "polygraphy_build.py")
        command = [self.arguments.builder_python, script, model, engine, options]
        seconds, status = timed(command, log := engine.with_suffix(".log"), self.plain_limit)
        if status != 0:
            engine.unlink(missing_ok=True)
        if status:
            raise StepFailed(log)
        return {"seconds": round(seconds, 2), "ended": status == 0}

    def plain(self):
        save(self.plain_result, self._build_plainly(self.model, self.plain_engine, self.options))

    def diagnose(self):
        budget = []
        if self.case.budget_share:
            if not (plain := saved(self.plain_result)):
                raise LookupError("its budget is a share of a plain build, so run that stage first")
            budget = ["--budget", f"{plain['seconds'] * self.case.budget_share:.1f}"]
        shutil.rmtree(self.run, ignore_errors=True)
        command = [sys.executable, "-m", "buildprof", "diagnose", self.diagnosed, *self.flags, *budget]
        command += ["--out", self.run]
        watcher, log = RunWatcher(self.run / "events.jsonl"), self.folder / f"{self.case.name}.log"
        holding = _gpu_held_but(self.case.leave_gpu) if self.case.leave_gpu else nullcontext()
        with self._its_cache(), holding:
            env = os.environ | {"BUILDPROF_CACHE": str(self.cache)}
            if self.case.twice:
                timed(command, log, self.arguments.diagnose_limit, env=env)
            seconds, status = timed(command, log, self.arguments.diagnose_limit, watcher, env)
        if not watcher.events:
            raise StepFailed(log)
        save(self.result, {"exit": round(seconds, 2), "status": status, **watcher.peaks, **_figures_in(watcher)})
        if not watcher.of_kind("delivered"):
            _delete_large_files(self.run)

    @contextmanager
    def _its_cache(self):
        shutil.rmtree(self.cache, ignore_errors=True)
        if self.case.after:
            if not (earlier := self.cache.with_name(self.case.after)).exists():
                raise LookupError(f"it needs the cache of {self.case.after}: name both, with --again diagnose")
            shutil.copytree(earlier, self.cache)
        self.cache.mkdir(parents=True, exist_ok=True)
        try:
            yield
        finally:
            if not self.is_followed:
                shutil.rmtree(self.cache, ignore_errors=True)

    def latency(self):
        self._meter.measure(self.model, self.options, self._engines_to_time())

    def confirm(self):
        """What a plain build saves when the nodes of the report's top finding are taken out."""
        if not (plain := saved(self.plain_result)):
            raise LookupError("it is compared with a plain build, so run that stage first")
        (work := self.folder / f"{self.case.name}.confirm").mkdir(exist_ok=True)
        model, found, options = work / "without.onnx", work / "claim.json", work / "options.json"
        try:
            command = [sys.executable, "-m", "benchmarks.claims", self.model, self.run, model, found]
            checked(command, work / "claims.log", self.arguments.step_limit)
            if "shapes" in (claim := saved(found)):
                save(options, saved(self.options) | {"shapes": claim.pop("shapes")})
                without = self._build_plainly(model, model.with_suffix(".engine"), options)
                claim["saved"] = plain["seconds"] - without["seconds"] if without["ended"] else None
            save(self.claim, claim)
        finally:
            _delete_large_files(work)

    def delete_timed_engines(self):
        if self.plain_latency.exists():
            self.plain_engine.unlink(missing_ok=True)
        if self.latency_result.exists() and not self.lacks("latency"):
            shutil.rmtree(self.run / "engines", ignore_errors=True)
            shutil.rmtree(self.run / "onnx", ignore_errors=True)
            _delete_large_files(self.run)

    def delete_the_model(self):
        if not self.is_given:
            shutil.rmtree(self.model.parent, ignore_errors=True)


def _figures_in(watcher):
    figures = {"weight_bytes": watcher.events[0][1]["model"]["weight_bytes"]}
    figures["start_up"] = next((seconds for seconds, _ in watcher.of_kind("trial_started")), None)
    figures["deliveries"] = [
        {
            "in_hand": seconds,
            "step": event["delivery"]["step"],
            "engines": len(event["delivery"]["pieces"]),
            "check": (event["delivery"].get("check") or {}).get("status"),
        }
        for seconds, event in watcher.of_kind("delivered")
    ]
    cached = {event["result"]["number"] for _, event in watcher.of_kind("trial_finished") if event["result"]["cached"]}
    compiles = [
        it for _, it in watcher.of_kind("trial_started") if it["role"] != "refit" and it["number"] not in cached
    ]
    figures["compiled"] = len(compiles)
    figures["blocks compiled"] = sum("one block for" in it["label"] for it in compiles)
    if deliveries := figures["deliveries"]:
        figures |= deliveries[-1] | {"in_hand": deliveries[0]["in_hand"]}
    return figures


def _delete_large_files(folder):
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size > _SMALL_FILE and path.suffix not in (".jsonl", ".log"):
            path.unlink()


@contextmanager
def _gpu_held_but(gib):
    command = [sys.executable, "-m", "benchmarks.hold_gpu", str(gib)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as holder:
        (timer := threading.Timer(_SECONDS_TO_TAKE_THE_GPU, holder.kill)).start()
        try:
            holds = holder.stdout.readline()
            timer.cancel()
            if not holds:
                raise RuntimeError("the GPU's memory could not be held")
            yield
        finally:
            holder.kill()
