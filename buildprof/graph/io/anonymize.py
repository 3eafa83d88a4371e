"""A model that is fit to be sent: its structure, with none of its owner's weights, notes or paths."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from buildprof.util.secrets import mask_secrets, without_folders

from ..model import Model, copy_of
from ..ops import REARRANGING, SHAPE_SLOTS, STANDARD_DOMAINS, quantizes
from ..walk import reachable
from .weights import array_of, data_file_of, inline, is_external

_NOTES = ("doc_string", "metadata_props", "denotation", "quantization_annotation", "device_configurations")
_LONGEST_SHAPE = 16  # the pads of a tensor with eight dimensions
_LARGEST_SINGLE_FILE = 1 << 30
# Also the operands that decide a shape only in some opsets, or of a sequence.
_SHAPES = SHAPE_SLOTS | {"SplitToSequence": (1,), "Resize": (1, 2, 3), "Pad": (1, 3)}
_INDEXING = ("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND", "Compress")
_ARITHMETIC = frozenset(
    (
        *REARRANGING,
        *("Cast", "Concat", "Slice", "Split", "Gather", "Where", "Equal", "Add", "Sub", "Mul", "Div", "Mod", "Neg"),
        *("Min", "Max", "Floor", "Ceil", "Round", "ReduceProd"),
    )
)
_WORD = re.compile(rb"[\w.,:+-]{0,64}")


def save_for_sending(model: Model, path: Path, private: Sequence[Path] = (), *, real_weights: bool = False) -> None:
    """`private` are folders that no name in it may mention."""
    proto = copy_of(model.proto)
    proto.graph.initializer.extend(model.used_weights)
    if not real_weights:
        _Randomizer(proto, model.source).run()
    proto.DiscardUnknownFields()
    for message in _messages(proto):
        if isinstance(message, TensorProto) and is_external(message):
            inline(message, model.source)
        _clear_notes(message, private)
    large = model.weight_bytes > _LARGEST_SINGLE_FILE
    onnx.save(proto, path, save_as_external_data=large, location=data_file_of(path).name, convert_attribute=True)


def _messages(message: Message) -> Iterator[Any]:
    """It and all that it holds, so that no kind of body, function or attribute is overlooked."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            if not isinstance(value := getattr(message, field.name), Message):
                yield from itertools.chain.from_iterable(map(_messages, value))
            elif message.HasField(field.name):
                yield from _messages(value)


def _clear_notes(message: Message, private: Sequence[Path]) -> None:
    def cleaned(name: str) -> str:
        plain = without_folders(mask_secrets(name), private)
        return name if plain == name else f"name_{hashlib.sha256(name.encode()).hexdigest()[:12]}"

    if isinstance(message, GraphProto):
        message.name = "graph"  # some converters put the source file there
    for field in message.DESCRIPTOR.fields:
        if field.name in _NOTES:
            message.ClearField(field.name)
        elif field.type == field.TYPE_STRING and (value := getattr(message, field.name)):
            if isinstance(value, str):
                setattr(message, field.name, cleaned(value))
            else:
                value[:] = map(cleaned, value)


class _Randomizer:
    """Keeps scalars, shapes, the indices into what is computed, and zero points that are zero."""

    def __init__(self, proto: ModelProto, source: Path) -> None:
        self._proto, self._source = proto, source
        self._random = np.random.default_rng(list(b"culprit"))
        self._scopes: dict[str, Any] = {"": proto.graph} | {f"{it.domain}::{it.name}": it for it in proto.functions}
        self._sources: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
        shapes, indices, lookups, zero_points = (list[tuple[str, str]]() for _ in range(4))
        for scope, body in self._scopes.items():
            nodes = [it for it in _messages(body) if isinstance(it, NodeProto)]
            fixed = {it.name for it in _messages(body) if isinstance(it, TensorProto)} - {""}
            for node in nodes:
                inputs = [(scope, name) for name in node.input]
                if node.op_type == "Constant" or (inputs and fixed.issuperset(filter(None, node.input))):
                    fixed.update(node.output)
                self._link(scope, node)
                shapes += [inputs[at] for at in _SHAPES.get(node.op_type, ()) if at < len(inputs)]
                if node.op_type in _INDEXING:  # indices into a constant are how a palette or sparse weight is stored
                    (lookups if node.input[0] in fixed else indices).extend(inputs[1:2])
                if quantizes(node):
                    zero_points += inputs[2:3]
        self._shapes, self._indices, self._lookups = map(self._behind, (shapes, indices, lookups))
        self._zero_points = self._behind(zero_points)

    def _link(self, scope: str, node: NodeProto) -> None:
        inputs, called = [(scope, name) for name in node.input], f"{node.domain}::{node.op_type}"
        if function := self._scopes.get(called):
            for formal, actual in zip(function.input, inputs, strict=False):
                self._sources[called, formal].append(actual)
        elif node.op_type in _ARITHMETIC:
            for name in node.output:
                self._sources[scope, name] += inputs

    def _behind(self, names: list[tuple[str, str]]) -> set[tuple[str, str]]:
        return reachable(names, lambda it: self._sources.get(it, ()))

    def run(self) -> None:
        for scope, body in self._scopes.items():
            names: dict[int, tuple[Any, str]] = {}  # each message is held, so that its id stays its own
            for message in _messages(body):
                if isinstance(message, NodeProto):
                    for attribute in message.attribute:
                        if message.op_type == "Constant":
                            _as_tensor(attribute)
                            names[id(attribute.t)] = (attribute.t, message.output[0])
                        if message.domain not in STANDARD_DOMAINS or not onnx.defs.has(message.op_type):
                            self._plugin_field(attribute)
                elif isinstance(message, onnx.SparseTensorProto):
                    self._sparse(message)
                    names[id(message.indices)] = (message.indices, "")
                elif isinstance(message, TensorProto) and (name := names.get(id(message), (None, None))[1]) != "":
                    self._tensor(message, (scope, name or message.name))
            for attribute in getattr(body, "attribute_proto", ()):
                self._plugin_field(attribute)

    def _plugin_field(self, attribute: AttributeProto) -> None:
        """A plugin takes its weights as attributes: lists of numbers, or bytes."""
        if len(attribute.floats) > 3:
            attribute.floats[:] = self._random.uniform(0.01, 0.1, len(attribute.floats))
        if len(attribute.ints) > _LONGEST_SHAPE:
            attribute.ints[:] = self._like(np.array(attribute.ints)).tolist()
        if not _WORD.fullmatch(attribute.s):
            attribute.s = self._random.bytes(len(attribute.s))
        attribute.strings[:] = [it if _WORD.fullmatch(it) else b"" for it in attribute.strings]

    def _sparse(self, tensor: onnx.SparseTensorProto) -> None:
        """Which values survived pruning was learnt too."""
        places = self._random.choice(math.prod(tensor.dims), math.prod(tensor.values.dims), replace=False)
        tensor.indices.CopyFrom(numpy_helper.from_array(np.sort(places).astype(np.int64)))

    def _like(self, values: NDArray[Any]) -> NDArray[Any]:
        return self._random.integers(values.min(), values.max(), values.shape, values.dtype, endpoint=True)

    def _tensor(self, tensor: TensorProto, name: tuple[str, str]) -> None:
        kind, dims, count = TensorProto.DataType.Name(tensor.data_type), tuple(tensor.dims), math.prod(tensor.dims)
        if kind == "STRING":
            tensor.string_data[:] = [b""] * len(tensor.string_data)
            return
        wide = kind.endswith(("INT32", "INT64"))
        if count <= 1 or (count <= _LONGEST_SHAPE and (wide or name in self._shapes)):
            return
        if (wide or kind == "BOOL") and (name in self._shapes or name in self._indices) and name not in self._lookups:
            return
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        values: NDArray[Any]
        if name in self._zero_points:  # TensorRT takes no other; for unsigned types, only the middle
            stored = array_of(tensor, self._source)
            if (stored == stored.flat[0]).all():
                return
        if "INT" in kind and (wide or name in self._lookups or name in self._indices):
            values = self._like(np.array(array_of(tensor, self._source), dtype if wide else np.int32))
        elif "INT" in kind:
            span = 2 ** int(kind.partition("INT")[2])
            values = self._random.integers(0, span, dims, np.int32) - (0 if kind.startswith("U") else span // 2)
        elif kind == "BOOL":
            values = self._random.integers(0, 2, dims, np.int8)
        else:  # positive, as scales and variances have to be, and not so small that the type rounds them to zero
            values = (0.01 + 0.09 * self._random.random(dims, np.float32)) * (1 if dtype.itemsize > 1 else 50)
        tensor.CopyFrom(_tensor_of(values, tensor.data_type, tensor.name))


def _tensor_of(values: NDArray[Any], data_type: int, name: str) -> TensorProto:
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    if (tensor := numpy_helper.from_array(values.astype(dtype), name)).data_type == data_type:
        return tensor
    return helper.make_tensor(name, data_type, values.shape, values.ravel())  # an onnx with no numpy type for it


def _as_tensor(attribute: AttributeProto) -> None:
    """A Constant may give its value as a list."""
    kinds = {"value_floats": np.float32, "value_ints": np.int64, "value_strings": object, "value_string": object}
    if attribute.name in kinds and not attribute.ref_attr_name:
        values = np.array(helper.get_attribute_value(attribute), kinds[attribute.name])
        attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(values)))
