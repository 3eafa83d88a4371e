"""What `buildprof doctor` found, as plain text that can be pasted into an issue."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from buildprof.schema.doctor import Checkup, Driver, FoundBuilder

_NAMES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}


def checkup_lines(checkup: Checkup) -> Iterator[str]:
    yield f"buildprof {checkup.buildprof} on Python {checkup.python}, {checkup.system}"
    yield ", ".join(f"{name} {version or 'MISSING'}" for name, version in checkup.packages.items())
    yield f"GPU: {_gpus(checkup.driver)}"
    default = next((builder for builder in checkup.builders if builder.works), None)
    for builder in checkup.builders:
        yield ""
        yield from _builder_lines(builder, default=builder is default)
    if default and not default.selftest:
        yield ""
        yield "To try building, cancelling, caching, running and sharing, add --selftest. It takes a few minutes."


def _gpus(driver: Driver) -> str:
    if not driver.gpus:
        return "none that the NVIDIA driver can see, or no driver"
    kinds = Counter(f"{gpu.name} ({gpu.target})" for gpu in driver.gpus)
    names = (name if count == 1 else f"{count} x {name}" for name, count in kinds.items())
    return f"{', '.join(names)}; the driver supports CUDA {driver.cuda}"


def _builder_lines(builder: FoundBuilder, *, default: bool) -> Iterator[str]:
    name = _NAMES[builder.kind]
    if builder.works:
        place = f"for {', '.join(builder.targets)}" if builder.targets else f"on {builder.gpu}"
        mark = " (the default)" if default else ""
        yield f"{name} {builder.version}: builds {place}, in Python {builder.python}{mark}"
        yield "  Its engines can run here." if builder.runs_engines else f"  Its engines cannot run: {builder.problem}."
    else:
        yield f"{name}: not usable"
        yield f"  {builder.problem}."
    if builder.remedy:
        yield f"  {builder.remedy}"
    if "fp16" in builder.lacks:
        yield "  It has no FP16 flag, so --fp16 converts the model."
    for step in builder.selftest:
        status = "FAILED" if step.status == "failed" else step.status.replace("_", " ")
        yield f"  {step.name:<7} {status:<13} {step.detail}"
