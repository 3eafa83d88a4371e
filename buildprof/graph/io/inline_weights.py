"""The large weights inside an ONNX file, found and written in protobuf's wire format, so that none is held whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from mmap import mmap
from typing import NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_GRAPH = ModelProto.GRAPH_FIELD_NUMBER << 3 | _WITH_LENGTH
_INITIALIZER = GraphProto.INITIALIZER_FIELD_NUMBER << 3 | _WITH_LENGTH
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER << 3 | _WITH_LENGTH


class _Field(NamedTuple):
    tag: int
    start: int
    content: int
    stop: int


def without_raw_data(file: mmap, least_bytes: int) -> tuple[bytes, dict[int, range]]:
    """The model less its initializers' data of `least_bytes` or more, and where that lies, by initializer number.

    Raises ValueError for anything unusual, which is for protobuf to judge.
    """
    graphs = [it for it in _fields(file, 0, len(file)) if it.tag == _GRAPH]
    if len(graphs) != 1:
        raise ValueError("not one graph")
    graph, kept, places = graphs[0], list[bytes](), dict[int, range]()
    at = graph.content
    for number, tensor in enumerate(it for it in _fields(file, at, graph.stop) if it.tag == _INITIALIZER):
        data = [it for it in _fields(file, tensor.content, tensor.stop) if it.tag == _RAW_DATA]
        if len(data) == 1 and data[0].stop - data[0].content >= least_bytes:
            rest = file[tensor.content : data[0].start] + file[data[0].stop : tensor.stop]
            kept += (file[at : tensor.start], _encoded(_INITIALIZER, rest))
            places[number], at = range(data[0].content, data[0].stop), tensor.stop
    light = _encoded(_GRAPH, b"".join([*kept, file[at : graph.stop]]))
    return file[: graph.start] + light + file[graph.stop :], places


def with_raw_data(model: ModelProto, weights: Sequence[tuple[TensorProto, int, Iterable[bytes]]]) -> Iterator[bytes]:
    """The file of `model` with more initializers: each without its data, the length of that, and its bytes.

    It takes the graph out of `model`.
    """
    graph, heads = model.graph.SerializeToString(), []
    model.ClearField("graph")
    for tensor, length, _ in weights:
        head = tensor.SerializeToString() + _header(_RAW_DATA, length)
        heads.append(_header(_INITIALIZER, len(head) + length) + head)
    yield model.SerializeToString()
    yield _header(_GRAPH, len(graph) + sum(map(len, heads)) + sum(length for _, length, _ in weights)) + graph
    for head, (_, _, data) in zip(heads, weights, strict=True):
        yield head
        yield from data


def _fields(file: mmap, at: int, stop: int) -> Iterator[_Field]:
    while at < stop:
        tag, content = _varint(file, at)
        if tag & 7 in (_VARINT, _WITH_LENGTH):
            value, end = _varint(file, content)
            content, end = (content, end) if tag & 7 == _VARINT else (end, end + value)
        elif tag & 7 in _FIXED_BYTES:
            end = content + _FIXED_BYTES[tag & 7]
        else:
            raise ValueError("an unknown wire type")
        if end > stop or tag < 8:
            raise ValueError("a damaged field")
        yield _Field(tag, at, content, end)
        at = end


def _varint(file: mmap, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(file[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("a number without an end")


def _encoded(tag: int, content: bytes) -> bytes:
    return _header(tag, len(content)) + content


def _header(tag: int, length: int) -> bytes:
    header = bytearray([tag])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])
