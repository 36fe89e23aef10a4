"""What the four kinds of PyTorch model have in common."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from despina.backend import Array
from despina_pytorch.naming import Slot
from despina_pytorch.tensors import to_texts
from despina_pytorch.trees import Path


class Program(abc.ABC):
    """A loaded model, as a function from flattened arguments to flattened results."""

    inputs: Sequence[Slot]
    outputs: Sequence[Slot] | None = None
    """None where only a run tells."""
    by_order = False
    """Whether names that match nothing stand for the model's tensors in the config's order."""
    batch_limit: int | None = None
    module: torch.nn.Module | None = None
    """What holds the parameters."""
    training_operator = ""
    """An operator that was saved in training mode, if there is one."""
    objection = doubt = hazard = ""
    """As in `RowHints`."""
    may_fault_gpu = True
    """Whether an input's value can fail an assertion in a CUDA kernel, and the CPU can run the file instead."""

    @abc.abstractmethod
    def __call__(self, values: Mapping[int, Any]) -> Sequence[tuple[Path, Any]]:
        """Run on the values of the input slots that have one."""

    def convert(self, index: int, name: str, value: torch.Tensor | Array) -> Any:
        """Turn an input, which is a tensor or else an array of bytes, into what its slot takes."""
        return value if isinstance(value, torch.Tensor) else to_texts(name, value).ravel().tolist()

    def uncompiled(self) -> "Program":
        """The same function, for a few runs that are not worth compiling for."""
        return self

    def adopt_parameters(self, original: "Program") -> None:
        """Drop this copy's parameters for those of another. Buffers may hold state, so they stay apart."""
        if self.module is None or original.module is None:
            return
        theirs = dict(original.module.named_parameters(remove_duplicate=False))
        for name, mine in self.module.named_parameters():
            other = theirs.get(name)
            if other is not None and (other.shape, other.dtype, other.device) == (mine.shape, mine.dtype, mine.device):
                mine.data = other.data
