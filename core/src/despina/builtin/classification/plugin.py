"""The classification extension: an output's best k elements, as `value:index[:label]`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import BFLOAT16, Array, from_bfloat16, on_host
from despina.plugins import hookimpl
from despina.plugins.engine import ModelVersion
from despina.plugins.errors import InvalidArgument
from despina.plugins.gateway import Callback, Response
from despina.plugins.tensors import bytes_array

MAX_ELEMENTS = 1_000_000


@hookimpl
def despina_config_fields() -> list[str]:
    return ["output.label_filename"]


@hookimpl
def despina_model_loaded(model: ModelVersion) -> None:
    model.classify = Classifier(model.config, model.labels).wrap


class Classifier:
    """Turns one version's outputs into their best classes, for the requests that ask for that."""

    def __init__(self, config: Mapping[str, Any], labels: Mapping[str, Sequence[bytes]]) -> None:
        self._model = config["name"]
        self._batched = config["max_batch_size"] > 0
        self._text = {entry["name"] for entry in config["output"] if entry["data_type"] == "TYPE_STRING"}
        self._labels = labels

    def wrap(self, counts: Mapping[str, int], callback: Callback) -> Callback:
        if texts := self._text.intersection(counts):
            raise self._refusal(min(texts), "it is BYTES")

        def classify(response: Response) -> None:
            try:
                best = {
                    name: self._best(name, on_host(response[name]), k)
                    for name, k in counts.items()
                    if name in response.outputs
                }
                response.outputs = response.outputs | best
            except InvalidArgument as error:
                response.outputs, response.error = {}, error
            callback(response)

        return classify

    def _refusal(self, name: str, reason: str) -> InvalidArgument:
        return InvalidArgument(f"class result not available for output '{name}' of model '{self._model}': {reason}")

    def _best(self, name: str, tensor: Array, k: int) -> Array:
        if tensor.dtype.hasobject:
            raise self._refusal(name, "it is BYTES")
        lead = tensor.shape[:1] if self._batched else ()
        classes = math.prod(tensor.shape[len(lead) :])
        if classes > MAX_ELEMENTS:
            raise self._refusal(name, f"it has {classes} elements, and the limit is {MAX_ELEMENTS}")
        scores = (from_bfloat16(tensor) if tensor.dtype == BFLOAT16 else tensor).reshape(math.prod(lead), classes)
        floats = scores.dtype.kind == "f"
        labels = self._labels.get(name, ())
        items = []
        for row in scores:
            # Both reverse the order without overflow, and NaN still sorts last.
            for index in _smallest(-row if floats else ~row, k):
                text = (b"%f:%d" if floats else b"%d:%d") % (row[index].item(), index)
                items.append(text + b":" + labels[index] if index < len(labels) and labels[index] else text)
        return bytes_array(items, (*lead, min(k, classes)))


def _smallest(row: Array, k: int) -> list[int]:
    """Of equal values, the lower index comes first."""
    indices = np.arange(len(row))
    if k < len(row):
        indices = indices[~(row > np.partition(row, k - 1)[k - 1])]
    chosen: list[int] = indices[np.argsort(row[indices], kind="stable")[:k]].tolist()
    return chosen
