"""How two sets of a model's outputs differ: value by value for a changed graph, and on average for an engine."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .onnxruntime_run import Arrays

UNLIKE = 1e9  # the error of an output that is missing, of another shape, or not finite where it should be
_MOST_VALUES_SORTED = 1 << 18
_VALUES_IN_A_PART = 1 << 15
_LARGEST_FLOAT = np.finfo(np.float32).max


def difference(name: str, wanted: NDArray[Any], got: NDArray[Any] | None, tolerance: float) -> str | None:
    """How an output differs, or None if every value matches."""
    if got is None:
        return f"the output '{name}' is missing"
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"the output '{name}' is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if np.array_equal(got, wanted):
        return None
    if wanted.dtype.kind == "f":
        scale = _median_size(wanted) or tolerance
        same = np.isclose(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    else:
        same = got == wanted
    count = int(np.size(same) - np.sum(same))
    return f"{count:,} of the {wanted.size:,} values of the output '{name}' differ" if count else None


def worst_error(wanted: NDArray[Any], got: NDArray[Any] | None) -> float:
    """The largest relative error of a float output's values."""
    if got is None or got.shape != wanted.shape or not wanted.dtype.kind == got.dtype.kind == "f":
        return UNLIKE
    return max((UNLIKE if it is None else float(it.max(initial=0)) for it in _relative_errors(wanted, got)), default=0)


def has_stray_nan(wanted: NDArray[Any], got: NDArray[Any]) -> bool:
    """Whether it has NaN or infinite values of a kind that the model's output has nowhere."""
    if np.isfinite(got).all():
        return False
    return any(kind(got).any() and not kind(wanted).any() for kind in (np.isnan, np.isinf))


def finite_masks(outputs: Arrays) -> list[NDArray[Any]]:
    """Inputs on which a model gives nothing finite show nothing about what is compared with it."""
    return [np.isfinite(array) for array in outputs.values() if array.size]


def _median_size(values: NDArray[Any]) -> float:
    """A value near zero is judged by this. The largest would not do: it may be a mask's -1e9, and excuse anything."""
    values = values.reshape(-1)
    if values.size > _MOST_VALUES_SORTED:
        values = np.random.default_rng(0).choice(values, _MOST_VALUES_SORTED)
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes.astype(np.result_type(sizes, np.float32)))) if sizes.size else 0.0


def typical_size(values: NDArray[Any]) -> float:
    return max(_median_size(values) or 1.0, 1e-4)


def output_error(wanted: NDArray[Any], got: NDArray[Any]) -> float:
    """For floats, the root mean square of the relative errors; otherwise the share of values that differ."""
    if got.shape != wanted.shape:
        return UNLIKE
    if not wanted.size:
        return 0.0
    if wanted.dtype.kind in "iub":
        return float(np.mean(got != wanted))
    total, count = 0.0, 0
    for errors in _relative_errors(wanted, got):
        if errors is None:
            return UNLIKE
        total, count = total + float(np.square(errors).sum(dtype=np.float64)), count + errors.size
    return math.sqrt(total / count) if count else 0.0


def _relative_errors(wanted: NDArray[Any], got: NDArray[Any]) -> Iterator[NDArray[Any] | None]:
    """Of the finite values, in parts that fit the processor's cache. None for a part that differs in the others."""
    exact_enough, typical = np.result_type(wanted, np.float32), typical_size(wanted)
    flat = wanted.reshape(-1), got.reshape(-1)
    for start in range(0, wanted.size, _VALUES_IN_A_PART):
        right, other = (np.asarray(it[start : start + _VALUES_IN_A_PART], exact_enough) for it in flat)
        finite = np.isfinite(right)
        if np.any(np.isfinite(other) != finite):
            yield None
            continue
        if not finite.all():
            if not np.array_equal(other[~finite], right[~finite], equal_nan=True):
                yield None
                continue
            right, other = right[finite], other[finite]
        with np.errstate(over="ignore"):
            errors = np.abs(other - right) / np.minimum(np.abs(right) + typical, _LARGEST_FLOAT)
        yield errors.clip(max=UNLIKE)
