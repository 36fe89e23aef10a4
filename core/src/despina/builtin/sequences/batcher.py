"""The sequence batcher. A sequence waits in the backlog, then holds one slot of one instance until it ends."""

import collections
import itertools
import logging
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from despina.builtin.sequences.controls import Controls
from despina.builtin.sequences.slots import Direct, InstanceSlots, Oldest, Ready, Sequence, Slots
from despina.plugins.errors import Cancelled, Error, InvalidArgument, Unavailable, Unsupported, as_error, quote
from despina.plugins.gateway import Request, Response
from despina.plugins.scheduling import Deadlines, Scheduler, queue_full, sooner
from despina.plugins.tensors import Array, on_host

log = logging.getLogger("despina")

DEFAULT_BACKLOG = 32_768
_ID_BYTES = 128
_REMEMBERED = 4096  # How many lost sequences can be told what became of them.


class _Step(NamedTuple):
    sequence: Sequence
    outputs: tuple[str, ...]  # What the caller asked for, before state outputs were added.


class SequenceBatcher(Scheduler):
    """Owns a version's open sequences: their slots, their waiting steps and their implicit state.

    `Slots` says who holds each slot, a strategy forms an instance's batches, and `Controls` makes the tensors.
    """

    observes_results = True

    def __init__(
        self,
        config: Mapping[str, Any],
        instances: int,
        *,
        initial_state: Mapping[str, Array] | None = None,
        max_backlog: int = DEFAULT_BACKLOG,
    ) -> None:
        super().__init__()
        batching = config["sequence_batching"]
        max_rows = max(1, config["max_batch_size"])
        self._model = config["name"]
        self.controls = Controls(config, initial_state or {})
        self._strategy: Oldest | Direct
        if "oldest" in batching:
            self._strategy = Oldest(batching["oldest"], max_rows)
        else:
            self._strategy = Direct(batching.get("direct", {}), max_rows)
        self._idle_limit = (batching.get("max_sequence_idle_microseconds") or 1_000_000) * 1000
        self._iterative = batching.get("iterative_sequence", False)
        decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        # A stream that carries no state need not hold up the next step.
        self._over_at_release = decoupled and not self._iterative and not self.controls.state_outputs
        self._max_backlog = max_backlog
        self._live: dict[Hashable, Sequence] = {}
        self._lost: collections.OrderedDict[Hashable, str] = collections.OrderedDict()
        self._steps: dict[Request, _Step] = {}
        self._slots = Slots(self._strategy.slots, instances)
        self._instances = self._slots.instances
        self._backlog = Ready()
        self._backlog_deadlines: Deadlines[Sequence] = Deadlines()
        self._idle: collections.OrderedDict[Sequence, int] = collections.OrderedDict()
        self._waiting = self._backlogged = self._now = 0
        self._due: int | None = None
        self._generated = itertools.count()

    def __len__(self) -> int:
        return self._waiting

    @property
    def open_sequences(self) -> int:
        return len(self._live)

    def holds_sequence(self, sequence_id: int | str) -> bool:
        return sequence_id in self._live

    def warm_up_inputs(self) -> dict[str, Array]:
        return self.controls.inputs(self.controls.generated_id(0), True, True, True) | self.controls.initial

    def append(self, request: Request, now: int) -> None:
        self._now = now
        name = self._name_of(request)
        sequence = self._live.get(name)
        if sequence is None and not request.sequence_start:
            fate = f"; {self._lost[name]}" if name in self._lost else ""
            raise InvalidArgument(
                f"inference request for sequence {_show(request.sequence_id)} to model '{self._model}' must specify "
                f"the START flag on the first request of the sequence{fate}"
            )
        waits = self._slots.free_slot() is None if sequence is None else sequence.slot < 0
        if waits and self._backlogged >= self._max_backlog:
            error = queue_full(request, f"{self._backlogged} requests wait for a sequence slot")
            if sequence is not None:
                self._abort(sequence, error, "one of its steps did not fit in the backlog")
            raise error
        if sequence is None:
            sequence = self._live[name] = Sequence(name)
            self._lost.pop(name, None)
            self._backlog[sequence] = None
        elif request.sequence_start:
            log.warning("sequence %s of model '%s' starts again before it has ended", quote(name), self._model)
        self._steps[request] = _Step(sequence, request.outputs)
        sequence.steps.append(request)
        self._waiting += 1
        if request.sequence_end and not self._iterative:
            self._close(sequence)
        if sequence.slot >= 0:
            self._advance(sequence)
        else:
            self._backlogged += 1
            if request.timeout_us:
                self._backlog_deadlines.add(sequence, now + request.timeout_us * 1000)
            self._promote()

    def _name_of(self, request: Request) -> Hashable:
        if request.rows != 1:
            raise InvalidArgument(
                f"inference request to model '{self._model}' must specify batch-size 1 due to requirements of "
                "sequence batcher"
            )
        if isinstance(request.sequence_id, str) and len(request.sequence_id.encode(errors="replace")) > _ID_BYTES:
            raise Unsupported(f"string correlation ID cannot be longer than {_ID_BYTES} characters (bytes of UTF-8)")
        if request.sequence_id:
            self.controls.check_id(request.sequence_id)
            return request.sequence_id
        if not self._iterative:
            raise InvalidArgument(
                f"inference request to model '{self._model}' must specify a non-zero or non-empty correlation ID; "
                "set the request parameter 'sequence_id'"
            )
        number = next(self._generated)
        request.sequence_id, request.sequence_start = self.controls.generated_id(number), True
        return ("generated", number)

    def next_batch(self, instance: int, now: int) -> list[Request]:
        self._now = now
        if not (ready := self._instances[instance].ready):
            return []
        rows, reason, due = self._strategy.choose(ready, now)
        self._due = sooner(self._due, due)
        steps = {sequence: self._dispatch(sequence) for sequence in rows if sequence is not None}
        if not steps:
            return []
        self.cuts[reason] += 1
        pattern = next(iter(steps.values()))
        return [self.controls.filler(pattern) if sequence is None else steps[sequence] for sequence in rows]

    def _dispatch(self, sequence: Sequence) -> Request:
        del self._instances[sequence.instance].ready[sequence]
        request = sequence.running = sequence.steps.popleft()
        sequence.unanswered.add(request)
        self._waiting -= 1
        if request.sequence_start:
            sequence.state = dict(self.controls.initial)
        flags = self.controls.inputs(request.sequence_id, request.sequence_start, request.sequence_end, True)
        request.inputs = {**request.inputs, **flags, **sequence.state}
        request.outputs += tuple(name for name in self.controls.state_outputs if name not in request.outputs)
        if sequence.closed and not sequence.steps:
            self._release_slot(sequence)
        return request

    def batch_finished(self, instance: int, batch: list[Request], now: int) -> None:
        self._now = now
        if not self._over_at_release:
            return
        for request in batch:
            if (step := self._steps.get(request)) is not None and step.sequence.running is request:
                step.sequence.running = None
                self._advance(step.sequence)

    def responded(self, request: Request, response: Response, now: int) -> None:
        self._now = now
        if (step := self._steps.get(request)) is None:
            return
        sequence = step.sequence
        for output, name in self.controls.state_outputs.items():
            if output in response.outputs:
                tensor = response.outputs[output] if output in step.outputs else response.outputs.pop(output)
                if output in step.outputs and not request.keep_on_device:
                    _bring_to_host(response, output)
                if response.error is None:
                    sequence.state[name] = self.controls.next_state(output, tensor)
        if not response.final:
            return
        del self._steps[request]
        sequence.unanswered.discard(request)
        if self._iterative:
            if request in sequence.steps:  # It was rescheduled, and then ended after all.
                sequence.steps.remove(request)
                self._waiting -= 1
            self._abort(sequence, InvalidArgument(f"the iterative sequence of model '{self._model}' has ended"), "")
        if sequence.running is request:
            sequence.running = None
        self._advance(sequence)

    def reschedule(self, request: Request, now: int) -> None:
        self._now = now
        if not request.sequence_id:
            self.dropped.append((request, Cancelled("a filler runs only once")))
        step = self._steps.get(request)
        if step is None or step.sequence.running is not request:
            return
        sequence = step.sequence
        sequence.running = None
        if sequence.closed:
            del self._steps[request]
            self.dropped.append((request, Cancelled("the request's sequence was cancelled")))
            return
        request.sequence_start = request.sequence_end = False
        sequence.steps.appendleft(request)
        self._waiting += 1
        self._advance(sequence)

    def cancel(self, request: Request) -> None:
        if (step := self._steps.get(request)) is None:
            return
        sequence = step.sequence
        if request in sequence.unanswered and not self._iterative:
            return  # The model has it, and what the model answers decides the state.
        # Steps ahead of it in a slot still run.
        keep = sequence.steps.index(request) if sequence.slot >= 0 and request in sequence.steps else 0
        self._abort(sequence, Cancelled("the request's sequence was cancelled"), "it was cancelled", keep)

    def expire(self, now: int) -> None:
        self._now, self._due = now, None
        while self._idle and next(iter(self._idle.values())) + self._idle_limit <= now:
            fate = f"it expired after {self._idle_limit // 1000} microseconds idle (max_sequence_idle_microseconds)"
            self._abort(next(iter(self._idle)), Unavailable(fate), fate)
        for sequence in self._backlog_deadlines.due(now):
            error = Unavailable(
                f"timeout of the corresponding sequence has been expired: '{self._model}' had no free slot"
            )
            self._abort(sequence, error, "it timed out waiting for a slot")

    def instance_of(self, request: Request) -> int | None:
        step = self._steps.get(request)
        return step.sequence.instance if step is not None and step.sequence.slot >= 0 else None

    def wake_at(self) -> int | None:
        idle = next(iter(self._idle.values())) + self._idle_limit if self._idle else None
        return sooner(sooner(self._due, idle), self._backlog_deadlines.earliest())

    def instance_down(self, instance: int, error: Error) -> None:
        """Whatever the instance remembered of its sequences is gone, so they cannot go on."""
        self._instances[instance].down = True
        for sequence in list(self._instances[instance].holders):
            self._abort(sequence, error, f"it was lost when {error.message}")

    def instance_up(self, instance: int, now: int) -> None:
        self._now = now
        self._instances[instance].down = False
        self._promote()

    def add_instance(self, instance: int, now: int) -> None:
        self._instances[instance] = InstanceSlots()
        self.instance_up(instance, now)

    def retire_instance(self, instance: int) -> None:
        self._instances[instance].retired = True

    def needs_instance(self, instance: int) -> bool:
        return bool(self._instances[instance].holders)

    def drop_all(self, error: Error) -> None:
        for sequence in [
            *self._backlog,
            *(sequence for slots in self._instances.values() for sequence in slots.holders),
        ]:
            self._abort(sequence, error, error.message)

    def _advance(self, sequence: Sequence) -> None:
        """Bring a sequence that has a slot up to date: its next step is ready, or it is idle, or it frees the slot."""
        if sequence.slot < 0:
            return
        self._idle.pop(sequence, None)
        ready = self._instances[sequence.instance].ready
        if not sequence.steps:
            ready.pop(sequence, None)
            if sequence.closed:
                self._release_slot(sequence)
            elif not sequence.unanswered:
                self._idle[sequence] = self._now
        elif sequence.running is None and sequence not in ready:
            step = sequence.steps[0]
            state = self.controls.initial if step.sequence_start else sequence.state
            sequence.key = (step.key, *[tensor.shape for tensor in state.values()])
            sequence.arrived = self._now
            ready[sequence] = None

    def _close(self, sequence: Sequence) -> None:
        sequence.closed = True
        if self._live.get(sequence.name) is sequence:
            del self._live[sequence.name]

    def _abort(self, sequence: Sequence, error: Error, fate: str, keep: int = 0) -> None:
        """End a sequence early, dropping all but the first `keep` of its waiting steps."""
        if fate and not sequence.closed:
            self._lost[sequence.name] = fate
            if len(self._lost) > _REMEMBERED:
                self._lost.popitem(last=False)
        self._close(sequence)
        if sequence in self._backlog:
            self._leave_backlog(sequence)
        doomed = [sequence.steps.pop() for _ in range(len(sequence.steps) - keep)]
        self._waiting -= len(doomed)
        for request in reversed(doomed):
            del self._steps[request]
            self.dropped.append((request, error))
        self._advance(sequence)

    def _promote(self) -> None:
        """Move sequences from the backlog into free slots."""
        while self._backlog and (free_slot := self._slots.free_slot()) is not None:
            sequence = next(iter(self._backlog))
            self._leave_backlog(sequence)
            self._slots.assign(sequence, free_slot)
            self._advance(sequence)

    def _leave_backlog(self, sequence: Sequence) -> None:
        del self._backlog[sequence]
        self._backlog_deadlines.discard(sequence)
        self._backlogged -= len(sequence.steps)

    def _release_slot(self, sequence: Sequence) -> None:
        self._slots.release(sequence)
        self._promote()


def _bring_to_host(response: Response, output: str) -> None:
    """A state stays on its device, also when the caller has asked to see it."""
    try:
        response.outputs[output] = on_host(response.outputs[output])
    except Exception as error:
        response.outputs, response.error = {}, as_error(error)


def _show(sequence_id: int | str) -> str:
    return quote(sequence_id).strip("'")
