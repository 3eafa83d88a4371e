"""Transformers at their real widths on classic TensorRT, in FP16, each against a plain build in the same run.

python -m benchmarks.real_width --out DIR [--builder-python PYTHON] [--models NAME ...]

Models are built side by side, so give it 16 cores and 128 GB. Latencies are taken afterwards, one at a time.
What DIR already holds is not made again. Needs what benchmarks.real_models and benchmarks.classic do.
"""

import argparse
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from filelock import FileLock

from .classic import Case, print_claims, print_table, shape_flags
from .running import header, row

CONFIRMED = {"llama1b_kv": 16, "vit_large": 24, "smollm_kv": 30, "dit": 20}
LAYERS = CONFIRMED | dict.fromkeys(("gpt2_medium", "whisper_encoder", "dinov2_large", "t5_encoder"), 24)
BUDGETS_TO_A_DEADLINE = 5
RECIPES_AT_ONCE = 2  # beside a dozen other builds, one takes twice as long
JOBS = ("--jobs", 3)
SHARE_ONLY = '[[step]]\nname = "blocks shared"\naction = "share"\nmodel = "original"\n'


class Benchmark:
    def __init__(self, arguments):
        self.arguments = arguments

    def case(self, name, layers, seed=0):
        folder = self.arguments.out / (f"{name}-{layers}" + "-retrained" * seed)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / "shapes.json").exists():
                words = ["-m", "benchmarks.real_models", name, folder, "--layers", layers, "--seed", seed]
                subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
        shapes = shape_flags(json.loads((folder / "shapes.json").read_text()))
        python, limit = self.arguments.builder_python, self.arguments.limit
        budget = dict(self.arguments.budgets).get(name) if layers == LAYERS[name] else None
        plain_by = "baseline" if budget else "polygraphy"
        return Case(name, folder / "model.onnx", folder, python, shapes, limit=limit, budget=budget, plain_by=plain_by)

    def built_plainly(self, name, layers):
        case = self.case(name, layers)
        if not case.budget:
            with FileLock(case.out / "lock"):
                case.plain()
        return case

    def rescued(self, name):
        """Where a finding is to be confirmed, it comes from a build that ended. Otherwise there are no probes."""
        case, more = self.built_plainly(name, LAYERS[name]), self.arguments.for_diagnose
        if name in CONFIRMED or case.budget:
            deadline = BUDGETS_TO_A_DEADLINE * case.budget_seconds()
            return case, case.rescue(*JOBS, "--baseline", "--deadline", deadline, *more)
        default = Path(__file__).parents[1] / "strategies" / "default.toml"
        steps = [it for it in msgspec.toml.decode(default.read_bytes())["step"] if it.get("action") != "locate"]
        (strategy := case.out / "no-probes.toml").write_bytes(msgspec.toml.encode({"format": 2, "step": steps}))
        return case, case.rescue(*JOBS, "--strategy", strategy, *more)

    def depths(self):
        """Side by side, so that both meet the same load."""
        cases = [self.case("vit_large", layers) for layers in (48, 8)]
        with ThreadPoolExecutor() as pool:
            runs = pool.map(lambda case: case.with_strategy(SHARE_ONLY, *JOBS, "--first", name="shared"), cases)
            return [run.build_seconds for run in runs]

    def impossible(self):
        case = self.built_plainly("vit_large", 8)
        plain, plain_at, _ = case.plain()
        run = case.diagnose(*JOBS, "--budget", 1, "--deadline", 1.5 * plain_at, name="impossible")
        return (run.first_time_of("delivered") or math.nan) - (plain_at - plain), plain

    def retrained(self, case, found):
        model = self.case("vit_large", LAYERS["vit_large"], seed=1).model
        return case.rebuild("--model", model, name="retrained").build_seconds, found.build_seconds


def main(arguments):
    benchmark, of_the_vit = Benchmark(arguments), {}
    with ThreadPoolExecutor(32) as at_once, ThreadPoolExecutor(arguments.at_once) as in_turn:
        for name in arguments.models:
            at_once.submit(benchmark.built_plainly, name, LAYERS[name])
        if "vit_large" in arguments.models and not arguments.one_depth:
            of_the_vit["48 blocks, against 8"] = at_once.submit(benchmark.depths)
            of_the_vit["a 1 s budget, less start-up, against plain"] = at_once.submit(benchmark.impossible)
        rescued = dict(zip(arguments.models, in_turn.map(benchmark.rescued, arguments.models), strict=True))
    with ThreadPoolExecutor(RECIPES_AT_ONCE) as pool:
        rebuilt = [(case, pool.submit(case.with_its_recipe, found)) for case, found in rescued.values()]
        claims = {name: pool.submit(case.claim, found) for name, (case, found) in rescued.items() if name in CONFIRMED}
        if vit := rescued.get("vit_large"):
            of_the_vit["retrained weights, against the first build"] = pool.submit(benchmark.retrained, *vit)
    print_table(arguments.builder_python, [(case, runs.result()) for case, runs in rebuilt])
    print()
    print_claims({name: it.result() for name, it in claims.items()})
    print()
    header("ViT-L", "seconds", "against", "ratio")
    for what, (seconds, against) in ((what, it.result()) for what, it in of_the_vit.items()):
        row(what, f"{seconds:.1f}", f"{against:.1f}", f"{seconds / against:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--builder-python", default=sys.executable)
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--at-once", type=int, default=4, help="how many runs of diagnose")
    parser.add_argument("--limit", type=float, default=3600, help="seconds after which a plain build is killed")
    parser.add_argument(
        "--budgets",
        nargs="+",
        default=(),
        type=lambda text: (text.partition("=")[0], float(text.partition("=")[2])),
        metavar="NAME=SECONDS",
        help="halves the time: these models' plain builds are those that diagnose --baseline makes beside its cures",
    )
    parser.add_argument("--one-depth", action="store_true", help="leave out the ViT-L of 8 and 48 blocks")
    known, known.for_diagnose = parser.parse_known_args()
    main(known)
