"""A trained model, as Optimum exports it: is its chain of shared blocks accepted, and are wrong ones refused?

python -m benchmarks.trained FOLDER/model.onnx --out DIR [FLAG ...]

The flags go to diagnose. For a decoder whose engines can run here, their next tokens on real text are compared with
onnxruntime's, which needs tokenizers before 1.0. With --damaged, nothing is built: the chain's ONNX is checked with
one twin's weights swapped for another's, and with one constant changed by 1%.
"""

import argparse
import dataclasses
import math
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, numpy_helper

from buildprof.graph.io.load import load_model
from buildprof.graph.model import copy_of
from buildprof.graph.scratch import Mismatch, Scratch
from buildprof.graph.shapes.profiles import complete_profiles
from buildprof.graph.variant import Variant
from buildprof.store.models import ModelStore
from buildprof.transforms.share_blocks import ShareBlocks
from buildprof.util.subprocess_call import Subprocess

from .running import diagnose, header, row

TEXT = (
    "The river rose through the night, and by morning the lower fields were under water. The farmers moved their "
    "animals to the hill behind the church, and waited there for the rain to stop. On the third day the sun came"
)


def print_next_tokens(model, folder, builder_flags):
    """For a prompt, and then for one more token after its cache."""
    from tokenizers import Tokenizer

    ids = np.array([Tokenizer.from_file(str(model.with_name("tokenizer.json"))).encode(TEXT).ids])
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    pasts = [it for it in session.get_inputs() if it.name.startswith("past")]
    cache, start = [np.zeros((1, it.shape[1], 0, it.shape[3]), np.float32) for it in pasts], 0
    header("step", "next tokens that agree", "the most that onnxruntime prefers its own by")
    for step in ("prompt", "decode"):
        end = start + ids.shape[1]
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones((1, end), int),
            "position_ids": np.arange(start, end)[None],
        }
        feeds |= dict(zip((it.name for it in pasts), cache, strict=True))
        logits, *cache = session.run(None, feeds)
        with tempfile.TemporaryDirectory() as scratch:
            np.savez(inputs := Path(scratch, "inputs.npz"), **feeds)
            words = ["run", folder, "--inputs", inputs, "--save-outputs", outputs := Path(scratch, "outputs.npz")]
            subprocess.run([sys.executable, "-m", "buildprof", *words, *builder_flags], stdout=sys.stderr)
            chosen = np.load(outputs)["logits"][0].argmax(-1)
        gaps = logits[0].max(-1) - logits[0][np.arange(len(chosen)), chosen]
        row(step, f"{(gaps == 0).sum()} of {len(gaps)}", f"{gaps.max():.3f}")
        ids, start = logits[:, -1:].argmax(-1), end


def damaged_chains(pieces):
    twins = [at for at, piece in enumerate(pieces) if piece.tensors]
    at, other = twins[len(twins) // 2], pieces[twins[len(twins) // 2 + 1]]
    piece = pieces[at]

    def chain_with(model, twin=piece.twin):
        return [*pieces[:at], dataclasses.replace(piece, model=model, twin=twin), *pieces[at + 1 :]]

    yield "nothing", pieces
    yield "another twin's weights", chain_with(other.model, other.twin)
    for number, constant in enumerate(piece.model.proto.graph.initializer):
        values = numpy_helper.to_array(constant)
        if constant.data_type == TensorProto.FLOAT and np.isfinite(values).all() and values.any():
            proto = copy_of(piece.model.proto)
            proto.graph.initializer[number].raw_data = (values * np.float32(1.01)).tobytes()
            reader = piece.model.index.readers(constant.name)[0]
            yield f"{values.flat[0]:g} in {reader.name}, by 1%", chain_with(piece.model.with_proto(proto))


def print_damaged(path):
    model = load_model(path)
    with tempfile.TemporaryDirectory() as folder, closing(Subprocess(None)) as subproc:
        variant = Variant(model, complete_profiles(model, [])[0], Scratch(Path(folder), subproc, math.inf))
        header("what was changed", "the check")
        for what, pieces in damaged_chains(ModelStore(variant, None).materialize((ShareBlocks("inputs"),)).pieces):
            try:
                row(what, variant.verify(pieces) or "passes")
            except Mismatch as mismatch:
                row(what, f"fails: {str(mismatch).partition(': ')[2].partition(' at ')[0]}")


def main(arguments, flags):
    if arguments.damaged:
        return print_damaged(arguments.model)
    builder = ["--builder-python", arguments.builder_python]
    run = diagnose(arguments.model, arguments.out, *builder, *flags)
    result = run.report["result"] or {"step": "none", "pieces": (), "check": {"status": "", "note": ""}}
    header("exit status", "seconds", "step", "pieces", "builds in", "check")
    check = f"{result['check']['status']}. {result['check']['note']}"
    row(run.status, f"{run.seconds:.0f}", result["step"], len(result["pieces"]), f"{run.build_seconds:.1f}", check)
    if result["check"]["status"] == "matches" and "past_key_values.0.key" in run.report["model"]["inputs"]:
        print_next_tokens(arguments.model, run.folder, builder)
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--builder-python", default=sys.executable)
    parser.add_argument("--damaged", action="store_true")
    main(*parser.parse_known_args())
