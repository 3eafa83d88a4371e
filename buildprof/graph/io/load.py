"""Opening the user's model, and saying plainly what is wrong with a file that is not one."""

from __future__ import annotations

import contextlib
import graphlib
import hashlib
import mmap
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from buildprof.schema.shapes import LARGEST_DIM
from buildprof.util.errors import InputError
from buildprof.util.files import files_digest

from ..index import GraphIndex
from ..model import Model, copy_named, graph_like, model_like, tensor_bytes
from ..walk import all_graphs, all_nodes, all_tensors, bodies_of, given_names, name_uniquely, writes
from .expansion_limits import expanded_size
from .inline_weights import without_raw_data
from .weights import check_external, inline, is_external, place

_LARGE_BYTES = 1 << 20
_LARGE_EXTERNAL_BYTES = 1 << 16  # lower, because a model with external data may have thousands of mid-sized weights
_LARGE_FILE_BYTES = 256 << 20  # and so may a file of this size
_LIFTED = "buildprof_weight_"
_MOST_NODES = 2_000_000
_MOST_NESTING = 24  # protobuf itself gives up at about 33
_PROTOBUF_LIMIT = 2 << 30
_EXPORT = "Export the model to ONNX first (torch.onnx.export)."
_OTHER_FILES = {
    b"version https://git-lfs": (
        "a Git LFS pointer, not the model itself",
        "Run `git lfs pull`, or download the file.",
    ),
    b"PK\x03\x04": ("a zip archive, perhaps a PyTorch checkpoint", _EXPORT),
    b"\x80\x02": ("a pickle, perhaps a PyTorch checkpoint", _EXPORT),
    b"\x1f\x8b": ("compressed with gzip", "Unpack it first."),
    b"ftrt": ("a TensorRT engine", "Give the ONNX model that it was built from."),
    b"vtrt": ("a TensorRT-RTX engine", "Give the ONNX model that it was built from."),
    b"<": ("a web page", "Download the raw file, not the page that shows it."),
}


def load_model(path: Path, *, hashed: bool = True, weights_home: Path | None = None, checked: bool = False) -> Model:
    """`checked` says that buildprof has loaded or written it before."""
    model, files = read_model(path, weights_home=weights_home, checked=checked)
    return replace(model, source_digest=files_digest(files)) if hashed else model


def read_model(path: Path, *, weights_home: Path | None = None, checked: bool = False) -> tuple[Model, list[Path]]:
    """Without its digest, which takes a second for each gigabyte of the files that come with it.

    ONNX's own checker is not used: it rejects plugin ops and unsorted nodes, which TensorRT builds.
    """
    path = path.absolute()  # not resolved: external data lies beside a link, not beside its target
    original, places = _parse(path, whole=weights_home is not None)
    graph = original.graph
    if not checked:
        _check_size(graph, path)
        _check_dimensions(graph, path)
        _check_names(original, path)
        _check_functions(original, path)
    name_uniquely(
        [*graph.node, *(inner for node in graph.node for body in bodies_of(node) for inner in all_nodes(body))]
    )
    ordered = _checked_order(graph, path)
    source = weights_home / path.name if weights_home else path
    data_files = _check_tensors(graph, source)
    _point_into_the_file(graph, places, path)

    # Origins keep the file's order, which is how TensorRT's parser numbers nodes.
    origins = {node.name: (node.name,) for node in graph.node}

    weights = _large_weights(graph, has_data_files=bool(data_files))
    constants = {tensor.name for tensor in graph.initializer}
    small = [tensor for tensor in graph.initializer if tensor.name not in weights]
    inputs = [value for value in graph.input if value.name not in constants]
    light = graph_like(graph, name=graph.name or "main", node=ordered, initializer=small, input=inputs)
    if data_files:
        for tensor in filter(is_external, all_tensors(light)):
            inline(tensor, source)
        # Over 2 GiB, PyTorch names each attribute's tensor after its node, which would tell twins apart.
        for node in all_nodes(light):
            for attribute in (it for it in node.attribute if it.t.name and node.op_type != "Constant"):
                attribute.t.ClearField("name")
    model = Model(model_like(original, light), weights, source, "", origins, has_data_files=bool(data_files))
    return model, [path, *data_files]


def with_weights_of(source: Path, graph: Path) -> Model:
    """A graph that was made from the model in `source`, which has been loaded and checked before."""
    original, places = _parse(source)
    _point_into_the_file(original.graph, places, source)
    return Model(onnx.load(graph), _large_weights(original.graph), source, "", {})


def graph_digest(model: Model) -> str:
    """Of the nodes and their wiring, but not of the weights' values."""
    nodes = model.proto.graph.node
    kinds = ("Constant" if it.op_type == "Identity" and it.input[0].startswith(_LIFTED) else it.op_type for it in nodes)
    lines = (f"{node.name}|{kind}|{'|'.join(writes(node))}\n" for node, kind in zip(nodes, kinds, strict=True))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _read(path: Path, *, whole: bool) -> tuple[bytes, dict[int, range]]:
    size, name = path.stat().st_size, path.resolve().as_posix() + path.name
    if not whole and size >= _LARGE_BYTES and name.isprintable() and "\\" not in name:  # a tensor can hold that name
        with (
            contextlib.suppress(ValueError, OSError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        ):
            return without_raw_data(mapped, _LARGE_EXTERNAL_BYTES if size >= _LARGE_FILE_BYTES else _LARGE_BYTES)
    return path.read_bytes(), {}


def _point_into_the_file(graph: GraphProto, places: dict[int, range], path: Path) -> None:
    """The model's own file serves as external data, so that no process holds all the weights."""
    for number, where in places.items():
        if not is_external(tensor := graph.initializer[number]):
            place(tensor, path.name, where.start, len(where))
            if len(where) != tensor_bytes(tensor):
                inline(tensor, path)


def _parse(path: Path, *, whole: bool = False) -> tuple[ModelProto, dict[int, range]]:
    """Unless `whole`, the large initializers come without their data, and with where in the file it lies."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the .onnx file in it.")
    try:
        if path.stat().st_size >= _PROTOBUF_LIMIT:
            raise InputError(f"{path} is over 2 GiB, which no ONNX file can be. Export it with external data.")
        data, places = _read(path, whole=whole)
    except FileNotFoundError:
        raise InputError(f"The model {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}.") from None
    if not data:
        raise InputError(f"The model {path} is empty. Export or download it again.")
    for magic, (what, remedy) in _OTHER_FILES.items():
        if data[:64].lstrip(b"\xef\xbb\xbf \r\n").startswith(magic):
            raise InputError(f"{path} is not an ONNX model: it is {what}. {remedy}")
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        if re.search("depth|nesting", str(error), re.IGNORECASE):
            raise _too_deep(path) from None
        model.Clear()
    if model.graph.node and model.graph.output and model.opset_import:
        return model, places
    if model.HasField("graph") and model.opset_import:
        raise InputError(f"{path} has no {'outputs' if model.graph.node else 'nodes'}. Check the export.")
    if data.startswith(b"\x08"):  # the tag of ir_version, which every exporter writes first
        raise InputError(f"{path} starts like an ONNX model, but is truncated or damaged. Export or download it again.")
    raise InputError(f"{path} is not an ONNX model. {_EXPORT}")


def _check_size(graph: GraphProto, path: Path) -> None:
    graphs, nodes = [graph], 0
    for _ in range(_MOST_NESTING + 1):
        if (nodes := nodes + sum(len(it.node) for it in graphs)) > _MOST_NODES:
            raise InputError(f"{path} has over {_MOST_NODES:,} nodes. Export its loops as loops, not unrolled.")
        graphs = [body for it in graphs for node in it.node for body in bodies_of(node)]
    if graphs:
        raise _too_deep(path)


def _check_dimensions(graph: GraphProto, path: Path) -> None:
    """TensorRT does not read the shapes that a model declares for its other tensors."""
    shapes = [(it.name, [dim.dim_value for dim in it.type.tensor_type.shape.dim]) for it in graph.input]
    for name, dims in (*shapes, *((it.name, it.dims) for it in graph.initializer)):
        if (largest := max(dims, default=0)) > LARGEST_DIM:
            raise InputError(
                f"{path}: '{name}' has a dimension of {largest:,}, and TensorRT's largest is {LARGEST_DIM:,}. "
                "Export it again with that dimension smaller, or dynamic."
            )


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path} nests If and Loop over {_MOST_NESTING} deep. Flatten them, and export it again.")


def _check_names(model: ModelProto, path: Path) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes, and TensorRT's Python API cannot log it."""
    graphs = list(all_graphs(model.graph))
    values = [value for graph in graphs for value in (*graph.input, *graph.output)]
    names: list[str | bytes] = [dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim]
    names += [it.name for it in values] + [it.name for it in graphs]
    names += [tensor.name for graph in graphs for tensor in graph.initializer]
    for nodes in [it.node for it in graphs] + [it.node for it in model.functions]:
        for node in nodes:
            names += (node.name, node.op_type, node.domain, *node.input[:], *node.output[:])
    for name in names:
        if isinstance(name, bytes):
            shown = name[:80].decode(errors="backslashreplace")
            raise InputError(f"{path} has a name that is not UTF-8, as ONNX requires: '{shown}'. Rename it.")


def _check_functions(model: ModelProto, path: Path) -> None:
    try:
        if model.functions and expanded_size(model) > _MOST_NODES:
            raise InputError(
                f"{path} has over {_MOST_NODES:,} nodes once its functions are expanded. Export its loops as loops."
            )
    except graphlib.CycleError:
        raise InputError(f"{path} has a function that calls itself, which ONNX forbids. Export it again.") from None


def _checked_order(graph: GraphProto, path: Path) -> list[NodeProto]:
    def invalid(problem: str) -> InputError:
        return InputError(f"{path} is not a valid ONNX graph: {problem}. Export it again, or undo the last edit to it.")

    index = GraphIndex(graph.node)
    for name, count in Counter(name for node in index.nodes for name in writes(node)).items():
        if count > 1:
            raise invalid(f"{count} nodes write the tensor '{name}'")
    known = given_names(graph) | index.position.keys()
    for node, needs in zip(index.nodes, index.reads, strict=True):
        if missing := [name for name in needs if name not in known]:
            raise invalid(f"the node '{node.name}' reads '{missing[0]}', which nothing provides")
    for output in graph.output:
        if output.name not in known:
            raise invalid(f"nothing provides the output '{output.name}'")
    if len(ordered := index.running_order()) < len(index.nodes):
        placed = {node.name for node in ordered}
        stuck = next(node.name for node in index.nodes if node.name not in placed)
        raise invalid(f"the node '{stuck}' is in or after a cycle")
    return ordered


def _check_tensors(graph: GraphProto, path: Path) -> list[Path]:
    """The external data files, each known to hold what the model expects of it."""
    files: dict[Path, None] = {}
    known = set(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}
    for tensor in all_tensors(graph):
        if tensor.data_type not in known:
            raise InputError(f"{path}: the tensor '{tensor.name}' has an unknown type. Upgrade onnx, or export again.")
        if is_external(tensor):
            files[check_external(tensor, path).path] = None
    return list(files)


def _large_weights(graph: GraphProto, *, has_data_files: bool = True) -> dict[str, TensorProto]:
    """External ones in Constant nodes and in bodies are lifted out as well, and an Identity takes their place."""
    weights = {tensor.name: tensor for tensor in graph.initializer if _is_large(tensor)}

    if not has_data_files:
        return weights

    def lifted(tensor: TensorProto) -> str:
        name = f"{_LIFTED}{len(weights)}"
        weights[name] = copy_named(tensor, name)
        return name

    for node in list(all_nodes(graph)):
        if node.op_type == "Constant" and node.attribute and _is_large_and_external(node.attribute[0].t):
            node.op_type, node.input[:] = "Identity", [lifted(node.attribute[0].t)]
            node.ClearField("attribute")
        for body in bodies_of(node):
            for at in reversed([at for at, it in enumerate(body.initializer) if _is_large_and_external(it)]):
                name = lifted(body.initializer[at])
                body.node.insert(0, helper.make_node("Identity", [name], [body.initializer.pop(at).name], name))
    return weights


def _is_large_and_external(tensor: TensorProto) -> bool:
    return is_external(tensor) and _is_large(tensor)


def _is_large(tensor: TensorProto) -> bool:
    return tensor_bytes(tensor) >= (_LARGE_EXTERNAL_BYTES if is_external(tensor) else _LARGE_BYTES)
