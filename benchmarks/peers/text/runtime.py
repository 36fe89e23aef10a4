"""ONNX Runtime with no server: texts that are tokenized already, and sorted by length over the whole run."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Encoding

from benchmarks import minilm
from benchmarks.peers.text.loads import TextLoad
from benchmarks.peers.text.models import TextModel

_BATCH_TOKENS = 256


class BareRuntime:
    """`threads` work on each batch, and as many batches run at once as that leaves cores for."""

    def __init__(self, model: TextModel, int8: bool, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Otherwise its threads would spin on into the next contender's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(model.onnx_file(int8), options, ["CPUExecutionProvider"])
        self._at_once = len(os.sched_getaffinity(0)) // threads

    def rate(self, load: TextLoad, passes: int) -> float:
        batches = [_padded(batch) for batch in _sorted_batches(load.encodings)] * passes
        with ThreadPoolExecutor(self._at_once) as pool:
            start = time.perf_counter()
            rows = sum(pool.map(lambda batch: len(self._session.run(None, batch)[0]), batches))
            return rows / (time.perf_counter() - start)

    def answer(self, load: TextLoad, request: int) -> NDArray[Any]:
        """The right answer, from each text alone."""
        size = len(load.requests[request][1])
        outputs = [self._session.run(None, _padded([it]))[0][0] for it in load.encodings[request * size :][:size]]
        if load.model.reranks:
            return np.asarray(1 / (1 + np.exp(-np.array(outputs))))
        means = np.array([states.mean(axis=0) for states in outputs])
        return np.asarray(means / np.linalg.norm(means, axis=1, keepdims=True))


def _sorted_batches(encodings: Sequence[Encoding]) -> list[list[Encoding]]:
    """The longest come first, so that the cores finish together."""
    batches: list[list[Encoding]] = []
    for encoding in sorted(encodings, key=len, reverse=True):
        if not batches or len(batches[-1][0]) * (len(batches[-1]) + 1) > _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(encoding)
    return batches


def _padded(batch: Sequence[Encoding]) -> dict[str, NDArray[Any]]:
    columns = np.zeros((3, len(batch), max(map(len, batch))), np.int64)
    for row, encoding in enumerate(batch):
        columns[:, row, : len(encoding)] = encoding.ids, encoding.attention_mask, encoding.type_ids
    return dict(zip(minilm.INPUTS, columns, strict=True))
