"""What an AOTInductor package assumes about its inputs, read from the C++ source that it carries.

The compiled code checks none of it. Given a shorter tensor than it expects, it reads past the end.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from despina.backend import InvalidArgument

_CHECK = re.compile(r"void check_input_\d+\(.*?ConstantHandle (\w+) =(.*?)^}", re.DOTALL | re.MULTILINE)
_SYMBOL = re.compile(r"[a-z]\w*")
_POLYNOMIAL = re.compile(r"[\w*+-]+")


@dataclass
class Contract:
    dtype: torch.dtype
    bounds: list[tuple[int, float]]
    """The least and the greatest size of each dimension."""
    strides: dict[int, int]
    """Those that do not depend on a size."""
    formulas: list[str] = field(default_factory=list)
    """Each size in terms of the symbols that all inputs share, such as `2*s0+1`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(least if least == most else -1 for least, most in self.bounds)

    def lay_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor with the strides that the package was compiled for, such as channels last."""
        if all(tensor.shape[axis] == 1 or tensor.stride(axis) == stride for axis, stride in self.strides.items()):
            return tensor
        strides, extent = [0] * tensor.ndim, 1
        for axis in sorted(range(tensor.ndim), key=lambda axis: (self.strides.get(axis, math.inf), -axis)):
            strides[axis] = self.strides.get(axis, extent)
            extent = max(extent, strides[axis] * tensor.shape[axis])
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def read_contracts(source: str) -> list[Contract]:
    contracts = []
    for name, body in _CHECK.findall(source):
        fixed = {int(axis): int(size) for size, axis in re.findall(rf"if \((\d+) != {name}_size\[(\d+)\]", body)}
        least = {int(axis): int(size) for axis, size in re.findall(rf"if \({name}_size\[(\d+)\] < (\d+)", body)}
        most = {int(axis): int(size) for axis, size in re.findall(rf"if \({name}_size\[(\d+)\] > (\d+)", body)}
        strides = {int(axis): int(step) for step, axis in re.findall(rf"if \((\d+) != {name}_stride\[(\d+)\]", body)}
        stated = re.search(rf"assert_size_stride\({name}, \{{(.*?)\}}", source)
        formulas = re.sub(r"(?<=\d)L+\b|\s", "", stated[1]).split(",") if stated and stated[1] else []
        rank = max([len(formulas), *(axis + 1 for axis in (*fixed, *least, *most, *strides))])
        # Export writes a lower bound of 2 where it means any size but 0.
        least = {axis: 1 if size == 2 else size for axis, size in least.items()} | fixed
        bounds = [(least.get(axis, 0), (most | fixed).get(axis, math.inf)) for axis in range(rank)]
        dtype = getattr(torch, re.findall(r"_expected_dtype = aoti_torch_dtype_(\w+)\(", body)[0])
        contracts.append(Contract(dtype, bounds, strides, formulas))
    return contracts


def check_sizes(contracts: Sequence[Contract], names: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
    symbols: dict[str, int] = {}
    sources: dict[str, str] = {}
    for contract, name, shape in zip(contracts, names, shapes, strict=True):
        if len(shape) != len(contract.bounds):
            raise InvalidArgument(f"input '{name}' has {len(shape)} dimensions but needs {len(contract.bounds)}")
        for axis, (size, (least, most)) in enumerate(zip(shape, contract.bounds, strict=True)):
            if not least <= size <= most:
                allowed = least if least == most else f"at least {least}" if size < least else f"at most {most}"
                raise InvalidArgument(f"dimension {axis} of input '{name}' is {size} but must be {allowed}")
        for formula, size in zip(contract.formulas, shape, strict=False):
            if formula.isidentifier() and formula not in symbols:
                symbols[formula], sources[formula] = size, name
    for contract, name, shape in zip(contracts, names, shapes, strict=True):
        for axis, (formula, size) in enumerate(zip(contract.formulas, shape, strict=False)):
            if not formula.isdecimal() and (solved := solve(formula, size, symbols)):
                symbols |= solved
                sources |= dict.fromkeys(solved, name)
                if (nearest := evaluate(formula, symbols)) != size:
                    raise InvalidArgument(
                        f"dimension {axis} of input '{name}' is {size} but must be {formula} for a whole number "
                        f"{', '.join(solved)}, as {nearest} is"
                    )
            if not formula.isdecimal() and (wanted := evaluate(formula, symbols)) not in (None, size):
                others = " and ".join(f"'{sources[symbol]}'" for symbol in _SYMBOL.findall(formula))
                raise InvalidArgument(f"dimension {axis} of input '{name}' is {size} but {others} makes it {wanted}")


def solve(formula: str, size: int, symbols: Mapping[str, int]) -> dict[str, int]:
    """For a formula such as `4*s0+1`, whose symbol is not yet known: the least value that makes it `size` or more."""
    unknown = {symbol for symbol in _SYMBOL.findall(formula) if symbol not in symbols}
    if len(unknown) != 1:
        return {}
    (symbol,) = unknown
    at_zero, at_one = (evaluate(formula, {**symbols, symbol: value}) for value in (0, 1))
    if at_zero is None or at_one is None or at_one <= at_zero:
        return {}
    return {symbol: math.ceil((size - at_zero) / (at_one - at_zero))}


def evaluate(formula: str, symbols: Mapping[str, int]) -> int | None:
    """The value of a sum of products, or None for anything else."""
    if formula in symbols:
        return symbols[formula]
    formula = re.sub(r"\((-\d+)\)", r"\1", formula)
    if _POLYNOMIAL.fullmatch(formula):
        try:
            terms = (term.split("*") for term in formula.split("+"))
            return sum(math.prod(symbols[part] if part in symbols else int(part) for part in term) for term in terms)
        except ValueError:
            pass
    return None
