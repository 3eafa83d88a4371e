"""What can be done while a builder starts, which takes classic TensorRT several seconds."""

from __future__ import annotations

import contextlib
import math
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from buildprof.executor.pool_protocol import Pool
from buildprof.graph.dataflow import Dataflow
from buildprof.graph.model import Model
from buildprof.graph.reference.check_points import check_points
from buildprof.graph.reference.references import References
from buildprof.graph.scratch import Scratch
from buildprof.graph.structure.block_layout import layout_of
from buildprof.schema.shapes import Profile
from buildprof.schema.trials import BuilderInfo
from buildprof.search.skip_reasons import has_compiled_blocks
from buildprof.util.subprocess_call import Subprocess

_WORKERS_FOR_REFITS = 4


@contextlib.contextmanager
def head_start(
    model: Model, profiles: tuple[Profile, ...], workers: Pool[Any], jobs: int, memory: int, known: BuilderInfo | None
) -> Iterator[References]:
    """No run folder is claimed until there is a builder, so the reference goes into a temporary one.

    `known` is the builder that has left this architecture's compiled pieces in the cache.
    """
    references = References()
    if workers.has_a_builder():
        yield references
        return
    with (
        tempfile.TemporaryDirectory(prefix="buildprof-", ignore_cleanup_errors=True) as folder,
        contextlib.closing(Subprocess(memory)) as subproc,
    ):
        scratch = Scratch(Path(folder), subproc, math.inf, references=references)

        def work() -> None:
            with contextlib.suppress(Exception):  # the run does again whatever fails here, and reports it
                if known:
                    workers.start_to_refit(min(jobs, _WORKERS_FOR_REFITS), known)
                elif has_compiled_blocks(layout := layout_of(Dataflow(model))):  # the user's build needs a worker too
                    workers.keep_ready(min(jobs, 1 + layout.compiles) - workers.has_a_builder())
                else:
                    return
                scratch.check_inputs(model, check_points(model, profiles))
                subproc.close()

        threading.Thread(target=work, daemon=True).start()
        yield references
