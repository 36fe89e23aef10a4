"""Builds a plan from an ONNX file. The options have the names that ONNX Runtime's `tensorrt` accelerator uses."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from despina.backend import ConfigError, Context, Error, suggest
from despina_tensorrt.engine import Range, Shape
from despina_tensorrt.library import library
from despina_tensorrt.network import Input, Network

_FIELD = "optimization.execution_accelerators"
_PROFILE_KEYS = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")
_KEYS = ("precision_mode", "max_workspace_size_bytes", "trt_builder_optimization_level", *_PROFILE_KEYS)


def accelerators(context: Context) -> list[dict[str, Any]]:
    section = context.config.get("optimization", {}).get("execution_accelerators", {})
    return [*section.get("gpu_execution_accelerator", ()), *section.get("cpu_execution_accelerator", ())]


class Recipe:
    """All that decides the plan that is built from a file, apart from the file itself."""

    def __init__(self, context: Context, file: Path, inputs: Mapping[str, Input] | None) -> None:
        """`inputs` are the file's, if an earlier load has noted them. Then only a build parses it."""
        self._context = context
        self._file = file
        self._library = library()
        self._options = _read_options(context)
        self._precision = self._choose_precision()
        self._workspace = self._number("max_workspace_size_bytes")
        self._level = self._number("trt_builder_optimization_level")
        self.inputs = self._network.inputs if inputs is None else inputs
        self._profiles = self._choose_profiles()
        self.key = repr((self._precision, self._workspace, self._level, self._profiles))

    @functools.cached_property
    def _network(self) -> Network:
        return Network(self._file, self._precision)

    def build(self, timings: bytes) -> tuple[Any, Any]:
        """The plan, and the builder's timing cache. `timings` is that of earlier builds, or empty."""
        trt, network = self._library.trt, self._network
        config = network.builder.create_builder_config()
        timing_cache = config.create_timing_cache(timings)
        if timing_cache is None or not config.set_timing_cache(timing_cache, False):
            self._context.logger.info("TensorRT's timing cache is started afresh: %s", self._library.reason())
            timing_cache = config.create_timing_cache(b"")
            config.set_timing_cache(timing_cache, False)
        if self._precision == "FP32":
            config.clear_flag(trt.BuilderFlag.TF32)
        if not network.strongly_typed:
            config.set_flag(getattr(trt.BuilderFlag, self._precision))
            if network.quantized:
                config.set_flag(trt.BuilderFlag.INT8)
        if self._workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self._workspace)
        if self._level is not None:
            config.builder_optimization_level = self._level
        for ranges in filter(None, self._profiles):
            profile = network.builder.create_optimization_profile()
            for name, limits in ranges.items():
                setter = profile.set_shape_input if self.inputs[name].is_shape_tensor else profile.set_shape
                setter(name, limits.least, limits.best, limits.most)
            if config.add_optimization_profile(profile) < 0:
                raise ConfigError(f"TensorRT refuses the profile shapes: {self._library.reason()}", _FIELD)
        plan = network.builder.build_serialized_network(network.native, config)
        if plan is None:
            raise Error(f"TensorRT could not build an engine from {self._file}: {self._library.reason()}")
        return plan, timing_cache.serialize()

    def _choose_precision(self) -> str:
        precision = self._options.get("precision_mode", "").upper()
        if precision not in ("", "FP32", "FP16", "BF16"):
            message = f"precision_mode is '{precision}' but must be FP32, FP16 or BF16; for INT8, quantize the model"
            raise ConfigError(message, _FIELD)
        if precision == "BF16" and self._library.release >= (11,):
            raise ConfigError(
                f"TensorRT {self._library.version} computes in the types that the ONNX file has; "
                "convert the model to BF16, as with ModelOpt's AutoCast, and remove precision_mode",
                _FIELD,
            )
        return precision

    def _number(self, key: str) -> int | None:
        text = self._options.get(key)
        if text is not None and not text.isdecimal():
            raise ConfigError(f"{key} is '{text}' but must be a whole number", _FIELD)
        return None if text is None else int(text)

    def _choose_profiles(self) -> list[dict[str, Range]]:
        least, best, most = (self._shapes(key) for key in _PROFILE_KEYS)
        counts = {len(shapes.get(name, ())) for shapes in (least, best, most) for name in {*least, *best, *most}}
        if len(counts) > 1:
            raise ConfigError(f"{', '.join(_PROFILE_KEYS)} must name the same inputs equally often", _FIELD)
        return [
            {
                name: self._checked(name, Range(least[name][index], best[name][index], most[name][index]))
                if name in least
                else self._default_range(name)
                for name, tensor in self.inputs.items()
                if name in least or tensor.is_shape_tensor or -1 in tuple(tensor.shape)
            }
            for index in range(max(counts, default=1))
        ]

    def _shapes(self, key: str) -> dict[str, list[Shape]]:
        """`a:1x3,b:1x8`, where a name that comes again starts the next profile."""
        shapes: dict[str, list[Shape]] = {}
        for item in filter(None, map(str.strip, self._options.get(key, "").split(","))):
            name, _, sizes = item.rpartition(":")
            if not name or not re.fullmatch(r"\d+(x\d+)*", sizes):
                raise ConfigError(f"{key} has '{item}' where it needs a name and a shape, as in 'ids:1x128'", _FIELD)
            if name not in self.inputs:
                raise ConfigError(f"{key} names '{name}', which is not an input{suggest(name, self.inputs)}", _FIELD)
            shapes.setdefault(name, []).append(tuple(map(int, sizes.split("x"))))
        return shapes

    def _checked(self, name: str, limits: Range) -> Range:
        tensor = self.inputs[name]
        shape = tuple(tensor.shape)
        pattern = (-1,) * (shape[0] if shape else 1) if tensor.is_shape_tensor else shape
        columns = (limits.least, limits.best, limits.most)
        if any(len(column) != len(pattern) for column in columns) or not all(
            least <= best <= most and (fixed == -1 or least == most == fixed)
            for fixed, least, best, most in zip(pattern, *columns, strict=True)
        ):
            message = f"the profile shapes of input '{name}' must fit {list(pattern)} and have min <= opt <= max"
            raise ConfigError(message, _FIELD)
        return limits

    def _default_range(self, name: str) -> Range:
        """From one row to a full batch, where the file or the config fixes every other dimension."""
        config, tensor = self._context.config, self.inputs[name]
        shape = list(tensor.shape)
        entry: Any = next((entry for entry in config["input"] if entry["name"] == name), {"dims": []})
        dims = entry["reshape"]["shape"] if "reshape" in entry else entry["dims"]
        if len(shape) - len(dims) in (0, 1):
            for axis, size in enumerate(dims, len(shape) - len(dims)):
                shape[axis] = size if shape[axis] == -1 else shape[axis]
        # With no batching, `dims` spell out the first dimension, and it has the default range all the same.
        has_rows = (len(dims) < len(shape) or not config["max_batch_size"]) and not entry.get("allow_ragged_batch")
        if tensor.is_shape_tensor or -1 in shape[has_rows:]:
            raise ConfigError(
                f"input '{name}' has sizes that vary, and TensorRT must know how far: give {', '.join(_PROFILE_KEYS)} "
                "as parameters of a gpu_execution_accelerator named 'tensorrt'",
                _FIELD,
            )
        if shape[0] != -1:
            return Range(tuple(shape), tuple(shape), tuple(shape))
        default = self._context.settings.get("default-max-batch-size", "4")
        rows = config["max_batch_size"] or (int(default) if default.isdecimal() else 0) or 1
        return Range((1, *shape[1:]), (rows, *shape[1:]), (rows, *shape[1:]))


def _read_options(context: Context) -> dict[str, str]:
    options: dict[str, str] = {}
    for accelerator in accelerators(context):
        if accelerator["name"] != "tensorrt":
            context.logger.warning("accelerator '%s' has no effect on the tensorrt backend", accelerator["name"])
            continue
        for key, value in accelerator["parameters"].items():
            if key not in _KEYS:
                hint = suggest(key, _KEYS) or f"; it takes {', '.join(_KEYS)}"
                raise ConfigError(f"the tensorrt backend has no build option '{key}'{hint}", _FIELD)
            options[key] = value.strip()
    return options
