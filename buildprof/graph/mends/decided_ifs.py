"""An If whose condition is the same at every shape in the profiles becomes the branch that it takes."""

from __future__ import annotations

from onnx import GraphProto, NodeProto

from ..model import copy_of
from ..walk import own_names, rename_tensors
from .draft import CannotMend, Draft, Replacement, setting


def mend(node: NodeProto, draft: Draft) -> Replacement:
    if (condition := draft.value_if_known(node.input[0])) is None:
        raise CannotMend("its condition depends on an input's values, or differs between your shapes")
    branch: GraphProto = copy_of(setting(node, "then_branch" if condition.item() else "else_branch"))
    # The branches of two Ifs may use the same names.
    rename_tensors(branch, {name: f"{name}_{draft.fresh_name()}" for name in sorted(own_names(branch))})
    for tensor in branch.initializer:
        draft.new_constants.append(tensor)
        draft.known.hold(tensor.name, tensor)
    for inner in branch.node:
        draft.visit(inner)
    return [value.name for value in branch.output]
