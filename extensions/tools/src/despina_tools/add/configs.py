"""Writes a config for people to read."""

import argparse
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from despina.backend import numpy_dtype
from despina.plugins.errors import Error, quote
from despina.plugins.tensors import BY_NAME, NAME_OF

Entry = Mapping[str, Any]

LABELS = "labels.txt"


def tensor_flag(text: str) -> Entry:
    match = re.fullmatch(r"(.+):(\w+):((?:-1|\d{1,9})(?:,(?:-1|\d{1,9}))*)", text, re.ASCII)
    try:
        if match is not None:
            datatype = BY_NAME[NAME_OF[numpy_dtype(match[2].upper().replace("STRING", "BYTES"))]]
            return {"name": match[1], "data_type": datatype.config_name, "dims": list(map(int, match[3].split(",")))}
    except Error as error:
        raise argparse.ArgumentTypeError(error.message) from None
    raise argparse.ArgumentTypeError(f"{quote(text)} is not NAME:TYPE:DIMS, such as pixels:FP32:3,224,224")


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


def _dims(sizes: Sequence[int]) -> str:
    return f"[ {', '.join(map(str, sizes))} ]"


def _tensor(side: str, entry: Entry) -> str:
    fields = [f"name: {_text(entry['name'])}", f"data_type: {entry['data_type']}", f"dims: {_dims(entry['dims'])}"]
    if "reshape" in entry:
        shape = entry["reshape"]["shape"]
        fields.append(f"reshape {{ shape: {_dims(shape)} }}" if shape else "reshape { }")
    if entry.get("optional"):
        fields.append("optional: true")
    if entry.get("label_filename"):
        fields.append(f"label_filename: {_text(LABELS)}")
    return f"{side} {{ {' '.join(fields)} }}"


def config_text(config: Mapping[str, Any], *, warm_up: bool = False) -> str:
    """The fields that say what the model is. Defaults, which depend on the machine, are left out."""
    return "\n".join(_lines(config, warm_up)).strip() + "\n"


def _lines(config: Mapping[str, Any], warm_up: bool) -> Iterator[str]:
    if config.get("backend"):
        yield f"backend: {_text(config['backend'])}"
    if config.get("max_batch_size"):
        yield "\n# The most rows in a request or a batch. The dims below leave that dimension out."
        yield f"max_batch_size: {config['max_batch_size']}"
    if "dynamic_batching" in config:
        yield "# Requests that arrive while the model is busy run together."
        yield "dynamic_batching { }"
    elif config.get("max_batch_size", 0) > 1:
        yield "# Requests run one by one. Add dynamic_batching only if no row's answer depends on another row."
    yield ""
    yield from (_tensor(side, entry) for side in ("input", "output") for entry in config.get(side, ()))
    if config.get("model_transaction_policy", {}).get("decoupled"):
        yield "\nmodel_transaction_policy { decoupled: true }"
    if warm_up:
        yield "\n# Runs once at each load, so that the first real request is as fast as the rest."
        yield 'model_warmup {\n  name: "zeros"\n  batch_size: 1'
        for entry in config["input"]:
            sample = f"data_type: {entry['data_type']} dims: {_dims([abs(size) for size in entry['dims']])}"
            yield f"  inputs {{ key: {_text(entry['name'])} value {{ {sample} zero_data: true }} }}"
        yield "}"
