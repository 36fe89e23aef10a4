"""What the backend needs from a loaded file, whichever library made it."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend import Array, InvalidArgument, TensorSpec


class Predictor(abc.ABC):
    """One loaded file. `TableModel` builds the config and the metadata from it, and calls `run` for each batch."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    labels: Mapping[str, Sequence[str]]
    plain: Mapping[str, Mapping[str, Any]]
    """How its `inputs` and `outputs` look in plain JSON, by tensor."""
    doubt: str
    """Why one row's answer may depend on another row. Empty if none can."""

    @abc.abstractmethod
    def run(self, tensors: Mapping[str, Array], wanted: Sequence[str]) -> Mapping[str, Array]: ...


def refusal(error: Exception, remarks: Sequence[str]) -> InvalidArgument:
    """A library's complaint about its input, which seldom names a column, followed by what does."""
    reason = str(error).strip().partition("\n")[0][:300].rstrip(".: ") or type(error).__name__
    return InvalidArgument("; ".join([reason, *remarks[:6]]))
