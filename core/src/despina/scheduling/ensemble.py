"""One request's way through an ensemble: dataflow, in which a step fires when each of its inputs has an entry."""

import collections
import itertools
from collections.abc import Hashable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from despina.base.shapes import Shape, fits
from despina.base.tensors import read_only
from despina.scheduling.wiring import Step, Wiring

Tensors = dict[str, Any]

Sequencing = tuple[int | str, bool, bool]
"""A sequence id and the start and end flags. A step's response can change them for the steps after it."""


class Firing(NamedTuple):
    """A step that has all its inputs. `number` counts that step's firings for one request."""

    step: Step
    number: int
    inputs: Tensors
    sequencing: Sequencing


class EnsemblePlan:
    """The part of an ensemble that one set of outputs needs."""

    def __init__(self, wiring: Wiring, outputs: tuple[str, ...]) -> None:
        self.wiring = wiring
        # A consumer is a step, or None for the response. Each maps its own names to the ensemble's.
        self.needs: dict[Step | None, Mapping[str, str]] = {None: {name: name for name in outputs}}
        self.consumers: dict[str, list[tuple[Step | None, str]]] = {name: [(None, name)] for name in outputs}
        self.outputs: dict[Step, tuple[str, ...]] = {}
        self.following: dict[Step, set[Step]] = {}
        self.downstream: dict[Step, set[Step]] = {}
        for step in reversed(wiring.steps):
            wanted = tuple(name for name, tensor in step.outputs.items() if tensor in self.consumers)
            if not wanted:
                continue
            self.outputs[step], self.needs[step] = wanted, step.inputs
            following = {after for name in wanted for after, _ in self.consumers[step.outputs[name]] if after}
            self.following[step] = following
            self.downstream[step] = following.union(*(self.downstream[after] for after in following))
            for name, tensor in step.inputs.items():
                self.consumers.setdefault(tensor, []).append((step, name))
        self.entrances = [tensor for tensor in self.consumers if wiring.producer(tensor) is None]
        streamed = {after for step in self.outputs if step.decoupled for after in self.downstream[step]}
        self.once = [step for step in self.outputs if step not in streamed]
        """The steps that no stream feeds, which fire once for each request."""
        self.unprompted = [step for step in self.outputs if not step.inputs]


class Flow:
    """Holds one request's tensors between steps. After each call, start the `firings` and send the `results`."""

    def __init__(self, plan: EnsemblePlan, inputs: Tensors, sequencing: Sequencing) -> None:
        self._plan = plan
        self._sequencing = sequencing
        self._entries: dict[Step | None, dict[str, collections.deque[tuple[Any, Sequencing]]]] = {}
        self._fired: dict[Step, int] = {}
        self._passed_on: dict[Step, int] = {}
        self._early: dict[tuple[Step, int], tuple[Tensors, Sequencing]] = {}
        self.firings = [Firing(step, 0, {}, sequencing) for step in plan.unprompted]
        self.results: list[tuple[Tensors, Sequencing]] = []
        for tensor in plan.entrances:
            self._publish(tensor, inputs.get(tensor), sequencing)

    def deliver(self, firing: Firing, outputs: Tensors, parameters: Mapping[str, Any]) -> None:
        """Take one response of a step. An output that it lacks is passed on as absent."""
        step, sequencing = firing.step, firing.sequencing
        if parameters:
            sequence_id, start, end = sequencing
            get = parameters.get
            sequencing = (get("sequence_id", sequence_id), get("sequence_start", start), get("sequence_end", end))
        if len(outputs) > 1:
            outputs = _apart(outputs)
        if step.decoupled:
            self._pass_on(step, outputs, sequencing)
            return
        # Several instances can answer out of turn. Restoring it keeps streams in order and joins branches correctly.
        self._early[step, firing.number] = (outputs, sequencing)
        while (turn := (step, self._passed_on.get(step, 0))) in self._early:
            self._passed_on[step] = turn[1] + 1
            self._pass_on(step, *self._early.pop(turn))

    def foresee(self, step: Step, coming: Mapping[str, Any]) -> Tensors | None:
        """The inputs that a step will first fire with, if the ensemble's tensors in `coming` are all that it lacks."""
        if step in self._fired:
            return None
        queues, inputs = self._entries.get(step, {}), {}
        for name, tensor in self._plan.needs[step].items():
            if queues.get(name):
                inputs[name] = queues[name][0][0]
            elif tensor in coming:
                value, batched = coming[tensor], self._plan.wiring.batched_at_source(tensor)
                inputs[name] = value if batched == step.batched else _fit(value, step.dims[name], batched)
            else:
                return None
        return {name: value for name, value in inputs.items() if value is not None}

    def _pass_on(self, step: Step, outputs: Tensors, sequencing: Sequencing) -> None:
        for name in self._plan.outputs[step]:
            self._publish(step.outputs[name], outputs.get(name), sequencing)

    def _publish(self, tensor: str, value: Any, sequencing: Sequencing) -> None:
        wiring, consumers = self._plan.wiring, self._plan.consumers[tensor]
        if len(consumers) > 1 and isinstance(value, np.ndarray):
            value = read_only(value)
        batched = wiring.batched_at_source(tensor)
        for step, name in consumers:
            target = step or wiring
            fitted = value if value is None or batched == target.batched else _fit(value, target.dims[name], batched)
            needs = self._plan.needs[step]
            if len(needs) == 1:
                self._fire(step, {} if fitted is None else {name: fitted}, sequencing)
                continue
            if step not in self._entries:
                self._entries[step] = {need: collections.deque() for need in needs}
            queues = self._entries[step]
            queues[name].append((fitted, sequencing))
            if all(queues.values()):
                entries = {need: queue.popleft() for need, queue in queues.items()}
                changed = [entry[1] for entry in entries.values() if entry[1] != self._sequencing]
                present = {need: entry[0] for need, entry in entries.items() if entry[0] is not None}
                self._fire(step, present, changed[0] if changed else self._sequencing)

    def _fire(self, step: Step | None, inputs: Tensors, sequencing: Sequencing) -> None:
        if step is None:
            self.results.append((inputs, sequencing))
        else:
            number = self._fired.get(step, 0)
            self._fired[step] = number + 1
            self.firings.append(Firing(step, number, inputs, sequencing))


def _apart(outputs: Tensors) -> Tensors:
    """A model may return one array, or views of it, under several names. Those are shared too."""
    arrays = [(name, value) for name, value in outputs.items() if isinstance(value, np.ndarray)]
    pairs = itertools.combinations(arrays, 2)
    shared = {name for (first, a), (second, b) in pairs if np.may_share_memory(a, b) for name in (first, second)}
    return outputs | {name: read_only(outputs[name]) for name in shared}


def _fit(value: Any, dims: Shape, from_batched: bool) -> Any:
    """Cross between a model that batches and one that does not."""
    if not from_batched:
        return value.reshape((1, *value.shape)) if fits(value.shape, dims) else value
    return value.reshape(value.shape[1:]) if value.shape[:1] == (1,) and not fits(value.shape, dims) else value


T = TypeVar("T", bound=Hashable)


class Precedence(Generic[T]):
    """Queues in which the requests of one sequence wait, so that they reach each step in the order that they came."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, collections.OrderedDict[T, None]] = {}

    def enter(self, line: Hashable, item: T) -> None:
        self._lines.setdefault(line, collections.OrderedDict())[item] = None

    def first(self, line: Hashable) -> T:
        return next(iter(self._lines[line]))

    def leave(self, line: Hashable, item: T) -> T | None:
        """Returns the item whose turn has come by this, if any."""
        was_first = self.first(line) is item
        del self._lines[line][item]
        if not self._lines[line]:
            del self._lines[line]
            return None
        return self.first(line) if was_first else None
