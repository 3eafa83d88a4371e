"""Every flag of `polygraphy convert` and `polygraphy run`, as of Polygraphy 0.53."""

from __future__ import annotations

from ..arguments import by_flag

SWITCHES = {
    "--tf32": "tf32",
    "--fp16": "fp16",
    "--bf16": "bf16",
    "--int8": "int8",
    "--fp8": "fp8",
    "--strongly-typed": "strongly_typed",
    "--sparse-weights": "sparsity",
    "--refittable": "refit",
    "--strip-plan": "strip_weights",
    "--version-compatible": "version_compatible",
    "--allow-gpu-fallback": "gpu_fallback",
}
NUMBERS = {"--builder-optimization-level": "optimization_level", "--max-aux-streams": "max_aux_streams"}
CHOICES: dict[str, tuple[str, dict[str, object]]] = {
    "--precision-constraints": ("precision_constraints", {"none": "none", "prefer": "prefer", "obey": "obey"}),
    "--profiling-verbosity": ("profiling_verbosity", {it: it for it in ("none", "layer_names_only", "detailed")}),
    "--hardware-compatibility-level": (
        "hardware_compatibility",
        {"none": None, "ampere_plus": "ampere_plus", "same_compute_capability": "same_compute_capability"},
    ),
    "--runtime-platform": ("runtime_platform", {"same_as_build": None, "windows_amd64": "windows_amd64"}),
    "--tiling-optimization-level": ("tiling_level", {"none": 0, "fast": 1, "moderate": 2, "full": 3}),
    "--engine-capability": ("dla_standalone", {"standard": False, "dla_standalone": True}),
}
BUILDER_FLAGS = {
    "--direct-io": "DIRECT_IO",
    "--exclude-lean-runtime": "EXCLUDE_LEAN_RUNTIME",
    "--disable-compilation-cache": "DISABLE_COMPILATION_CACHE",
    "--error-on-timing-cache-miss": "ERROR_ON_TIMING_CACHE_MISS",
    "--weight-streaming": "WEIGHT_STREAMING",
    "--trt-safety-restricted": "SAFETY_SCOPE",
}
SHAPES = ("--trt-min-shapes", "--trt-opt-shapes", "--trt-max-shapes")
TYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}  # the others are spelled alike
SYNONYMS = {
    "-o": "--output",
    "--save-engine": "--output",
    "--inputs": "--input-shapes",
    "--iters": "--iterations",
    "--memory-pool-limit": "--pool-limit",
    "--tensor-datatypes": "--tensor-dtypes",
    "--all-tensor-datatypes": "--all-tensor-dtypes",
}

# After a name, = means one value, ? at most one, and + any number.
_READ = """
    output= input-shapes+ iterations= pool-limit+ tensor-dtypes+ all-tensor-dtypes= tensor-formats+ all-tensor-formats+
    trt-min-shapes+ trt-opt-shapes+ trt-max-shapes+ calibration-cache= load-timing-cache= save-timing-cache=
    tactic-sources+ preview-features+ plugins+ layer-precisions+ use-dla model-type= convert-to= trt use-gpu
    compute-capabilities+ workspace= timing-cache= obey-precision-constraints strict-types"""
_IRRELEVANT = {
    "only affects what is printed or exported": """
        help verbose quiet verbosity+ silent log-format+ log-file= gen= gen-script= save-onnx= save-external-data?
        external-data-path? external-data-size-threshold= no-save-all-tensors-to-one-file""",
    "only affects input data, for the test run or for calibrating": """
        seed= val-range+ int-min= int-max= float-min= float-max= data-loader-backend-module= load-inputs+
        load-input-data+ data-loader-script= save-inputs= save-input-data= save-input-blob?""",
    "only matters while calibrating, which a cache skips": """
        calib-base-cls= calibration-base-class= quantile= regression-cutoff=""",
    "only affects the test run": """
        load-runtime= dla-workspace-allocation-strategy= optimization-profile= allocation-strategy= warm-up=
        weight-streaming-budget= use-subprocess sequential-runners""",
    "only affects how outputs are compared": """
        save-outputs= save-results= postprocess+ postprocess-func+ postprocess-func-script= no-shape-check validate
        fail-fast check-average compare+ compare-func+ compare-func-script= load-outputs+ load-results+
        save-accuracy-results= rtol+ rel-tol+ atol+ abs-tol+ check-error-stat+ infinities-compare-equal save-heatmaps=
        show-heatmaps save-error-metrics-plot= show-error-metrics-plot error-quantile+ index-tolerance+ l2-threshold+
        l2-tolerance+ cosine-similarity-threshold+ psnr-threshold+ psnr-tolerance+ snr-threshold+ snr-tolerance+
        lpips-threshold+ lpips-tolerance+""",
    "is for another backend": """
        onnxrt pluginref providers+ execution-providers+ graph-optimization-level= tf tftrt use-tftrt ckpt= tf-outputs+
        freeze-graph opset= minimum-segment-size= dynamic-op save-pb= save-tensorboard= gpu-memory-fraction=
        allow-growth xla save-timeline=""",
    "only annotates the model with shapes": "shape-inference do-shape-inference no-onnxruntime-shape-inference",
}
_UNSUPPORTED = {
    "buildprof runs no script. Give the script's settings as flags.": """
        trt-config-script= trt-config-postprocess-script= trt-cpps= trt-network-postprocess-script+ trt-npps+""",
    "Extra outputs stop layers from fusing. To build with them, make them outputs of the model.": """
        trt-outputs+ trt-exclude-outputs+ trt-outputs-by-type+ onnx-outputs+ onnx-exclude-outputs+
        onnx-outputs-by-type+ mark-debug+ mark-unfused-tensors-as-debug-tensors""",
    "Convert the model first (polygraphy convert --fp-to-fp16 -o new.onnx), and build that.": "fp-to-fp16",
    "Keep the weight files where the model says that they are.": """
        external-data-dir= load-external-data= ext= ignore-external-data""",
    "A timing cache (--load-timing-cache, --save-timing-cache) repeats the choice of tactics.": """
        save-tactics= save-tactic-replay= load-tactics= load-tactic-replay=""",
    "buildprof keeps TensorRT's default for it, so check the result with Polygraphy itself.": """
        quantization-flags+ decomposable-attentions onnx-flags+ plugin-instancenorm
        enable-uint8-asymmetric-quantization-dla""",
}
IRRELEVANT, UNSUPPORTED = by_flag(_IRRELEVANT), by_flag(_UNSUPPORTED)
ARITY = {
    **dict.fromkeys((*SWITCHES, *BUILDER_FLAGS), ""),
    **dict.fromkeys((*NUMBERS, *CHOICES), "="),
    **{
        f"--{name.rstrip('=?+')}": name[-1] if name[-1] in "=?+" else ""
        for names in (_READ, *_IRRELEVANT.values(), *_UNSUPPORTED.values())
        for name in names.split()
    },
}
ARITY |= {synonym: ARITY[flag] for synonym, flag in SYNONYMS.items()}
