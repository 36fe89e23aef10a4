"""Finds out whether requests may be joined: only if each row's answer depends on that row alone.

A first axis of any size need not be a batch. It may count time steps, graph nodes or detections, and joining such
requests gives one client another's data. The evidence is what the model file says, and a probe on made-up rows.
"""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from despina.backend.batching import BatchLayout
from despina.base.datatypes import BFLOAT16, BY_CONFIG_NAME, Array, from_bfloat16, to_bfloat16
from despina.base.records import Request
from despina.base.shapes import Shape, model_shape
from despina.base.tensors import as_tensor, bytes_array, on_host

Config = Mapping[str, Any]
Row = dict[str, Array]
Run = Callable[[dict[str, Any], Sequence[str]], Mapping[str, Any]]

# What exporters call an axis that the author did not name: tf2onnx, PyTorch's two exporters and Paddle2ONNX.
_GENERATED_NAME = re.compile(r"|unk__\d+|.*_dim_\d+|.*_dynamic_axes_\d+|[su]\d+|.*DynamicDimension.*|\?|None|-1")
_BATCH_NAME = re.compile(r".*batch.*|n|b|bs", re.IGNORECASE)
# Words in the name of an axis that runs along one sequence or one graph.
_NO_BATCH_WORD = re.compile(
    r"t|(num|n|max|src|tgt)?((time)?steps?|time(stamp)?s?|seq(uence)?(len|length)?|len|length|frames?|tokens?"
    r"|nodes?|edges?|vertices|atoms)",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

# Sizes to try for the other variable axes. Images want multiples of 32, or three channels, and audio a whole window.
_FREE_SIZES = (32, 8, 3, 224, 1024)
_MOST_FREE_ELEMENTS = 1 << 18
_MOST_ELEMENTS = 1 << 24
_WORDS = (b"good", b"the film was bad", b"a", b"No", b"one two three")
_EXTREME = 1000.0

# The most that one run of a full batch may take, so that a large model is not slow to load.
_FULL_ROWS, _FULL_ELEMENTS, _FULL_SECONDS = 4096, 1 << 18, 0.25
# The batch size to try if the config has no `max_batch_size` yet.
_USUAL_BATCH = 64

# Tolerances, as shares of a row's largest answer. A runtime may round differently for another batch size, but not
# for other values in a batch of the same size.
_ACROSS_SIZES, _SAME_SIZE, _HALF_PRECISION, _NEGLIGIBLE = 1e-2, 1e-5, 3e-2, 1e-6


@dataclass(frozen=True, kw_only=True)
class RowHints:
    """What a backend knows about its model's rows without running it."""

    independent: bool = False
    """Whether rows are independent by construction, as in a forest. Then there is no probe."""
    first_axes: Mapping[str, str] = field(default_factory=dict)
    """The file's name for the first axis of each input and output that has one."""
    objection: str = ""
    """What in the file shows that rows may not be joined, whatever a probe finds."""
    doubt: str = ""
    """What in the file lets rows affect each other in ways that a probe may miss. The first axis is still a batch."""
    hazard: str = ""
    """Why made-up values could crash the runtime or use up its memory. Then there is no probe."""
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """A shape that one row of an input can have, where the config leaves sizes variable."""
    run: Run | None = None
    """What the probe calls in place of the model's `run`, such as the same with a time limit."""


@dataclass(frozen=True)
class RowFinding:
    verdict: Literal["independent", "dependent", "unknown"]
    reason: str = ""
    batch_axis: bool = True
    """False if the first axis was seen to be something other than a batch."""


class _Dependent(Exception):
    """The probe saw one row affect another."""


class _NotRowForRow(_Dependent):
    """An output does not have one row for each row of the inputs."""


class _Inconclusive(Exception):
    """The probe could not tell."""


def examine_rows(config: Config, run: Run, hints: RowHints) -> RowFinding:
    """Judge a model whose config has a `max_batch_size` above 1, or else whose tensors' `dims` all start with -1."""
    if hints.independent:
        return RowFinding("independent")
    served = {entry["name"] for entry in (*config["input"], *config["output"])}
    axes = {
        tensor: "batch" if _BATCH_NAME.fullmatch(name) else name
        for tensor, name in hints.first_axes.items()
        if tensor in served and not _GENERATED_NAME.fullmatch(name)
    }
    objection = hints.objection or _disagreement(axes, hints.first_axes) or _named_no_batch(axes)
    try:
        if hints.hazard:
            raise _Inconclusive(f"it is not safe to try on made-up inputs, since {hints.hazard}")
        _Probe(_with_batch_axis(config), hints.run or run, hints.shapes).compare()
    except _NotRowForRow as found:
        return RowFinding("dependent", str(found), batch_axis=False)
    except _Dependent as found:
        # A quantised network may scale a whole batch at once, and its first axis is a batch all the same.
        return RowFinding("dependent", str(found), batch_axis=not objection and "batch" in axes.values())
    except _Inconclusive as found:
        return RowFinding("unknown", objection or str(found), batch_axis=not objection)
    if objection:
        return RowFinding("unknown", objection, batch_axis=False)
    return RowFinding("unknown", hints.doubt) if hints.doubt else RowFinding("independent")


def _disagreement(axes: Mapping[str, str], spelt: Mapping[str, str]) -> str:
    tensors = list({name: tensor for tensor, name in axes.items()}.values())
    if len(tensors) < 2:
        return ""
    one, other = tensors[:2]
    return f"the model file calls the first axis of '{one}' '{spelt[one]}', but that of '{other}' '{spelt[other]}'"


def _named_no_batch(axes: Mapping[str, str]) -> str:
    for tensor, name in axes.items():
        if any(_NO_BATCH_WORD.fullmatch(word) for word in _WORD.findall(name)):
            return f"the model file calls the first axis of '{tensor}' '{name}', which is no name for a batch"
    return ""


def _with_batch_axis(config: Config) -> Config:
    if config["max_batch_size"] > 0:
        return config
    sides = {
        side: [{**entry, "reshape": {"shape": model_shape(entry, False)[1:]}} for entry in config[side]]
        for side in ("input", "output")
    }
    return {**config, **sides, "max_batch_size": _USUAL_BATCH}


class _Probe:
    """Runs two rows alone, then with a third between them, then with extreme values in the third, then full batches."""

    def __init__(self, config: Config, run: Run, shapes: Mapping[str, Shape]) -> None:
        self._config = config
        self._run = run
        self._shapes = shapes
        # Only the number of rows matters here, so no output is held to its other sizes.
        self._layout = BatchLayout(config, {entry["name"]: model_shape(entry, True) for entry in config["output"]})
        self._outputs = tuple(dict.fromkeys(entry["name"] for entry in config["output"]))
        self._scattered = {name for rule in config.get("batch_output", ()) for name in rule["target_name"]}
        self._seconds_a_row = math.inf

    def compare(self) -> None:
        """Return if the rows are independent, and raise otherwise."""
        rows, together = self._accepted_rows()
        if all(_all_nan(tensor) for answer in together for tensor in answer.values()):
            raise _Inconclusive("its answers to made-up inputs are all NaN")
        for place in (0, len(rows) - 1):
            (alone,) = self._answers([rows[place]])
            if name := _differing(alone, together[place], _ACROSS_SIZES):
                self._check_repeatable(rows, together)
                raise _Dependent(f"output '{name}' is not the same for a row alone and in a batch")
        for extreme in (_EXTREME, -_EXTREME, 0.0):
            self._compare_beside(rows, together, {1}, extreme)
        elements = max(1, sum(tensor.size for tensor in rows[0].values()))
        affordable = min(_FULL_ROWS, _FULL_ELEMENTS // elements, int(_FULL_SECONDS / max(self._seconds_a_row, 1e-9)))
        count = min(self._config["max_batch_size"], affordable)
        while count > len(rows) and not self._compare_full(rows, together, count):
            count //= 2  # As the server does with a batch that fails.

    def _compare_full(self, rows: list[Row], known: list[Row], count: int) -> bool:
        """A row may read one that is far from it, such as last week's. False if the model refuses so many rows."""
        random = np.random.default_rng(0)
        picks = random.integers(len(rows), size=count).tolist()
        batch = [rows[pick] for pick in picks]
        try:
            answers = self._answers(batch)
        except _Inconclusive:
            return False
        for answer, pick in zip(answers, picks, strict=True):
            if name := _differing(answer, known[pick], _ACROSS_SIZES):
                self._check_repeatable(batch, answers)
                raise _Dependent(f"output '{name}' is not the same for a row alone and in a batch of {count}")
        # Each half is changed in turn. The first row is in one and the last in the other, for the longest reach.
        half = {0, *(place for place in range(count - 1) if random.integers(2))}
        for changed in (half, set(range(count)) - half):
            self._compare_beside(batch, answers, changed, _EXTREME)
        return True

    def _compare_beside(self, rows: list[Row], before: list[Row], changed: set[int], extreme: float) -> None:
        """Give the rows at the places `changed` extreme values. The others must keep their answers."""
        batch = list(rows)
        for place in changed:
            batch[place] = {name: _extreme_like(tensor, extreme) for name, tensor in rows[place].items()}
        try:
            answers = self._answers(batch)
        except _Inconclusive:
            return  # A batch that fails is taken apart, so it harms nobody.
        for place, answer in enumerate(answers):
            if place not in changed and (name := _differing(answer, before[place], _SAME_SIZE)):
                self._check_repeatable(rows, before)
                raise _Dependent(f"output '{name}' of one row changes with the values of another")

    def _check_repeatable(self, rows: list[Row], before: list[Row]) -> None:
        for again, first in zip(self._answers(rows), before, strict=True):
            if name := _differing(again, first, _SAME_SIZE):
                raise _Inconclusive(f"output '{name}' differs from one run to the next")

    def _accepted_rows(self) -> tuple[list[Row], list[Row]]:
        """The first made-up batch that the model takes, and its answers."""
        refusals = []
        for rows in self._candidates():
            try:
                return rows, self._answers(rows)
            except _Inconclusive as refusal:
                refusals.append(refusal)
        raise refusals[0] if refusals else _Inconclusive("its inputs are too large to try at load")

    def _candidates(self) -> Iterator[list[Row]]:
        inputs = self._config["input"]
        if not inputs or any(entry.get("is_shape_tensor") for entry in inputs):
            raise _Inconclusive("it has no inputs whose values can be made up")
        dtypes = {entry["name"]: BY_CONFIG_NAME[entry["data_type"]].dtype for entry in inputs}
        patterns = {entry["name"]: self._shapes.get(entry["name"], model_shape(entry, False)) for entry in inputs}
        free = [name for name, pattern in patterns.items() if -1 in pattern]
        discrete = any(dtype.kind in "iuO" for dtype in dtypes.values())
        styles = (False, True) if discrete else (False,)  # The values of `plain` that give different rows.
        count = min(3, self._config["max_batch_size"])
        sizes = _FREE_SIZES if free else _FREE_SIZES[:1]
        for size in sizes:
            shapes = {name: (1, *(size if each < 0 else each for each in dims)) for name, dims in patterns.items()}
            elements = {name: math.prod(shape) for name, shape in shapes.items()}
            if sum(elements.values()) > _MOST_ELEMENTS or any(elements[name] > _MOST_FREE_ELEMENTS for name in free):
                continue
            for plain in styles:
                random = np.random.default_rng(0)
                yield [
                    {name: _made_up(random, shapes[name], dtypes[name], place, plain) for name in shapes}
                    for place in range(count)
                ]

    def _answers(self, rows: list[Row]) -> list[Row]:
        """Run rows as the requests of one batch."""
        # Copies, since a model may write to its inputs.
        requests = [Request("", "", {name: tensor.copy() for name, tensor in row.items()}) for row in rows]
        for request in requests:
            request.outputs = self._outputs
        try:
            inputs, wanted = self._layout.join(requests)
            started = time.perf_counter()
            results = self._run(inputs, wanted)
            self._seconds_a_row = min(self._seconds_a_row, (time.perf_counter() - started) / len(rows))
            for name in wanted:
                shape = as_tensor(results[name]).shape
                if name not in self._scattered and shape[:1] != (len(rows),):
                    raise _NotRowForRow(f"output '{name}' has shape {list(shape)} for a batch of {len(rows)}")
            responses = self._layout.split(requests, results, wanted)
        except _NotRowForRow:
            raise
        except Exception as error:
            raise _Inconclusive(f"it fails on made-up inputs: {str(error)[:300]}") from None
        return [{name: on_host(tensor) for name, tensor in each.outputs.items()} for each in responses]


def _made_up(random: np.random.Generator, shape: Shape, dtype: np.dtype[Any], place: int, plain: bool) -> Array:
    """Values that most models take. `plain` has no zeros, and text that reads as numbers."""
    if dtype.hasobject:
        words = (b"1", b"2", b"3") if plain else _WORDS
        return bytes_array([words[(place + index) % len(words)] for index in range(math.prod(shape))], shape)
    if dtype == np.uint8 and not plain:
        return random.integers(1, 200, shape, np.uint8)  # Pixels.
    if dtype.kind in "iub":
        # Ids, masks and segment numbers can all be 0 or 1. Each row starts with a 1, so that no mask is empty.
        values = np.ones(shape, dtype)
        if not plain and values.size > 1:
            values.flat[1:] = random.integers(2, size=values.size - 1)
        elif not plain and place == 2:
            values.fill(0)
        return values
    # Positive, for logarithms and roots.
    return _floats(0.1 + 0.9 * random.random(shape, np.float32), dtype)


def _extreme_like(tensor: Array, extreme: float) -> Array:
    """Values that cross a model's thresholds. Integers may be indices, so they stay within 0 and 1."""
    if tensor.dtype.hasobject:
        return bytes_array([b"%d" % extreme if extreme else b""] * tensor.size, tensor.shape)
    if tensor.dtype == np.uint8 and tensor.max(initial=0) > 1:
        return np.full_like(tensor, 255 if extreme > 0 else 0)
    if tensor.dtype.kind in "iub":
        return np.full_like(tensor, extreme > 0)
    return _floats(_numbers(tensor) * extreme, tensor.dtype)


def _floats(values: Array, dtype: np.dtype[Any]) -> Array:
    return to_bfloat16(values) if dtype == BFLOAT16 else values.astype(dtype)


def _numbers(tensor: Array) -> Array:
    return from_bfloat16(tensor) if tensor.dtype == BFLOAT16 else tensor


def _all_nan(tensor: Array) -> bool:
    values = _numbers(tensor)
    return values.dtype.kind == "f" and values.size > 0 and bool(np.isnan(values).all())


def _differing(one: Row, other: Row, tolerance: float) -> str:
    """The first output in which two answers differ by more than rounding."""
    for name, tensor in one.items():
        ours, theirs = _numbers(tensor), _numbers(other[name])
        if ours.shape != theirs.shape:
            return name
        if ours.dtype.kind == "f":
            share = _HALF_PRECISION if tensor.dtype.itemsize == 2 else tolerance
            largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
            same = np.allclose(ours, theirs, rtol=0, atol=share * largest + _NEGLIGIBLE, equal_nan=True)
        else:
            same = np.array_equal(ours, theirs)
        if not same:
            return name
    return ""
