"""ONNX Runtime with no server around it."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks import wire
from benchmarks.method import pinned
from benchmarks.workloads import Sample

Batch = tuple[wire.Tensors, Sequence[Sample]]
"""The joined inputs of some samples, and those samples."""


def join(samples: Sequence[Sample]) -> Batch:
    return {name: np.concatenate([inputs[name] for inputs, _ in samples]) for name in samples[0][0]}, samples


def by_shape(samples: Iterable[Sample]) -> list[list[Sample]]:
    """The groups of samples that can share a batch."""
    groups: dict[object, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(tuple(array.shape for array in sample[0].values()), []).append(sample)
    return list(groups.values())


def rate(session: Any, batches: Sequence[Batch], core: int) -> float:
    """The samples computed in a second. Joining them is the server's work, and so is not timed."""
    _, last_expected = batches[-1][1][-1]
    (output,) = outputs = list(last_expected)
    with pinned(core):
        started = time.perf_counter()
        for feed, _ in batches:
            answer = session.run(outputs, feed)
        elapsed = time.perf_counter() - started
    wire.check_answer({output: answer[0][-1:]}, last_expected, "ONNX Runtime")
    return sum(len(samples) for _, samples in batches) / elapsed
