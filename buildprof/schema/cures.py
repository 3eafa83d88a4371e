"""What was done to a model, as a run's record states it."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct


class AppliedRewrite(Struct, frozen=True):
    name: str
    nodes: tuple[str, ...]  # named as in the user's model


class Sharing(Struct, frozen=True):
    """How twins get their weights, and pass on their results."""

    weights: Literal["refit", "inputs"]
    blocks_in_a_piece: Annotated[int, Meta(ge=1)] = 1
    fp16_between: bool = False  # the tensors that go from block to block are FP16
    entry_casts: bool = False
    fp16_tables: bool = False  # with `fp16_between`, so are masks and the like
    sparse: bool = False  # the builder looks for 2:4 sparsity in the weights
    all_placeholders: bool = False  # pieces with no twin are refitted too, so that their engines may be cached
