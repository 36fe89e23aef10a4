"""A compiled model, guarded against two faults of OpenVINO's CPU device with variable shapes.

Some operators do not check their shapes: a 2x3 matrix times a 2x1 matrix has an answer. And a run that fails half way
leaves its shapes behind, so that good requests fail too, through any infer request, until the model is compiled again.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from despina.backend import Error, InvalidArgument
from despina_openvino.runtime import blames_input, ov, plain

_MOST_REMEMBERED = 65536


class _Verdict:
    """Whether some shapes are known to fit the model."""

    fits = False


class Compiled:
    def __init__(self, model: Any, compile_model: Callable[[Any], Any], batched: bool) -> None:
        self.latest = compile_model(model)
        """None between a failure and the next run."""
        self._model = model if model.is_dynamic() else None
        self._compile = compile_model
        self._batched = batched
        # A branch or a loop that is not taken need not fit the shapes.
        self._checkable = not any(node.get_type_name() in ("If", "Loop") for node in model.get_ops())
        # The key leaves out the batch size, which the check needs, so the cache holds a verdict to fill in.
        self._verdict = functools.lru_cache(_MOST_REMEMBERED)(lambda key: _Verdict())
        self._lock = threading.Lock()

    def check(self, shapes: Mapping[int, tuple[int, ...]]) -> None:
        """Carry the inputs' shapes through the graph. That takes milliseconds, so it is done once for each shape."""
        if self._model is None or not self._checkable:
            return
        verdict = self._verdict(tuple([shape[self._batched :] for shape in shapes.values()]))
        if not verdict.fits:
            try:
                self._model.clone().reshape({index: ov.PartialShape(list(shape)) for index, shape in shapes.items()})
            except RuntimeError as error:
                raise InvalidArgument(f"the shapes do not fit the model: {plain(error)}") from None
            verdict.fits = True

    def for_run(self) -> Any:
        with self._lock:
            if self.latest is None:
                self.latest = self._compile(self._model)
            return self.latest

    def failed(self, compiled: Any, error: Exception) -> Error:
        """Note that a run of `compiled` failed, and return the error to raise."""
        with self._lock:
            if self.latest is compiled and self._model is not None:
                self.latest = None
        return (InvalidArgument if blames_input(error) else Error)(plain(error))
