"""A build script as users write them: it prints TensorRT's messages with no time, and never flushes.

python bare_build.py MODEL.onnx TIMES.json     TIMES.json gets the build's seconds, and the true time of each message

With a third argument, it builds once for each line of its input, and writes TIMES.json anew each time.
"""

import json
import os
import sys
import time

try:
    import tensorrt as trt
except ImportError:
    import tensorrt_rtx as trt

entries, printing = [], []


class Logger(trt.ILogger):
    def log(self, severity, message):
        entries.append((time.perf_counter(), "FEWIV"[int(severity)], message))
        print(message)
        printing.append(time.perf_counter() - entries[-1][0])


def build(builder, logger, path):
    rtx = trt.__name__ == "tensorrt_rtx"
    explicit_batch = int(not rtx and trt.__version__.startswith("8."))
    network, config = builder.create_network(explicit_batch), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(path):
        sys.exit(1)
    if rtx:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    elif hasattr(trt.BuilderFlag, "FP16"):
        config.set_flag(trt.BuilderFlag.FP16)
        config.set_tactic_sources(0)  # cuBLAS and cuDNN may be absent
    began = time.perf_counter()
    if builder.build_serialized_network(network, config) is None:
        sys.exit(1)
    return time.perf_counter() - began


if __name__ == "__main__":
    builder = trt.Builder(logger := Logger())
    for _ in sys.stdin if len(sys.argv) > 3 else [""]:
        seconds = build(builder, logger, sys.argv[1])
        times = {"tensorrt": f"{trt.__name__} {trt.__version__}", "seconds": seconds, "printing": sum(printing)}
        with open(f"{sys.argv[2]}.partial", "w") as file:
            json.dump({**times, "entries": entries}, file)
        os.replace(file.name, sys.argv[2])
        entries.clear()
        printing.clear()
