"""Every option of onnxruntime's TensorRT provider, and its names in the environment and in Triton.

From the provider's source, its library in onnxruntime-gpu 1.32, and the source of Triton's onnxruntime backend.
"""

from __future__ import annotations

from ..arguments import by_flag

PROVIDER = "TensorrtExecutionProvider"
TIMING_CACHE_FILES = f"{PROVIDER}_cache_sm*.timing"
PRECISIONS = {"trt_fp16_enable": "fp16", "trt_bf16_enable": "bf16", "trt_int8_enable": "int8"}
SWITCHES = PRECISIONS | {"trt_sparsity_enable": "sparsity", "trt_weight_stripped_engine_enable": "strip_weights"}
NUMBERS = {"trt_builder_optimization_level": "optimization_level", "trt_auxiliary_streams": "max_aux_streams"}
SHAPES = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")
PREVIEW = "ALIASED_PLUGIN_IO_10_03"  # the only one that it takes

_IRRELEVANT = {
    "only affects how engines are kept": """
        engine_cache_enable engine_cache_path engine_cache_prefix engine_decryption_enable engine_decryption_lib_path
        dump_ep_context_model ep_context_file_path ep_context_embed_mode""",
    "only affects how the weights are handed over": """
        onnx_model_folder_path onnx_bytestream onnx_bytestream_size external_data_bytestream
        external_data_bytestream_size load_user_initializer""",
    "only affects inference": "context_memory_sharing_enable cuda_graph_enable",
    "only affects what is printed or exported": "dump_subgraphs detailed_build_log",
    "only affects how onnxruntime cuts a model that TensorRT cannot take whole": """
        max_partition_iterations min_subgraph_size force_sequential_engine_build""",
    "buildprof uses that timing cache if it exists already": "timing_cache_enable timing_cache_path",
    "buildprof takes only a timing cache that suits the GPU": "force_timing_cache",
}
IRRELEVANT = by_flag(_IRRELEVANT, "trt_")
IRRELEVANT |= dict.fromkeys(("has_user_compute_stream", "user_compute_stream"), "only affects inference")
UNSUPPORTED = {
    "trt_layer_norm_fp32_fallback": (
        "Export LayerNorm as one op (opset 17), or name its Pow and ReduceMean in --layer-precisions."
    ),
    "trt_build_heuristics_enable": "It has no effect since TensorRT 8.6: set trt_builder_optimization_level to 2.",
    "trt_op_types_to_exclude": "buildprof gives the whole model to TensorRT.",
}
# These mean something only together with others, so they are applied last.
DEPENDENT = {
    "trt_dla_enable": "builds for a DLA, with GPU fallback",
    "trt_dla_core": "the DLA's core",
    "trt_engine_hw_compatible": "hardware compatibility ampere_plus",
    "trt_int8_calibration_table_name": "the INT8 scales, in the engine cache's folder",
    "trt_int8_use_native_calibration_table": "whether those are TensorRT's own calibration cache",
}
_OTHERS = ("trt_max_workspace_size", "trt_tactic_sources", "trt_extra_plugin_lib_paths", "trt_preview_features")
KNOWN = frozenset((*SWITCHES, *NUMBERS, *SHAPES, *IRRELEVANT, *UNSUPPORTED, *DEPENDENT, *_OTHERS, "device_id"))
_OTHER_BOOLEANS = """
    int8_use_native_calibration_table engine_hw_compatible layer_norm_fp32_fallback dump_subgraphs detailed_build_log
    force_sequential_engine_build force_timing_cache dump_ep_context_model"""
BOOLEANS = {it for it in KNOWN if it.endswith("_enable") or it.removeprefix("trt_") in _OTHER_BOOLEANS.split()}

VARIABLE_PREFIX = "ORT_TENSORRT_"
_NAMED_OTHERWISE = {
    "CACHE_PATH": "trt_engine_cache_path",
    "CACHE_PREFIX": "trt_engine_cache_prefix",
    "GLOBAL_CACHE_PATH": "trt_timing_cache_path",
    "FORCE_TIMING_CACHE_ENABLE": "trt_force_timing_cache",
    "DETAILED_BUILD_LOG_ENABLE": "trt_detailed_build_log",
}
_NO_VARIABLE = ("ep_context_", "_bytestream", "hw_compatible", "preview_features", "load_user_initializer")
VARIABLES = {
    VARIABLE_PREFIX + name.removeprefix("trt_").upper(): name
    for name in sorted(KNOWN)
    if name.startswith("trt_")
    and (name not in _NAMED_OTHERWISE.values() or name == "trt_engine_cache_path")
    and not any(part in name for part in _NO_VARIABLE)
} | {VARIABLE_PREFIX + variable: name for variable, name in _NAMED_OTHERWISE.items()}

TRITON_PRECISION = "precision_mode"
TRITON_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
# Triton passes on a list of its own, and stops at any other name.
NOT_IN_TRITON = {
    *("device_id", *PRECISIONS, *TRITON_NAMES.values()),
    *("trt_weight_stripped_engine_enable", "trt_onnx_model_folder_path", "trt_engine_hw_compatible"),
    *("trt_op_types_to_exclude", "trt_preview_features", "trt_load_user_initializer"),
    *("trt_engine_decryption_enable", "trt_engine_decryption_lib_path"),
}
