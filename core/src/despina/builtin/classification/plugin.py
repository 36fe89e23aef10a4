"""The classification extension: an output's best k elements, as `value:index[:label]`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import BFLOAT16, Array, from_bfloat16, on_host
from despina.plugins import hookimpl
from despina.plugins.engine import ModelVersion
from despina.plugins.errors import InvalidArgument, explained
from despina.plugins.gateway import Callback, Response
from despina.plugins.inference import MAX_STRINGS
from despina.plugins.tasks import InOrder, offload
from despina.plugins.tensors import Tensor, bytes_array

MAX_ELEMENTS = 1_000_000

_ROW_COST, _CLASS_COST = 2048, 256
_QUICK = 1 << 20  # A few milliseconds. More than that is done in a thread.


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

        line = InOrder()

        def deliver(response: Response, best: Callable[[], dict[str, Array]]) -> None:
            try:
                response.outputs = response.outputs | best()
            except Exception as error:
                response.outputs, response.error = {}, explained(error)
            callback(response)

        def classify(response: Response) -> None:
            scores = {name: response[name] for name in counts if name in response.outputs}
            work = sum(self._work(tensor.shape, counts[name]) for name, tensor in scores.items())
            if work > _QUICK:
                job = offload(work, self._all_best, scores, counts, owner=self._model)
                line.add(lambda: deliver(response, job.result), job)
            else:
                line.add(lambda: deliver(response, lambda: self._all_best(scores, counts)))

        return classify

    def _work(self, shape: tuple[int, ...], k: int) -> int:
        """As the bytes of text that take as long to read."""
        size, rows = math.prod(shape), shape[0] if self._batched and shape else 1
        return 4 * size + _ROW_COST * rows + _CLASS_COST * min(rows * k, size)

    def _all_best(self, scores: Mapping[str, Tensor], counts: Mapping[str, int]) -> dict[str, Array]:
        return {name: self._best(name, on_host(tensor), counts[name]) for name, tensor in scores.items()}

    def _refusal(self, name: str, reason: str) -> InvalidArgument:
        return InvalidArgument(f"class result not available for output '{name}' of model '{self._model}': {reason}")

    def _best(self, name: str, tensor: Array, k: int) -> Array:
        if tensor.dtype.hasobject:
            raise self._refusal(name, "it is BYTES")
        lead = tensor.shape[:1] if self._batched else ()
        classes = math.prod(tensor.shape[len(lead) :])
        if classes > MAX_ELEMENTS:
            raise self._refusal(name, f"it has {classes} elements, and the limit is {MAX_ELEMENTS}")
        if (wanted := math.prod(lead) * min(k, classes)) > MAX_STRINGS:
            raise self._refusal(name, f"that would be {wanted} classes in all, and the limit is {MAX_STRINGS}")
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
