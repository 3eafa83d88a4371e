"""How long a user waits for an engine: diagnose with an empty cache, against a plain build, both timed from outside.

python -m benchmarks.wait [CASE ...] --out DIR [--builder rtx] [--builder-python PYTHON] [--stages STAGE ...]

With no CASE it runs all that have a goal (see wait_cases.py). Any other model is given as

    --case "NAME MODEL.onnx [FLAG ...]"

The flags go to diagnose. The plain build follows shapes, --fp16, --no-tf32, --precision-constraints and --workspace.
Three more are the benchmark's own: --budget-share X (of plain), --leave-gpu GIB (another process holds the rest), and
--limit SECONDS (for the plain build; 0 leaves it out). For second runs there are --after CASE (begin with its
cache), --retrained (other weights), --layers N, and --twice (time the same command's second go).

Each result is saved in DIR, and is not made again; a step that failed is. Engines are deleted once they are timed, and
a generated model once its cases are complete. Classic TensorRT needs Polygraphy in the builder's Python.
"""

import argparse
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from .latency import LatencyMeter
from .running import header, row
from .timed import saved
from .wait_cases import LARGEST, Case, further_cases, second_runs, usual_cases
from .wait_steps import Steps

STAGES = ("export", "plain", "diagnose", "latency")


class Benchmark:
    def __init__(self, cases, arguments, meter):
        self.all, self.arguments = [Steps(case, arguments, meter) for case in cases], arguments
        self.failed = set()
        for steps in self.all:
            steps.is_followed = any(it.after == steps.case.name for it in cases)

    def attempt(self, steps, stage):
        """One that fails does not stop the rest."""
        if not steps.lacks(stage) or (steps.folder, "export") in self.failed:
            return
        began = time.monotonic()
        try:
            getattr(steps, stage)()
            outcome = f"{time.monotonic() - began:.0f} s"
        except Exception as error:
            self.failed.add((steps.folder, stage))
            outcome = f"FAILED: {error}"
        print(f"{steps.case.name}, {stage}: {outcome}", file=sys.stderr, flush=True)

    def export(self, folder):
        """Also for a later stage, which cannot do without the model."""
        for steps in self.all:
            if steps.folder == folder and any(map(steps.lacks, [*self.arguments.stages, "confirm"])):
                self.attempt(steps, "export")

    def run(self):
        arguments = self.arguments
        for steps in self.all:
            for stage in arguments.again:
                steps.forget(stage)
        with ThreadPoolExecutor(arguments.exports_at_once) as pool:
            list(pool.map(self.export, dict.fromkeys(it.folder for it in reversed(self.all))))
        if not (arguments.confirm or set(arguments.stages) - {"export"}):
            return
        with FileLock(arguments.out / "timing.lock"):  # against another command in the same DIR
            if "plain" in arguments.stages:
                distinct = {it.plain_result: it for it in reversed(self.all) if it.lacks("plain")}
                self.side_by_side(distinct.values(), "plain")
            for steps in self.all:
                for stage in ("diagnose", "latency"):
                    if stage in arguments.stages:
                        self.attempt(steps, stage)
                steps.delete_timed_engines()
                self.delete_if_complete(steps)
            self.side_by_side(self.all, "confirm")  # as the plain builds ran, with which they are compared
            for steps in self.all:
                self.delete_if_complete(steps)

    def side_by_side(self, all_steps, stage):
        at_once = self.arguments.plain_at_once or (1 if self.arguments.builder == "rtx" else 4)
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(lambda steps: self.attempt(steps, stage), all_steps))

    def delete_if_complete(self, steps):
        is_needed = any(it.lacks("export") for it in self.all if it.folder == steps.folder)
        if not (self.arguments.keep_models or is_needed):
            steps.delete_the_model()


def figures_of(steps):
    plain, run = saved(steps.plain_result) or {}, saved(steps.result) or {}
    own, baseline, plain_ms = (
        (saved(it) or {}).get("ms") for it in (steps.latency_result, steps.baseline_latency, steps.plain_latency)
    )
    figures = {
        "plain": plain.get("seconds"),
        "plain ended": plain.get("ended", True),
        "eager": any(
            (saved(it) or {}).get("cuda_graph") is False for it in (steps.latency_result, steps.plain_latency)
        ),
        "latency": own,
        "baseline latency": baseline,
        "best latency": min(filter(None, (own, baseline)), default=None),
        "plain latency": plain_ms,
    }
    if run:
        figures |= {"in hand": run.get("in_hand", math.inf), "exit": math.inf if run["status"] is None else run["exit"]}
        figures |= {"start-up": run["start_up"], "own GB": run["own_bytes"] / 1e9}
        figures |= {name: run.get(name) for name in ("compiled", "blocks compiled")}
        figures["unmatched"] = int(run.get("check") != "matches")
        figures["weights GB"] = run["weight_bytes"] / 1e9
    return figures, run


def _cell(value, against=None, is_bound=False):
    if value is None or math.isinf(value):
        return "" if value is None else "never"
    ratio = f" ({'under ' * is_bound}{value / against:.2f}x)" if against else ""
    return (f"{value:.3g}" if value < 100 else f"{value:,.0f}") + ratio


def _verdict(goal, figures):
    met = goal.is_met(figures)
    if met is False and goal.factor and goal.of == "plain" and not figures["plain ended"]:
        met = None
    return f"{goal}: {({True: 'met', False: 'MISSED', None: 'not known'})[met]}"


def print_results(all_steps):
    exits = {steps.case.name: figures_of(steps)[0].get("exit") for steps in all_steps}
    columns = ("ms", "baseline.engine ms", "own GB", "goals")
    header("case", "plain", "in hand", "exit", "status", "result", "engines", "check", *columns)
    for steps in all_steps:
        it, run = figures_of(steps)
        it["first run"] = exits.get(steps.case.after)
        row(
            steps.case.name,
            "over " * (not it["plain ended"]) + _cell(it["plain"]),
            *(_cell(it.get(name), it["plain"], not it["plain ended"]) for name in ("in hand", "exit")),
            "stopped" if run and run["status"] is None else run.get("status", ""),
            *(run.get(name) or "" for name in ("step", "engines", "check")),
            _cell(it["latency"], it["plain latency"]) + ", not as a graph" * it["eager"],
            _cell(it["baseline latency"], it["plain latency"]),
            _cell(it.get("own GB")),
            "; ".join(_verdict(goal, it) for goal in steps.case.goals),
        )
    if claims := {it.case.name: saved(it.claim) for it in all_steps if it.claim.exists()}:
        print()
        header("case", "top finding", "claimed s", "saved without it")
        for name, claim in claims.items():
            claimed = "over " * claim.get("is_a_bound", False) + _cell(claim.get("claimed"))
            row(name, claim["what"], claimed, _cell(claim.get("saved")))


def _parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE")
    add("--out", type=lambda it: Path(it).absolute(), required=True)
    add("--case", action="append", default=[], type=Case.parse, help="another case; repeatable")
    add("--smollm2", type=Path, metavar="FILE", help="the trained SmolLM2-135M, as Optimum exports it with a cache")
    add("--asymformer", type=Path, metavar="FILE", help="AsymFormer, exported at 160x160")
    add("--second-runs", action="store_true", help="the cases that begin with another's cache, and those others")
    add("--distilgpt2", type=Path, metavar="FILE", help="for the second runs on RTX, as Optimum exports it")
    add("--gpt2", type=Path, metavar="FILE", help="likewise")
    add("--builder", choices=("tensorrt", "rtx"), default="tensorrt")
    add("--builder-python", default=sys.executable)
    add("--export-python", default=sys.executable, help="the one that has torch")
    add("--stages", nargs="*", choices=STAGES, default=STAGES, help="with none, it prints what DIR holds")
    add("--again", nargs="+", choices=("plain", "diagnose"), default=(), help="forget these cases' results")
    add("--confirm", action="store_true", help="test each top finding too, by a plain build without it")
    add("--keep-models", action="store_true")
    add("--layers", type=int, help="export shallower models, to try the benchmark out")
    add("--limit", type=float, default=400, help="seconds after which a plain build is a lower bound")
    add("--diagnose-limit", type=float, default=400, help="seconds after which diagnose is stopped")
    add("--step-limit", type=float, default=300, help="seconds for an export, or for a latency")
    add("--exports-at-once", type=int, default=6)
    add("--plain-at-once", type=int, help="by default 4, and 1 on RTX; give 1 for models that time tactics")
    return parser


def main():
    parser = _parser()
    arguments = parser.parse_args()
    usual = list(usual_cases(arguments.builder, arguments.smollm2, arguments.asymformer))
    second = list(second_runs(arguments.builder, arguments.distilgpt2, arguments.gpt2))
    known = {it.name: it for it in (*second, *usual, *further_cases(arguments.builder))}
    if unknown := set(arguments.names) - known.keys():
        parser.error(f"no case {', '.join(unknown)}: choose from {', '.join(known)}; two more need their files")
    cases = [*map(known.get, arguments.names), *arguments.case] or (second if arguments.second_runs else usual)
    # Where the others' files will be deleted, the largest model waits for that.
    last = [it for it in cases if it.model == LARGEST and "latency" in arguments.stages]
    with closing(LatencyMeter(arguments.builder, arguments.builder_python, arguments.step_limit)) as meter:
        parts = [Benchmark(part, arguments, meter) for part in ([it for it in cases if it not in last], last)]
        for part in parts:
            part.run()
    print_results([steps for part in parts for steps in part.all])
    return any(part.failed for part in parts)


if __name__ == "__main__":
    sys.exit(main())
