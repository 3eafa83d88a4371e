"""What benchmarks.wait runs, and the goal of each case."""

import argparse
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_OWN = argparse.ArgumentParser(prog="--case", add_help=False, allow_abbrev=False)
_OWN.add_argument("name")
_OWN.add_argument("model")
_OWN.add_argument("--budget-share", type=float)
_OWN.add_argument("--leave-gpu", type=float)
_OWN.add_argument("--limit", type=float)
_OWN.add_argument("--layers", type=int)
_OWN.add_argument("--after")
_OWN.add_argument("--retrained", action="store_true")
_OWN.add_argument("--twice", action="store_true")


class Goal(NamedTuple):
    """At most `factor` times the figure `of`, and then `plus`, which is a number or another figure."""

    figure: str
    factor: float = 0
    of: str = "plain"
    plus: float | str = 0

    def __str__(self):
        terms = [f"{self.factor:.3g} x {self.of}"] * bool(self.factor) + [str(self.plus)] * bool(self.plus)
        return f"{self.figure} <= {' + '.join(terms) or 0}"

    def is_met(self, figures):
        """None if a figure is not known."""
        terms = figures.get(self.figure), figures.get(self.of) if self.factor else 0, figures.get(self.plus, self.plus)
        if any(it is None or isinstance(it, str) for it in terms):
            return None
        return terms[0] <= self.factor * terms[1] + terms[2]


@dataclass(frozen=True)
class Case:
    name: str
    model: str  # a file, or a name in benchmarks.real_models, benchmarks.slow_models (@SIZE) or `buildprof example`
    flags: tuple  # for diagnose
    budget_share: float | None = None
    leave_gpu: float | None = None
    limit: float | None = None
    layers: int | None = None
    after: str | None = None  # the case whose cache it begins with
    retrained: bool = False
    twice: bool = False  # the same command has just been run
    goals: tuple = ()

    @staticmethod
    def parse(words, *goals):
        own, flags = _OWN.parse_known_args(shlex.split(words) if isinstance(words, str) else words)
        return Case(flags=tuple(flags), goals=goals, **vars(own))


LARGEST = "llama8b_kv"
_FAST = Goal("latency", 1.2, "plain latency")
_NO_WORSE = Goal("exit", 1.2), Goal("best latency", 1.1, "plain latency")
_NO_CURE = "needle_irregular@19 --jobs 1 --max-pieces 1"
_ASYMFORMER = "--fp16 --no-tf32 --precision-constraints prefer --workspace 2GiB --budget 90 --limit 0"
_WITHOUT_GOALS = ["smollm_kv", "llama1b_kv", "dit", "gpt2_medium", "whisper_encoder", "dinov2_large", "t5_encoder"]


def _in_fp16(name, *goals):
    return Case.parse(f"{name} {name} --fp16", *goals)


def usual_cases(builder, smollm2, asymformer):
    """The largest come last, when the others' files are gone."""
    if builder == "rtx":
        yield Case.parse("healthy healthy", Goal("exit", 1, plus=3))
        yield Case.parse("mesh mesh --limit 0", Goal("exit", plus=90))
        yield Case.parse(f"no_cure {_NO_CURE}", Goal("in hand", 1.25, plus="start-up"))
        yield Case.parse(f"no_cure_third {_NO_CURE} --budget-share 0.333", Goal("in hand", 1.25, plus="start-up"))
        if smollm2:
            yield Case.parse(["smollm2", str(smollm2), "--budget", "10s"], Goal("in hand", 1))
        return
    yield _in_fp16("bert_large", Goal("in hand", 0.45), _FAST)
    yield Case.parse("bert_large_12gib bert_large --fp16 --leave-gpu 12", Goal("in hand", 0.7))
    yield _in_fp16("vit_large", Goal("in hand", 0.45), _FAST)
    if smollm2:
        yield Case.parse(["smollm2", str(smollm2), "--fp16"], Goal("in hand", 0.45), _FAST)
    yield _in_fp16("sam_base", *_NO_WORSE)
    yield Case.parse("sam_base_third sam_base --fp16 --budget-share 0.333", *_NO_WORSE)
    if asymformer:
        yield Case.parse(["asymformer", str(asymformer), *_ASYMFORMER.split()], Goal("in hand", plus=94))
    yield from (_in_fp16(name, Goal("in hand", 0.6), _FAST) for name in ("swinv2_base", "eva02_large"))
    yield from (_in_fp16(name, Goal("in hand", 0.3), _FAST) for name in ("flux", "llama3b_kv"))
    yield _in_fp16(LARGEST, Goal("in hand", plus=180), Goal("own GB", 1.5, "weights GB"))


def second_runs(builder, distilgpt2, gpt2):
    """Each comes after the case whose cache it uses. They run with --second-runs, or when they are named."""
    nothing, no_block, right = Goal("compiled"), Goal("blocks compiled"), Goal("unmatched")
    if builder == "rtx":
        yield Case.parse("mesh mesh --limit 0", Goal("exit", plus=90))
        yield Case.parse("mesh_retrained mesh --limit 0 --after mesh --retrained", Goal("exit", 1 / 3, "first run"))
        yield Case.parse("mesh_unchanged mesh --limit 0 --after mesh --twice", Goal("exit", plus=3))
        if distilgpt2 and gpt2:
            shared = ["--limit", "0", "--strategy", str(Path(__file__).with_name("shared_blocks.toml"))]
            yield Case.parse(["distilgpt2", str(distilgpt2), *shared])
            yield Case.parse(["gpt2", str(gpt2), *shared, "--after", "distilgpt2"], no_block)
        return
    usual = {it.name: it for it in usual_cases(builder, None, None)}
    for name, share in (("bert_large", 1 / 4), ("flux", 1 / 8)):
        yield usual[name]
        words = f"{name}_retrained {name} --fp16 --after {name} --retrained"
        yield Case.parse(words, Goal("exit", share), nothing, right)
    yield Case.parse("bert_12 bert_large --fp16 --layers 12 --limit 0 --after bert_large --first", no_block, right)


def further_cases(builder):
    """Those that run only when they are named."""
    if builder == "rtx":
        return [Case.parse("deep deep")]
    return [Case.parse("vit_large_whole vit_large --fp16 --max-pieces 1"), *map(_in_fp16, _WITHOUT_GOALS)]
