"""How soon, and how exactly, diagnose names and cures a culprit, beside Polygraphy's reducer and a blind ladder.

python -m benchmarks.culprits                                    everything; about two hours on two cores
python -m benchmarks.culprits needle_newton --baseline-seeds 0   one kind, with no baselines

The real exports need torch, transformers and huggingface_hub. Run it with nothing else running.
"""

import argparse
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from . import exports
from .baselines import blind_ladder, polygraphy_reduce
from .plain import time_plain_build
from .running import diagnose, from_hub, header, row
from .slow_models import KINDS, Truth, make

BUDGET, LONGEST_RUN = 10, 60
EXPORTS = ("llama", "deberta", "swin")
DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
NOTHING_KNOWN = Truth(frozenset(), frozenset())


def obtain(name, seed, folder):
    if name in DOWNLOADS:
        return Path(from_hub(*DOWNLOADS[name])), NOTHING_KNOWN
    path = folder / f"{name}.onnx"
    if name in EXPORTS:
        exports.export(name, path)
        return path, NOTHING_KNOWN
    proto, truth = make(name, seed)
    onnx.save(proto, path)
    return path, truth


def scores(named, truth):
    return len(named & truth.must) / len(truth.must), len(named & truth.may) / max(1, len(named))


def spread(values):
    known = [value for value in values if value is not None]
    if not known:
        return "none"
    missing = f", {len(values) - len(known)} without" if len(known) < len(values) else ""
    return f"{statistics.median(known):.0f}" + (f" ({max(known):.0f})" if len(values) > 1 else "") + missing


def baselines(path, truth, run, folder, limit):
    """The cells for the plain build, the reducer and the blind ladder. Only a slow model is worth their time."""
    first = run.report["trials"][0]
    if first["status"] != "timeout":
        return f"{first['seconds']:.1f}" + ("" if first["status"] == "built" else ", fails"), "", ""
    with ThreadPoolExecutor() as pool:  # each of these two uses one core
        plain = pool.submit(time_plain_build, path, limit)
        took, ending, kept = polygraphy_reduce(path, folder, BUDGET, limit)
    seconds, built = plain.result()
    reducer = {"timeout": f"over {took:.0f}", "error": f"error after {took:.0f}"}.get(ending, f"{took:.0f}")
    if ending != "error":
        reducer += f" ({took / run.time_of('blamed'):.1f}x)"
    if kept and truth.must:
        reducer += ", recall {:.2f}, precision {:.2f}".format(*scores(kept, truth))
    blind = blind_ladder(path, folder, BUDGET, LONGEST_RUN)
    return f"{'' if built else 'over '}{seconds:.0f}", reducer, f"{blind:.0f}" if blind else f"none in {LONGEST_RUN}"


def measure(name, arguments, folder):
    runs, found, beside = [], [], []
    for seed in range(arguments.seeds if name in KINDS else 1):
        path, truth = obtain(name, seed, folder)
        runs.append(run := diagnose(path, folder / "run", "--budget", BUDGET))
        if truth.must:
            found.append(scores(set(run.report["bottleneck"]["nodes"]), truth))
        if seed < arguments.baseline_seeds:
            beside.append(baselines(path, truth, run, folder, arguments.baseline_limit))
    firsts = [run.report["trials"][0] for run in runs]
    bound = ("over " if firsts[0]["status"] == "timeout" else "") + spread([it["seconds"] for it in firsts[:1]])
    plain, reducer, blind = ("; ".join(filter(None, cells)) for cells in zip(*beside or [(bound, "", "")], strict=True))
    endings = Counter(f"{run.report['outcome']}, {run.report['bottleneck']['verdict']}" for run in runs)
    results = [run.report["result"] for run in runs if run.report["result"]]
    cures = {" + ".join([*sorted(set(it["rewrites"])), *(["pieces"] * (len(it["pieces"]) > 1))]) for it in results}
    worst = "{:.2f} / {:.2f}".format(*map(min, zip(*found, strict=True))) if found else ""
    named = worst or ("" if name in KINDS else f"{len(runs[0].report['bottleneck']['nodes'])} named")
    row(
        name,
        "; ".join(f"{count}x {ending}" for ending, count in endings.items()),
        plain,
        f"{statistics.median(it['build_seconds'] for it in results):.1f}" if results else "",
        ", ".join(sorted(filter(None, cures))),
        spread([run.time_of("blamed") for run in runs]),
        spread([run.time_of("delivered") if run.status == 0 else None for run in runs]),
        f"{max(run.seconds for run in runs):.0f}",
        named,
        reducer,
        blind,
    )


def speed_up(folder):
    """The plain build is killed once it has run long enough to prove the target."""
    onnx.save(make("needle_gather_add", size=24)[0], path := folder / "model.onnx")
    cured = diagnose(path, folder / "run", "--budget", BUDGET).report["result"]["build_seconds"]
    seconds, built = time_plain_build(path, 52 * cured)
    plain = f"{'' if built else 'over '}{seconds:.0f} s"
    print(f"\nneedle_gather_add 24: {cured:.1f} s, plain {plain} ({seconds / cured:.0f}x)")


if __name__ == "__main__":
    names = [*KINDS, *EXPORTS, *DOWNLOADS, "speed-up"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names",
        nargs="*",
        default=list(KINDS),
        metavar="NAME",
        help=f"{', '.join(names)}; by default, the generated ones",
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--baseline-seeds", type=int, default=1, help="how many of the seeds get the baselines")
    parser.add_argument(
        "--baseline-limit", type=float, default=3 * LONGEST_RUN, help="seconds for the plain build and reducer"
    )
    arguments = parser.parse_args()
    times = ("verdict at", "engine at", "longest run")
    header("model", "endings", "plain", "cured", "cure", *times, "worst recall / precision", "reducer", "blind ladder")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            speed_up(Path(scratch)) if name == "speed-up" else measure(name, arguments, Path(scratch))
