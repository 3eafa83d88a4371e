"""Pieces of one form as ONNX models that differ in nothing but the values of some weights."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from onnx import NodeProto, TensorProto, helper

from ..joined_products import SPLIT_SIZES_AS_AN_INPUT, join_products
from ..model import copy_named, copy_of
from ..ops import STRUCTURAL_TYPES, opset_of, quantizes
from ..walk import rewire
from .canonical_form import Form, content_digest, slot_name
from .plain_constants import is_a_plain_scalar, is_a_regular_table
from .sparsity import sparse_axes


@dataclass(frozen=True)
class Member:
    nodes: list[NodeProto]
    constants: list[TensorProto]  # the same in every member
    weights: dict[str, list[TensorProto]]  # its own; each is made of these, side by side

    @property
    def stored(self) -> dict[str, TensorProto]:
        """Its constants, and the first part of each weight."""
        return {it.name: it for it in self.constants} | {name: parts[0] for name, parts in self.weights.items()}

    @property
    def real_scalars(self) -> set[str]:
        reals = {name: it for name, it in self.stored.items() if it.data_type not in STRUCTURAL_TYPES}
        return {name for name, it in reals.items() if it.dims[:] in ([], [1])}

    def doubles_as_floats(self) -> list[str]:
        """TensorRT binds a double input as FP32. Changes the nodes so that they widen such weights again."""
        wide = {name: f"{name}_wide" for name, (it, *_) in self.weights.items() if it.data_type == TensorProto.DOUBLE}
        for node in self.nodes:
            rewire(node, wide)
        self.nodes[:0] = [
            helper.make_node("Cast", [name], [it], it, to=TensorProto.DOUBLE) for name, it in wide.items()
        ]
        return list(wide)


class Kind:
    def __init__(self, forms: Sequence[Form], *, sparse: bool, frees_scalars: bool = False) -> None:
        """With `sparse`, the builder will choose kernels by the weights' 2:4 pattern, so that is part of the kind.

        With `frees_scalars`, one that may have been trained is a weight of the member's own, though it has no twin.
        """
        first = forms[0]
        uses = list(zip(*(form.slots for form in forms), strict=True))
        scales = {node.input[1] for node in first.nodes if quantizes(node)}
        self._names: dict[str, str] = {}  # slots that hold one tensor in every member become one
        self._own: list[int] = []
        self._fixed: list[int] = []
        self.sparse_axes: dict[str, tuple[int, ...]] = {}  # of the weights that have the pattern in every member
        # Whether a member's constants may be weights. Training makes no two equal, so twins prove that they are not.
        self.keeps_weights = len(forms) == 1 and not all(
            is_a_regular_table(it, first.model) for it in first.constants.values()
        )
        known: dict[Hashable, str] = {}
        digest = hashlib.sha256(first.key.encode())
        for index, tensors in enumerate(uses):
            name, described = slot_name(index), (tensors[0].data_type, *tensors[0].dims)
            trained = math.prod(tensors[0].dims) > 1
            contents = [content_digest(it, first.model) for it in tensors] if name in scales or not trained else []
            # A Q and its DQ fuse only if they have one scale, which exporters write twice.
            sources: Sequence[Hashable] = [tensor.name for tensor in tensors] if trained else []
            sources = contents if name in scales else sources
            self._names[name] = known.setdefault((described, *sources), name) if sources and all(sources) else name
            digest.update(self._names[name].encode())
            if self._names[name] == name:
                fixed = not trained and len(set(contents)) == 1
                is_tied = len(forms) == 1 or (tensors[0].name and len({it.name for it in tensors}) == 1)
                if fixed and (is_tied or name in scales) and not is_a_plain_scalar(tensors[0], first.model):
                    fixed = not frees_scalars
                    self.keeps_weights |= fixed
                (self._fixed if fixed else self._own).append(index)
                digest.update(contents[0] if fixed else b"own")
                if sparse and trained and (axes := sparse_axes(tensors, first.model)):
                    self.sparse_axes[name] = axes
                    digest.update(repr(axes).encode())
        self.key = digest.hexdigest()[:24]  # retraining keeps it, unless the pattern changes

    def member(self, form: Form, renamed: Mapping[str, str], *, join: bool) -> Member:
        names, nodes = {**self._names, **renamed}, list(map(copy_of, form.nodes))
        for node in nodes:
            rewire(node, names)
        fixed = {**form.constants, **{slot_name(index): form.slots[index] for index in self._fixed}}
        weights = {slot_name(index): [form.slots[index]] for index in self._own}
        member = Member(nodes, [copy_named(tensor, name) for name, tensor in fixed.items()], weights)
        if join and (opset := opset_of(form.model.proto)) >= SPLIT_SIZES_AS_AN_INPUT:
            by_pattern: dict[object, dict[str, int]] = defaultdict(dict)  # a dense part would make the whole dense
            for name, (it,) in weights.items():
                if len(it.dims) == 2:
                    by_pattern[self.sparse_axes.get(name)][name] = it.dims[1]
            for joined in (it for columns in by_pattern.values() for it in join_products(nodes, columns, opset)):
                weights[joined.weights[0]] = [weights.pop(name)[0] for name in joined.weights]
                member.constants.extend(joined.constants)
        return member
