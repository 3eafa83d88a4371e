from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options


def build(
    recipe: Annotated[Path, Argument(metavar="RECIPE.json")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the engines and reports go.")],
    model: Annotated[Path | None, Option(metavar="FILE", help="The same graph with other weights.")] = None,
    deadline: Annotated[str | None, Option(metavar="TIME", help="A limit on the whole run. [default: none]")] = None,
    timing_cache: options.TimingCache = None,
    cold: options.Cold = False,
    inputs: options.Inputs = None,
    tolerance: options.Tolerance = None,
    plugins: options.Plugins = None,
    jobs: Annotated[int | None, Option(metavar="N", help="Builds at once. [default: the recipe's]")] = None,
    memory: options.Memory = None,
    builder: Annotated[str | None, Option(metavar="NAME", help="tensorrt or rtx. [default: the recipe's]")] = None,
    builder_python: options.BuilderPython = None,
    target: options.Target = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Repeat the build that diagnose found, with no search.

    \b
      buildprof build run/recipe.json --out engines
      buildprof build run/recipe.json --model retrained.onnx --out engines-v2
    """
    flags = {name: value for name, value in locals().items() if name != "as_json" and value is not None}
    from buildprof.api.build import entry

    options.run_and_exit(lambda: entry.build(progress=True, **flags), as_json=as_json)
