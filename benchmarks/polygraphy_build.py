"""A plain Polygraphy build with no timing cache: the baseline on a GPU. It runs in the Python that has TensorRT.

python polygraphy_build.py MODEL.onnx OUT.engine OPTIONS_JSON     prints the seconds of parsing and building
"""

import json
import sys
import time

import tensorrt as trt
from polygraphy.backend.trt import (
    CreateConfig,
    Profile,
    engine_bytes_from_network,
    get_trt_logger,
    network_from_onnx_path,
)

model, engine, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
profile = Profile()
for name, shape in options.pop("shapes").items():
    profile.add(name, shape["min"], shape["opt"], shape["max"])
workspace = options.pop("workspace_bytes")
pools = {trt.MemoryPoolType.WORKSPACE: workspace} if workspace else None
started = trt.Builder(get_trt_logger())  # start-up is left out, as it is from buildprof's build times
began = time.monotonic()
plan = engine_bytes_from_network(
    network_from_onnx_path(model), CreateConfig(profiles=[profile], memory_pool_limits=pools, **options)
)
print(time.monotonic() - began)
with open(engine, "wb") as file:
    file.write(plan)
