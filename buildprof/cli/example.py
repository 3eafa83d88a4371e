from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument


def example(
    name: Annotated[str, Argument(metavar="NAME")],
    path: Annotated[Path | None, Argument(metavar="FILE", help="[default: NAME.onnx]", show_default=False)] = None,
) -> None:
    """Write a generated ONNX model to try buildprof on.

    \b
      mesh       a transformer around 24 steps of x + x[:, neighbours]; a plain build takes many minutes
      upsampler  a transformer around 36 bicubic resizes, each of them slow to build
      deep       48 healthy layers with dynamic shapes; slow only for its size
      healthy    2 layers that build at once
    """
    from buildprof.examples.catalogue import write_example

    print(write_example(name, path or Path(f"{name}.onnx")))
