"""The sequence batcher on a fake clock: seeded random histories, then each rule alone."""

import collections
import itertools
import random

import numpy as np
import pytest
from support.fake_clock import MS, US, config, request

from despina.base.errors import Code, Error, InvalidArgument, Unavailable
from despina.base.records import Response
from despina.builtin.sequences.batcher import SequenceBatcher

CONTROLS = [
    {"name": "START", "control": [{"kind": "CONTROL_SEQUENCE_START", "int32_false_true": [0, 1]}]},
    {"name": "END", "control": [{"kind": "CONTROL_SEQUENCE_END", "bool_false_true": [False, True]}]},
    {"name": "READY", "control": [{"kind": "CONTROL_SEQUENCE_READY", "fp32_false_true": [-1, 2]}]},
    {"name": "ID", "control": [{"kind": "CONTROL_SEQUENCE_CORRID", "data_type": "TYPE_INT32"}]},
]
STATE = [{"input_name": "SUM", "output_name": "NEXT", "data_type": "TYPE_INT64", "dims": [1]}]
IDLE = 1000 * MS


def batcher(instances=1, max_rows=2, backlog=100, extra=None, **fields):
    made = config(max_batch_size=max_rows, sequence_batching={"control_input": CONTROLS, **fields}, **extra or {})
    return SequenceBatcher(made, instances, max_backlog=backlog)


def step(sequence, flags="", x=0, now=0, **fields):
    marks = {"sequence_id": sequence, "sequence_start": "S" in flags, "sequence_end": "E" in flags}
    return request(now, {"X": np.array([[x]])}, **marks, **fields)


def send(scheduler, *arguments, now=0, **fields):
    scheduler.append(made := step(*arguments, now=now, **fields), now)
    return made


def finish(scheduler, instance, batch, now=0):
    for each in batch:
        scheduler.responded(each, Response(), now)
    scheduler.batch_finished(instance, batch, now)


def run(scheduler, instance=0, now=0):
    """The sequence id in each row of the next batch, which is then answered."""
    finish(scheduler, instance, batch := scheduler.next_batch(instance, now), now)
    return [each.inputs["ID"].item() for each in batch]


class Conversation:
    """What a client knows of one sequence. Ids are reused; these are not."""

    def __init__(self):
        self.waiting, self.total, self.place, self.busy, self.over = collections.deque(), 0, None, False, False


class World:
    def __init__(self, rng):
        self.rng, self.now = rng, 0
        self.max_rows, self.direct = rng.choice([1, 2, 4]), rng.random() < 0.5
        delay = {"max_queue_delay_microseconds": rng.choice([0, 40])}
        direct = {"direct": {"minimum_slot_utilization": rng.choice([0, 0.75]), **delay}}
        oldest = {"oldest": {"max_candidate_sequences": rng.choice([0, 1, 6]), **delay}}
        self.running = {index: [] for index in range(rng.randint(1, 3))}
        self.scheduler = batcher(
            len(self.running),
            self.max_rows,
            rng.choice([3, 100]),
            state=STATE,
            max_sequence_idle_microseconds=rng.choice([150, 10_000]),
            **direct if self.direct else oldest,
        )
        self.retired, self.live, self.owners, self.ended = set(), {}, {}, collections.Counter()

    def arrive(self):
        rng = self.rng
        name = rng.randint(1, 7)
        fresh = not self.scheduler.holds_sequence(name)
        flags = "S" * (rng.random() < (0.9 if fresh else 0.05)) + "E" * (rng.random() < 0.2)
        each = step(name, flags, rng.randrange(1000), self.now, key=rng.choice("AAAAB"))
        each.timeout_us = rng.choice([0, 0, 0, 100])
        try:
            self.scheduler.append(each, self.now)
        except InvalidArgument:
            assert fresh and not each.sequence_start
        except Unavailable:
            assert not self.scheduler.holds_sequence(name)
        else:
            assert each.sequence_start or not fresh
            if fresh:
                self.live[name] = Conversation()
            self.owners[each] = self.live[name]
            self.live[name].waiting.append(each)

    def cancel(self):
        if self.owners:
            self.scheduler.cancel(self.rng.choice(list(self.owners)[-8:]))

    def resize(self):
        if len(active := sorted(self.running.keys() - self.retired)) > 1 and self.rng.random() < 0.5:
            self.retired.add(index := self.rng.choice(active))
            self.scheduler.retire_instance(index)
        else:
            self.running[index := len(self.running)] = []
            self.scheduler.add_instance(index, self.now)

    def crash(self):
        index = self.rng.choice(list(self.running))
        batch, self.running[index] = self.running[index], []
        self.scheduler.batch_finished(index, batch, self.now)
        self.scheduler.instance_down(index, Error("it crashed"))
        for each in batch:
            self.scheduler.responded(each, Response(error=Error("it crashed")), self.now)
            if each in self.owners:
                self.ended[each] += 1
        for conversation in self.owners.values():
            conversation.over |= conversation.place is not None and conversation.place[0] == index
        self.scheduler.instance_up(index, self.now)

    def work(self, index=None):
        index = self.rng.choice(list(self.running)) if index is None else index
        batch, self.running[index] = self.running[index], []
        for each in batch:
            response = Response({"NEXT": each.inputs["SUM"] + each.inputs["X"]})
            self.scheduler.responded(each, response, self.now)
            if each in self.owners:
                assert not response.outputs
                self.owners[each].busy = False
                self.ended[each] += 1
        self.scheduler.batch_finished(index, batch, self.now)
        if index not in self.retired or self.scheduler.needs_instance(index):
            self.running[index] = batch = self.scheduler.next_batch(index, self.now)
            assert len(batch) <= self.max_rows
            assert len({each.key for each in batch if each in self.owners}) <= 1
            for row, each in enumerate(batch):
                self.check(each, (index, row if self.direct else None))

    def check(self, each, place):
        seen = [each.inputs[name].item() for name in ("START", "END", "READY", "ID")]
        if each not in self.owners:
            assert self.direct and seen == [0, False, -1, 0] and not each.inputs["SUM"].any()
            return
        conversation = self.owners[each]
        assert seen == [each.sequence_start, each.sequence_end, 2, each.sequence_id]
        assert conversation.waiting.popleft() is each, "a sequence keeps its order"
        assert not conversation.busy and not conversation.over
        assert conversation.place in (None, place), "a sequence keeps its instance and its row"
        conversation.total *= not each.sequence_start
        assert each.inputs["SUM"].item() == conversation.total, "no state leaks"
        conversation.total += each.inputs["X"].item()
        conversation.place, conversation.busy = place, True

    def settle(self):
        self.scheduler.expire(self.now)
        for each, _ in self.scheduler.dropped:
            waiting = self.owners[each].waiting
            later = list(itertools.dropwhile(lambda other, each=each: other is not each, waiting))
            assert set(later) <= {other for other, _ in self.scheduler.dropped}, "no step runs after a lost one"
            waiting.remove(each)
            self.ended[each] += 1
        self.scheduler.dropped.clear()
        assert len(self.scheduler) == sum(len(conversation.waiting) for conversation in set(self.owners.values()))


@pytest.mark.parametrize("seed", range(150))
def test_random_histories_keep_order_place_and_state(seed):
    world = World(rng := random.Random(seed))
    actions = {world.arrive: 45, world.work: 50, world.cancel: 3, world.crash: 1, world.resize: 1}
    for action in rng.choices(list(actions), list(actions.values()), k=300):
        world.now += rng.choice([0, 1, 5, 20]) * US
        world.settle()
        action()
        world.settle()
    # With no more arrivals, its own alarms must bring it to rest.
    for _ in range(2000):
        for index in world.running:
            world.work(index)
        if not any(world.running.values()):
            if (alarm := world.scheduler.wake_at()) is None:
                break
            world.now = alarm
        world.settle()
    assert world.ended == collections.Counter(list(world.owners))
    assert world.scheduler.open_sequences == 0
    assert not any(map(world.scheduler.needs_instance, world.running))


def test_new_sequences_spread_over_instances_and_take_the_lowest_slot():
    scheduler = batcher(instances=2)
    for name in (1, 2, 3, 4, 5):
        send(scheduler, name, "S")
    assert (run(scheduler, 0), run(scheduler, 1)) == ([1, 3], [2, 4])
    send(scheduler, 4)
    assert run(scheduler, 1) == [0, 4]
    send(scheduler, 2, "E")
    assert [run(scheduler, 1), run(scheduler, 1)] == [[2], [5]]


def test_direct_serves_the_shape_that_has_waited_longest():
    scheduler = batcher()
    for flags in ("S", "", ""):
        send(scheduler, 1, flags, key="A")
    send(scheduler, 2, "S", key="B")
    assert [run(scheduler) for _ in range(4)] == [[1], [0, 2], [1], [1]]


def test_direct_waits_for_utilization_until_the_delay_is_over():
    scheduler = batcher(max_rows=10, direct={"minimum_slot_utilization": 0.3, "max_queue_delay_microseconds": 500})
    for name in (1, 2):
        send(scheduler, name, "S")
    assert (run(scheduler), scheduler.wake_at()) == ([], 500 * US)
    send(scheduler, 3, "S")
    assert run(scheduler) == [1, 2, 3]
    send(scheduler, 1)
    assert (run(scheduler, now=499 * US), run(scheduler, now=500 * US)) == ([], [1])


def test_a_filler_has_the_batchs_shape_tensors():
    scheduler = batcher(extra={"input": [{"name": "X", "dims": [1], "is_shape_tensor": True}]})
    for name in (1, 2):
        send(scheduler, name, "S")
    run(scheduler)
    send(scheduler, 2, x=7)
    assert [each.inputs["X"].item() for each in scheduler.next_batch(0, 0)] == [7, 7]


def test_idle_time_runs_from_the_last_response():
    scheduler = batcher()
    send(scheduler, 1, "S")
    batch = scheduler.next_batch(0, 0)
    scheduler.expire(3 * IDLE)
    finish(scheduler, 0, batch, 3 * IDLE)
    assert scheduler.wake_at() == 4 * IDLE
    scheduler.expire(4 * IDLE)
    with pytest.raises(InvalidArgument, match=r"START flag .*; it expired after 1000000 microseconds idle"):
        send(scheduler, 1, now=4 * IDLE)


def test_an_open_stream_neither_holds_up_the_next_step_nor_counts_as_idle():
    scheduler = batcher(extra={"model_transaction_policy": {"decoupled": True}})
    first, second = send(scheduler, 1, "S"), send(scheduler, 1)
    scheduler.batch_finished(0, scheduler.next_batch(0, 0), 0)
    assert run(scheduler) == [1] and second.inputs["READY"] == 2
    assert scheduler.wake_at() is None
    scheduler.responded(first, Response(), 5 * IDLE)
    assert scheduler.wake_at() == 6 * IDLE


def test_an_open_stream_with_state_holds_up_the_next_step_until_it_ends():
    scheduler = batcher(state=STATE, extra={"model_transaction_policy": {"decoupled": True}})
    first = send(scheduler, 1, "S")
    scheduler.batch_finished(0, scheduler.next_batch(0, 0), 0)
    second = send(scheduler, 1)
    assert not scheduler.next_batch(0, 0)
    scheduler.responded(first, Response({"NEXT": np.array([[5]])}), 0)
    assert scheduler.next_batch(0, 0) == [second] and second.inputs["SUM"] == 5


def test_the_backlog_is_bounded_and_a_sequence_that_overflows_it_is_lost_whole():
    scheduler = batcher(max_rows=1, backlog=2)
    seated, waiting = send(scheduler, 1, "S"), [send(scheduler, 2, "S"), send(scheduler, 2)]
    for name, flags in ((3, "S"), (2, "")):
        with pytest.raises(Unavailable, match="Exceeds maximum queue size"):
            send(scheduler, name, flags)
    assert [each for each, _ in scheduler.dropped] == waiting
    assert scheduler.next_batch(0, 0) == [seated]


def test_a_timeout_fails_a_whole_backlogged_sequence_and_does_nothing_in_a_slot():
    scheduler = batcher(max_rows=1)
    send(scheduler, 1, "S", timeout_us=1)
    waiting = [send(scheduler, 2, "S", timeout_us=900), send(scheduler, 2, timeout_us=50)]
    assert scheduler.wake_at() == 50 * US
    scheduler.expire(50 * US)
    assert [(each, error.code) for each, error in scheduler.dropped] == [(each, Code.UNAVAILABLE) for each in waiting]
    assert run(scheduler) == [1]


def test_cancelling_a_waiting_step_ends_the_sequence_there():
    scheduler = batcher()
    steps = [send(scheduler, 1, flags) for flags in ("S", "", "", "")]
    scheduler.cancel(steps[2])
    assert [(each, error.code) for each, error in scheduler.dropped] == [(each, Code.CANCELLED) for each in steps[2:]]
    assert [run(scheduler) for _ in range(3)] == [[1], [1], []]
    assert not scheduler.needs_instance(0)


def test_a_retired_instance_finishes_its_sequences_and_gets_no_more():
    scheduler = batcher()
    send(scheduler, 1, "S")
    scheduler.retire_instance(0)
    send(scheduler, 2, "S")
    send(scheduler, 1, "E")
    assert (run(scheduler), scheduler.needs_instance(0), run(scheduler), scheduler.needs_instance(0)) == (
        [1],
        True,
        [1],
        False,
    )
    scheduler.add_instance(1, 0)
    assert (run(scheduler, 0), run(scheduler, 1)) == ([], [2])


def test_an_iterative_request_is_batched_again_until_it_is_answered():
    scheduler = batcher(iterative_sequence=True, oldest={})
    first = send(scheduler, 0)
    assert scheduler.next_batch(0, 0) == [first] and first.inputs["START"] == 1
    # A client that happens to use the generated id has a sequence of its own.
    second = send(scheduler, first.sequence_id, "S")
    scheduler.reschedule(first, 0)
    assert scheduler.next_batch(0, 0) == [second, first] and first.inputs["START"] == 0
    scheduler.responded(second, Response(), 0)
    scheduler.cancel(first)
    scheduler.reschedule(first, 0)
    assert [(each, error.code) for each, error in scheduler.dropped] == [(first, Code.CANCELLED)]
    assert (len(scheduler), scheduler.open_sequences, scheduler.needs_instance(0)) == (0, 0, False)


def test_a_filler_that_its_model_reschedules_is_ended():
    scheduler = batcher(iterative_sequence=True)
    first, second = send(scheduler, 0), send(scheduler, 0)
    scheduler.next_batch(0, 0)
    scheduler.responded(first, Response(), 0)
    scheduler.reschedule(second, 0)
    filler, _ = scheduler.next_batch(0, 0)
    scheduler.reschedule(filler, 0)
    assert [each for each, _ in scheduler.dropped] == [filler] and len(scheduler) == 0


def test_a_state_that_is_also_a_reshaped_output_goes_back_in_the_models_shape():
    output = {"name": "NEXT", "data_type": "TYPE_INT64", "dims": [1, 1], "reshape": {"shape": [1]}}
    scheduler = batcher(state=STATE, extra={"output": [output]})
    first, second = send(scheduler, 1, "S", outputs=("NEXT",)), send(scheduler, 1)
    scheduler.next_batch(0, 0)
    scheduler.responded(first, response := Response({"NEXT": np.array([[[5]]])}), 0)
    scheduler.next_batch(0, 0)
    assert (response["NEXT"].tolist(), second.inputs["SUM"].tolist()) == ([[[5]]], [[5]])


@pytest.mark.parametrize("name", [2**31, -(2**31) - 1, "text"])
def test_an_id_that_the_control_cannot_hold_is_refused(name):
    with pytest.raises(InvalidArgument, match="'ID' data-type is 'INT32'"):
        send(batcher(), name, "S")
