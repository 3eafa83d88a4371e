"""Every flag of trtexec, and the versions that take it. From samples/common/sampleOptions.cpp of each release."""

from __future__ import annotations

from ..arguments import by_flag
from ..versions import ELEVEN, NEVER, OLDEST, Version

SWITCHES = {
    "--fp16": "fp16",
    "--bf16": "bf16",
    "--int8": "int8",
    "--fp8": "fp8",
    "--int4": "int4",
    "--stronglyTyped": "strongly_typed",
    "--refit": "refit",
    "--stripWeights": "strip_weights",
    "--versionCompatible": "version_compatible",
    "--allowGPUFallback": "gpu_fallback",
    "--buildDLAStandalone": "dla_standalone",
}
NUMBERS = {  # -1 leaves the builder's default
    "--builderOptimizationLevel": "optimization_level",
    "--avgTiming": "timing_iterations",
    "--maxTactics": "max_tactics",
    "--maxAuxStreams": "max_aux_streams",
    "--tilingOptimizationLevel": "tiling_level",
    "--l2LimitForTiling": "tiling_l2_bytes",
    "--useDLACore": "dla_core",
}
TEXTS = {"--calib": "calibration_cache", "--timingCacheFile": "timing_cache", "--setBuildRoute": "build_route"}
CHOICES: dict[str, tuple[str, dict[str, object]]] = {
    "--precisionConstraints": ("precision_constraints", {"none": "none", "prefer": "prefer", "obey": "obey"}),
    "--sparsity": ("sparsity", {"disable": False, "enable": True, "force": True}),
    "--profilingVerbosity": (
        "profiling_verbosity",
        {it: it for it in ("none", "layer_names_only", "detailed")}
        | {"default": "layer_names_only", "verbose": "detailed"},
    ),
    "--hardwareCompatibilityLevel": (
        "hardware_compatibility",
        {"none": None, "ampere+": "ampere_plus", "sameComputeCapability": "same_compute_capability"},
    ),
    "--runtimePlatform": ("runtime_platform", {"SameAsBuild": None, "WindowsAMD64": "windows_amd64"}),
}
RULES = {
    "--layerPrecisions": "layer_precisions",
    "--layerOutputTypes": "layer_output_types",
    "--layerDeviceTypes": "layer_devices",
}
FORMATS = {"--inputIOFormats": "input_formats", "--outputIOFormats": "output_formats"}
BUILDER_FLAGS = {
    "--directIO": "DIRECT_IO",
    "--excludeLeanRuntime": "EXCLUDE_LEAN_RUNTIME",
    "--noBuilderCache": "DISABLE_TIMING_CACHE",
    "--noCompilationCache": "DISABLE_COMPILATION_CACHE",
    "--errorOnTimingCacheMiss": "ERROR_ON_TIMING_CACHE_MISS",
    "--allowWeightStreaming": "WEIGHT_STREAMING",
    "--monitorMemory": "MONITOR_MEMORY",
    "--distributiveIndependence": "DISTRIBUTIVE_INDEPENDENCE",
    "--restricted": "SAFETY_SCOPE",
}
SYNONYMS = {
    "--vc": "--versionCompatible",
    "--weightless": "--stripWeights",
    "--nvtxMode": "--profilingVerbosity",
    "--plugins": "--staticPlugins",
    "--dynamicPlugins": "--staticPlugins",
}
SHAPES = ("--minShapes", "--optShapes", "--maxShapes")
POOLS = {
    "workspace": "WORKSPACE",
    "dlaSRAM": "DLA_MANAGED_SRAM",
    "dlaLocalDRAM": "DLA_LOCAL_DRAM",
    "dlaGlobalDRAM": "DLA_GLOBAL_DRAM",
    "tacticSharedMem": "TACTIC_SHARED_MEMORY",
}
PREVIEWS = {
    "fasterDynamicShapes0805": "FASTER_DYNAMIC_SHAPES_0805",
    "disableExternalTacticSourcesForCore0805": "DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805",
    "profileSharing0806": "PROFILE_SHARING_0806",
    "aliasedPluginIO1003": "ALIASED_PLUGIN_IO_10_03",
    "runtimeActivationResize": "RUNTIME_ACTIVATION_RESIZE_10_10",
    "multiDeviceRuntime": "MULTIDEVICE_RUNTIME_10_16",
}
DEFAULT_AVG_TIMING = 8

IRRELEVANT = by_flag(
    {
        "only affects the test run": """
            streams infStreams duration warmUp sleepTime idleTime exposeDMA noDataTransfers includeDataTransfers
            useManagedMemory useSpinWait noSpinWait noCudaGraph separateProfileRun timeDeserialize timeRefit batch
            persistentCacheRatio loadInputs allocationStrategy weightStreamingBudget saveDebugTensors refitFromOnnx
            saveAllDebugTensors loadRefOutputs refPair accuracyAlgorithm accuracyThreshold atol rtol useRuntime
            leanDLLPath asyncFileReader tempdir tempfileControls runtimeCacheFile rtxCudaGraphStrategy
            specializeStrategyDS""",
        "only affects what is printed or exported": """
            verbose avgRuns percentile dumpRefit dumpOutput dumpRawBindingsToFile dumpProfile dumpLayerInfo
            dumpOptimizationProfile exportTimes exportOutput exportProfile exportLayerInfo getPlanVersionOnly help
            helpBuildRoute reportCapabilityDLA""",
        "only skips the test run": "skipInference buildOnly",
        "threads for the test run, not for the builder": "threads",
        "has no effect on an ONNX model": "explicitBatch explicitPrecision maxBatch",
        "only matters while calibrating, which a cache skips": """
            calibProfile minShapesCalib optShapesCalib maxShapesCalib""",
        "no longer has an effect": "minTiming",
    }
) | {"-v": "only affects what is printed or exported", "-h": "only affects what is printed or exported"}
UNSUPPORTED = by_flag(
    {
        "Use --builderOptimizationLevel=2, which replaced it.": "heuristic",
        "buildprof keeps the ONNX parser's defaults, so check the result with trtexec itself.": """
            ni nativeInstanceNorm pi pluginInstanceNorm uint8AsymmetricQuantizationDLA adjustForDLA
            enablePluginOverride decomposableAttentions""",
        "Load the plugin libraries beside the engine, or make the final build with trtexec.": """
            setPluginsToSerialize ignoreParsedPluginLibs""",
        "To see a tensor, make it an output of the model.": "markDebug markUnfusedTensorsAsDebugTensors",
        "Safety builds need DRIVE OS's own builder: make the final build with its trtexec.": """
            consistency dumpKernelText remoteAutoTuningConfig safetyPlugins cpuOnly""",
        "The tuner builds once for each route, which multiplies the time. Give one route, as --setBuildRoute.": """
            tuneBuildRoutes tuneBuildRouteFile tuningSearch tuningTimeOut
            tuningCacheFile tuningResultFile saveAllEngines continue dryRun""",
    }
)
OTHER_MODEL_FORMATS = ("--uff", "--uffInput", "--uffNHWC", "--model", "--deploy", "--output")

_ADDED: dict[Version, str] = {
    (9, 0): """bf16 calibProfile dumpOptimizationProfile errorOnTimingCacheMiss getPlanVersionOnly noCompilationCache
        profile stronglyTyped useProfile""",
    (9, 2): "weightless",
    (10, 0): """allocationStrategy allowWeightStreaming markDebug pi pluginInstanceNorm saveDebugTensors stripWeights
        weightStreamingBudget""",
    (10, 1): "int4 stripAllWeights",
    (10, 2): "runtimePlatform",
    (10, 4): "maxTactics",
    (10, 6): "monitorMemory",
    (10, 7): "asyncFileReader",
    (10, 8): "l2LimitForTiling tilingOptimizationLevel",
    (10, 11): "uint8AsymmetricQuantizationDLA",
    (10, 12): "distributiveIndependence markUnfusedTensorsAsDebugTensors saveAllDebugTensors",
    (10, 13): "dumpKernelText remoteAutoTuningConfig safetyPlugins",
    (10, 14): "decomposableAttentions refitFromOnnx",
    (10, 15): "cpuOnly enablePluginOverride",
    (10, 16): "adjustForDLA reportCapabilityDLA",
    ELEVEN: "includeDataTransfers noCudaGraph noSpinWait",
    (11, 1): """accuracyAlgorithm accuracyThreshold atol continue dryRun helpBuildRoute loadRefOutputs refPair rtol
        saveAllEngines setBuildRoute tuneBuildRouteFile tuneBuildRoutes tuningCacheFile tuningResultFile tuningSearch
        tuningTimeOut""",
}
_DROPPED: dict[Version, str] = {
    (9, 0): "batch deploy maxBatch model output uff uffInput uffNHWC",
    (10, 0): "buildOnly explicitBatch explicitPrecision heuristic minTiming nativeInstanceNorm ni nvtxMode workspace",
    ELEVEN: """best bf16 calib calibProfile fp16 fp8 int4 int8 layerOutputTypes layerPrecisions maxShapesCalib
        minShapesCalib optShapesCalib precisionConstraints restricted weightless""",
}
_PAUSED: dict[str, tuple[Version, Version]] = {"--consistency": ((10, 4), (10, 13))}  # dropped, and brought back
_ADDED_IN, _DROPPED_IN = by_flag(_ADDED), by_flag(_DROPPED)


def lifetime(flag: str) -> tuple[Version, Version]:
    """The first version that takes the flag, and the first that no longer does."""
    return _ADDED_IN.get(flag, OLDEST), _DROPPED_IN.get(flag, NEVER)


def takes(version: Version, flag: str) -> bool:
    added, dropped = lifetime(flag)
    paused, resumed = _PAUSED.get(flag, (NEVER, NEVER))
    return added <= version < dropped and not paused <= version < resumed
