"""A double of TensorRT's builder and ONNX parser. A plan is a header and the ONNX file."""

import hashlib
import json
from dataclasses import dataclass

from support.gpu_doubles.tensorrt_runtime import MAGIC, Dims, Enum, State, fail

NetworkDefinitionCreationFlag = Enum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 0})
MemoryPoolType = Enum("MemoryPoolType", {"WORKSPACE": 0})
LayerType = Enum("LayerType", "DEQUANTIZE ELEMENTWISE")
BUILDER_FLAGS = {
    "10": Enum("BuilderFlag", "FP16 BF16 INT8 TF32 VERSION_COMPATIBLE"),
    "11": Enum("BuilderFlag", "TF32 VERSION_COMPATIBLE"),
}


def init_libnvinfer_plugins(logger, namespace):
    if not State.machine.initialised:
        raise State.machine.misuse("TensorRT is used before a driver was found, which crashes the real one")
    return True


@dataclass
class ITensor:
    name: str
    shape: Dims
    is_shape_tensor: bool


@dataclass
class ILayer:
    type: LayerType


class ITimingCache:
    """It lists the networks that have been timed."""

    def __init__(self, content):
        self._content = content

    def serialize(self):
        return memoryview(self._content)


class INetworkDefinition:
    _network = None
    _strongly_typed = False
    num_layers = property(lambda self: len(self._network.operators))
    num_inputs = property(lambda self: len(self._network.inputs))

    def get_layer(self, index):
        dequantizes = self._network.operators[index] == "DequantizeLinear"
        return ILayer(LayerType.DEQUANTIZE if dequantizes else LayerType.ELEMENTWISE)

    def get_input(self, index):
        name = self._network.inputs[index]
        return ITensor(name, Dims(self._network.shapes[name]), name in self._network.shape_tensors)


class ParserError:
    def __init__(self, text):
        self._text = text

    def desc(self):
        return self._text


class OnnxParser:
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        self._definition, self._errors = network, []

    def parse_from_file(self, model):
        import onnx
        from support.gpu_doubles.network import Network

        assert isinstance(model, str)
        try:
            self._definition._network = Network(onnx.load(model).SerializeToString())
        except Exception as error:
            self._errors.append(ParserError(f"Failed to parse the ONNX model: {error!r}"))
        return not self._errors

    def get_error(self, index):
        return self._errors[index]


class IOptimizationProfile:
    def __init__(self):
        self._shapes, self._values = {}, {}

    def set_shape(self, input, min, opt, max):
        self._shapes[input] = [list(min), list(opt), list(max)]

    def set_shape_input(self, input, min, opt, max):
        self._values[input] = [list(min), list(opt), list(max)]


class IBuilderConfig:
    __slots__ = ("_flags", "_profiles", "_timings", "_workspace", "builder_optimization_level")

    def __init__(self):
        self._flags, self._profiles, self._workspace, self.builder_optimization_level = {"TF32"}, [], None, 3

    def create_timing_cache(self, serialized_timing_cache):
        content = bytes(serialized_timing_cache) or b"timings"
        return ITimingCache(content) if content.startswith(b"timings") else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return True

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = pool_size

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return len(self._profiles) - 1


class Builder:
    def __init__(self, logger):
        State.machine.device()
        State.machine.note("builder")
        self._logger = logger

    def create_network(self, flags=0):
        assert flags in (0, 1)
        network = INetworkDefinition()
        network._strongly_typed = bool(flags) or not State.version.startswith("10.")
        return network

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        parsed = network._network
        values = parsed.shape_tensors & set(parsed.inputs)
        dynamic = {name for name in parsed.inputs if -1 in parsed.shapes[name]}
        for profile in config._profiles or [IOptimizationProfile()]:
            if not dynamic <= set(profile._shapes) or values != set(profile._values):
                return fail(self._logger, "Network has dynamic or shape inputs that a profile does not cover", None)
        if config._workspace == 0:
            return fail(self._logger, "Could not find any implementation: insufficient workspace", None)
        if network._strongly_typed and config._flags & {"FP16", "BF16", "INT8"}:
            return fail(self._logger, "A strongly typed network takes no precision flag", None)
        if not network._strongly_typed and "DequantizeLinear" in parsed.operators and "INT8" not in config._flags:
            return fail(self._logger, "Int8 precision has been set for a layer, but is not configured", None)
        if timings := getattr(config, "_timings", None):
            entry = hashlib.sha256(parsed.content).digest()
            State.machine.note("timings found" if entry in timings._content else "timings taken")
            timings._content += entry
        State.machine.note(f"build {'strongly' if network._strongly_typed else 'weakly'} typed")
        State.machine.note("build")
        State.machine.note(f"build {sorted(config._flags)} {config._workspace} {config.builder_optimization_level}")
        header = {
            "version": State.version,
            "capability": State.machine.shown[State.machine.device()].capability,
            "host_code": "VERSION_COMPATIBLE" in config._flags,
            "profiles": [profile._shapes | profile._values for profile in config._profiles],
            "size": len(parsed.content),
        }
        return memoryview(MAGIC + json.dumps(header).encode() + b"\n" + parsed.content)
