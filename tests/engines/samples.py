"""A small network, the layer list that TensorRT would give for it, and plans."""

import functools
import struct

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support import parse

CLASSIC_PLAN = struct.pack("<4sIQQ4B4x4s", b"ftrt", 0, 2, 256, 8, 6, 1, 6, b"NGNE").ljust(256, b"\xe9")


def with_weights(text, **weights):
    """Each weight is an array, or the shape of a float32 one."""
    model = parse(text)
    for name, weight in weights.items():
        array = np.ones(weight, np.float32) if isinstance(weight, tuple) else weight
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def convnet():
    return with_weights(
        """g (float[N,3,8,8] image) => (float[N,10] scores) {
            [conv] a = Conv<pads=[1,1,1,1]>(image, kernel)
            [bn] b = BatchNormalization(a, gamma, beta, mean, variance)
            [relu] c = Relu(b)
            [pool] d = GlobalAveragePool(c)
            [flatten] e = Flatten(d)
            [fc] scores = Gemm<transB=1>(e, fc_weight, fc_bias)
        }""",
        kernel=(16, 3, 3, 3),
        **dict.fromkeys(("gamma", "beta", "mean", "variance"), (16,)),
        fc_weight=(10, 16),
        fc_bias=(10,),
    )


def layer(name, kind="CaskConvolution", *, dtype="Half", nodes=(), **counts):
    weights = {key: {"Type": dtype, "Count": count} for key, count in counts.items()}
    metadata = "\x1e".join(f"[ONNX Layer: {node}]" for node in nodes)
    return {"Name": name, "LayerType": kind, "Inputs": [], "Outputs": [], **weights, "Metadata": metadata}


def tensor(name, dims, form="Row major linear FP32"):
    return {"Name": name, "Location": "Device", "Dimensions": dims, "Format/Datatype": form}


def convnet_layers():
    layers = [
        layer("Reformatting CopyNode for Input Tensor 0 to conv + bn + relu", "Reformat"),
        layer("conv + bn + relu", nodes=("conv", "bn", "relu"), Weights=432, Bias=16),
        layer("pool", "CaskPooling"),
        layer("fc", "CaskGemmConvolution", Weights=160, Bias=10),
        layer("reshape_after_fc", "NoOp"),
    ]
    layers[0]["Inputs"], layers[-1]["Outputs"] = [tensor("image", [-1, 3, 8, 8])], [tensor("scores", [-1, 10])]
    return {"Layers": layers, "Bindings": ["image", "scores"]}


def parsed_by_rtx(model):
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(onnx.ModelProto.SerializeToString(model))
    return trt, builder, network, (logger, parser)


@functools.cache
def rtx_plan():
    trt, builder, network, _alive = parsed_by_rtx(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }"))
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    return bytes(builder.build_serialized_network(network, config)), trt.__version__
