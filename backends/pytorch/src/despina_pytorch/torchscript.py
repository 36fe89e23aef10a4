"""TorchScript files, written by `torch.jit.save`."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from despina.backend import InvalidArgument
from despina_pytorch import training, trees
from despina_pytorch.forward import REQUIRED, Argument, Forward, Kind
from despina_pytorch.naming import Slot, result_slot
from despina_pytorch.rows import Flow

# PyTorch's advice to stop writing TorchScript is no use to someone who serves it.
warnings.filterwarnings("ignore", r"`torch\.jit\.load` is deprecated", DeprecationWarning)


class Script(Forward):
    def __init__(self, file: Path, device: torch.device | None, names: Sequence[str], keep_mode: bool) -> None:
        module = torch.jit.load(file, map_location=device)  # type: ignore[no-untyped-call]
        if not keep_mode:
            module.eval()
        if not hasattr(module, "forward"):
            raise InvalidArgument(f"the TorchScript module in {file} has no forward method")
        schema = module.forward.schema
        super().__init__(module.forward, [_argument(one) for one in schema.arguments[1:]], names)
        self.module = module
        self.training_operator = training.in_script(module)
        self.doubt = Flow(module).doubt
        results = list(_results(schema.returns[0].type, ()))
        self.outputs = None if None in results else [slot for slot in results if slot is not None]


def _argument(argument: Any) -> Argument:
    kind = argument.type
    default: Any = REQUIRED
    if kind.kind() == "OptionalType":
        kind, default = kind.getElementType(), None
    if argument.has_default_value():
        default = argument.default_value
    return Argument(argument.name, _kind(kind), default, argument.kwarg_only)


def _kind(kind: Any) -> Kind:
    return tuple(map(_kind, kind.elements())) if kind.kind() == "TupleType" else str(kind.annotation_str)


def _results(kind: Any, path: trees.Path) -> Iterator[Slot | None]:
    """None stands for any number of tensors. So it does for a named tuple, whose type hides the names of its fields."""
    spelt = kind.annotation_str
    if spelt.startswith("Tuple["):
        for index, element in enumerate(kind.elements()):
            yield from _results(element, (*path, index))
    elif spelt in ("str", "List[str]", "List[List[str]]"):
        yield result_slot(path, "BYTES")
    elif spelt in ("Tensor", "Optional[Tensor]", "int", "float", "bool", "List[int]", "List[float]", "List[bool]"):
        yield result_slot(path)
    else:
        yield None
