"""A Resize between known sizes is a fixed linear map along each axis."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from .ops import attribute_of


def resize_matrix(node: NodeProto, before: int, after: int, scale: float) -> NDArray[Any] | None:
    """[after, before], for one axis of a linear or cubic Resize. None if its kind of coordinates has no such map."""
    steps = np.arange(after, dtype=np.float64)
    centred = (steps + 0.5) / scale - 0.5
    centres = {
        b"half_pixel": centred,
        b"half_pixel_symmetric": centred + before / 2 * (1 - after / (scale * before)),
        b"pytorch_half_pixel": centred if after > 1 else steps,
        b"asymmetric": steps / scale,
        b"align_corners": steps * (before - 1) / max(after - 1, 1),
    }.get(attribute_of(node, "coordinate_transformation_mode", b"half_pixel"))
    if centres is None:
        return None
    narrowing = min(scale, 1) if attribute_of(node, "antialias") else 1
    reach, a = int(2 / narrowing) + 2, attribute_of(node, "cubic_coeff_a", -0.75)
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-reach, reach + 1)
    d = abs(taps - centres[:, None]) * narrowing
    if attribute_of(node, "mode") == b"cubic":
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2))
    else:
        weights = np.maximum(0, 1 - d)
    if attribute_of(node, "exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < before))
    matrix = np.zeros((after, before))
    np.add.at(matrix, (np.arange(after)[:, None], taps.clip(0, before - 1)), weights / weights.sum(1)[:, None])
    return matrix
