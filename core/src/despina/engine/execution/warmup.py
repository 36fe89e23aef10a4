"""The batches that a config's `model_warmup` describes."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from despina.base.datatypes import BFLOAT16, BY_CONFIG_NAME, Array, to_bfloat16
from despina.base.errors import ConfigError, InvalidArgument
from despina.base.records import Request
from despina.base.shapes import client_shape, convert, fits, model_shape
from despina.base.tensors import blank_array, bytes_array, from_raw, read_only
from despina.base.text import is_lfs_pointer
from despina.scheduling.scheduler import Scheduler

Config = Mapping[str, Any]


def warm_up_batches(config: Config, folder: Path, scheduler: Scheduler) -> list[tuple[str, list[Request]]]:
    """Each sample's name and batch, as often as it is to run. Requests are used once, so call this for each start."""
    batched = config["max_batch_size"] > 0
    declared = {entry["name"]: entry for entry in config["input"]}
    outputs = tuple(entry["name"] for entry in config["output"])
    batches = []
    for index, sample in enumerate(config["model_warmup"]):
        inputs = scheduler.warm_up_inputs()
        for name, entry in sample["inputs"].items():
            tensor = _sample(folder, entry, f"model_warmup[{index}].inputs[{name}]")
            known = declared.get(name)
            if batched and not (known and known.get("is_shape_tensor")):
                tensor = tensor[np.newaxis]
            if known is not None and fits(tensor.shape, pattern := client_shape(known, batched)):
                tensor = tensor.reshape(convert(tensor.shape, pattern, model_shape(known, batched)))
            inputs[name] = read_only(tensor)
        if not sample["batch_size"]:
            continue
        for _ in range(max(1, sample["count"])):
            batch = [Request(config["name"], "", dict(inputs)) for _ in range(sample["batch_size"] if batched else 1)]
            for request in batch:
                request.outputs = outputs
            batches.append((sample["name"], batch))
    return batches


def _sample(folder: Path, entry: Config, field: str) -> Array:
    dtype, shape = BY_CONFIG_NAME[entry["data_type"]].dtype, tuple(entry["dims"])
    if entry.get("input_data_file"):
        return read_tensor(folder / "warmup" / entry["input_data_file"], entry, f"{field}.input_data_file")
    if not entry.get("random_data"):
        return blank_array(shape, dtype)
    random = np.random.default_rng(0)
    if dtype.hasobject:
        return bytes_array([b"%d" % number for number in random.integers(1000, size=math.prod(shape))], shape)
    if dtype.kind in "iub":
        # Integers are usually indices or masks, and random bits would be out of range.
        return np.asarray(random.integers(2, size=shape)).astype(dtype)
    return to_bfloat16(random.random(shape)) if dtype == BFLOAT16 else np.asarray(random.random(shape)).astype(dtype)


def read_tensor(path: Path, entry: Config, field: str) -> Array:
    """The raw tensor in a file, with the `data_type` and `dims` of `entry`. A fault is reported at `field`."""
    dtype = BY_CONFIG_NAME[entry["data_type"]].dtype
    if is_lfs_pointer(path):
        raise ConfigError(f"{path} is a Git LFS pointer, not the tensor; run `git lfs pull`", field)
    try:
        raw = path.read_bytes()
        # Triton uses as much of a longer file as it needs.
        return from_raw(
            raw if dtype.hasobject else raw[: math.prod(entry["dims"]) * dtype.itemsize], dtype, entry["dims"]
        )
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", field) from None
    except InvalidArgument as error:
        raise ConfigError(f"{path} does not hold the raw tensor that the config describes: {error}", field) from None
