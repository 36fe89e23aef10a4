"""The rows of the comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import minilm, workloads
from benchmarks.wire import Tensors
from examples import weights

CONNECTIONS = {"tiny": 64, "mlp": 64, "image": 8, "echo": 64, "minilm": 16}


@dataclass(frozen=True)
class Task:
    name: str
    about: str
    model: Path | None
    """None for `echo`, which has no runtime."""
    signature: str
    samples: Sequence[workloads.Sample]
    """Every contender is sent these, in this order."""
    raw: bool
    """Its tensors are large enough to travel as bytes."""

    @property
    def connections(self) -> int:
        return CONNECTIONS[self.name]


def stacked(inputs: Tensors) -> NDArray[Any]:
    """The inputs as the one array that a peer takes."""
    arrays = list(inputs.values())
    return arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1)


def prepare(name: str, folder: Path) -> Task:
    if name == "minilm":
        samples = minilm.sentences()
        about = f"texts of {minilm.lengths(samples)}"
        return Task(name, about, weights.minilm_onnx(), minilm.SIGNATURE, samples, raw=True)
    workload, about = {
        "tiny": (workloads.tiny, "one 16\N{MULTIPLICATION SIGN}16 Gemm"),
        "mlp": (workloads.mlp, "three hidden layers of 1,024"),
        "image": (workloads.image, "a 600 kB input"),
        "echo": (workloads.echo, "a Python model"),
    }[name]
    model = None
    if isinstance(workload, workloads.Onnx):
        model = folder / f"{name}.onnx"
        model.write_bytes(workload.model)
    return Task(name, about, model, workload.signature(), workload.samples, raw=name == "image")
