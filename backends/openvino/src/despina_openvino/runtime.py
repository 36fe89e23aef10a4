"""Imports OpenVINO, reads its exceptions, and adds outputs to its models."""

import os
import re
from typing import Any

# Importing the package sends an event, and it ignores DO_NOT_TRACK.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import openvino as ov

__all__ = ["blames_input", "expose", "ov", "plain"]

_SOURCE = re.compile(
    r"(Exception from|Check '.*?' failed at) \S+:\d+:?|(?<=While validating node) '.*?' with friendly_name"
)
_INPUT_FAULT = re.compile(r"shape|dimension|out of (range|bounds?)|\b(dims|indices)\b|bag index", re.IGNORECASE)
_MACHINE_FAULT = re.compile(r"allocate|bad_alloc|out of memory|CL_OUT_OF", re.IGNORECASE)


def plain(error: Exception) -> str:
    """The message without the C++ files that it passed through."""
    return " ".join(_SOURCE.sub("", str(error)).split())[:1000]


def blames_input(error: Exception) -> bool:
    text = plain(error)
    return _INPUT_FAULT.search(text) is not None and _MACHINE_FAULT.search(text) is None


def expose(model: Any, value: Any) -> int:
    """Make a layer's output one of the model's, for the backend alone to read. Returns its place among them."""
    model.add_results([ov.opset13.result(value)])
    return len(model.outputs) - 1
