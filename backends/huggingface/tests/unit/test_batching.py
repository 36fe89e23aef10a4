import logging
import queue
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.backend import Cancelled, InvalidArgument
from despina_huggingface.batching import BatchLimits, Item, LengthQueue
from despina_huggingface.pool import BatchPool
from despina_huggingface.tasks.base import UNFINISHED, Task, Work

LIMITS = BatchLimits(tokens=100, padding=4)


def add(waiting, name, *lengths):
    waiting.append(name, [Item(length, name) for length in lengths])


@given(st.lists(st.lists(st.tuples(st.integers(1, 130), st.booleans()), min_size=1, max_size=9), max_size=6))
def test_every_item_runs_once_within_the_limits(requests):
    waiting, items = LengthQueue(), [[Item(length, None, kind=kind) for length, kind in each] for each in requests]
    for each in items:
        waiting.append(None, each)
    ran = []
    while waiting.jobs:
        ran += (batch := waiting.next_batch(LIMITS))
        padded = len(batch) * max(item.length for item in batch)
        assert padded <= LIMITS.tokens or len(batch) == 1
        assert padded - sum(item.length for item in batch) <= LIMITS.padding * (len(batch) - 1)
        assert len({item.kind for item in batch}) == 1
    assert sorted(map(id, ran)) == sorted(id(item) for each in items for item in each)
    assert waiting.tokens == 0


def test_rows_of_like_length_share_a_batch_across_requests():
    add(waiting := LengthQueue(), "first", 10, 90)
    add(waiting, "second", 11, 50)
    assert [[item.length for item in waiting.next_batch(LIMITS)] for _ in range(3)] == [[90], [50], [10, 11]]


def test_neither_a_long_request_nor_a_stream_of_short_ones_starves_the_other():
    add(waiting := LengthQueue(), "long", *[100] * 1000)
    served = {"long": 0, "short": 0}
    waited = longest_wait = 0
    for _ in range(300):
        if len(waiting.jobs) == 1:
            add(waiting, "short", 10)
        (item,) = waiting.next_batch(LIMITS)
        served[item.data] += item.length
        waited = waited + 1 if item.data == "long" else 0
        longest_wait = max(longest_wait, waited)
    assert longest_wait == 1
    assert served["long"] == pytest.approx(served["short"], rel=0.2)


class Doubler(Task):
    """It fails a whole batch for one bad row, and holds each batch until it is let go."""

    reads_text = False

    def __init__(self):
        self.batches, self.go = queue.SimpleQueue(), threading.Event()

    def split(self, inputs, parameters):
        items = [Item(1, value, row) for row, value in enumerate(inputs["x"])]
        return Work(len(items), items, lambda: {"y": np.array([item.result for item in items])})

    def run(self, items):
        self.batches.put([item.data for item in items])
        self.go.wait()
        if any(item.data < 0 for item in items):
            raise InvalidArgument("it is negative")
        return [2 * item.data for item in items]


def request(*values):
    ends = queue.SimpleQueue()
    return SimpleNamespace(
        inputs={"x": values}, parameters={}, cancelled=False, ends=ends, send=ends.put, fail=ends.put
    )


def test_a_bad_row_or_a_cancellation_ends_only_its_own_request():
    pool = BatchPool(task := Doubler(), LIMITS, 1, logging.getLogger("test"))
    pool.open()
    first, good, bad, gone = request(1), request(2, 3), request(4, -5, -6), request(7)
    pool.submit([first], lambda *_: None)
    assert task.batches.get(timeout=60) == [1]
    pool.submit([good, bad, gone], lambda *_: None)
    gone.cancelled = True
    task.go.set()
    pool.close()
    assert task.batches.get_nowait() == [2, 3, 4, -5, -6]
    assert [each.ends.qsize() for each in (first, good, bad, gone)] == [1] * 4
    assert good.ends.get()["y"].tolist() == [4, 6]
    assert str(bad.ends.get()) == "row 1: it is negative"
    assert isinstance(gone.ends.get(), Cancelled)


class Listener(Doubler):
    """A value is a recording of that many parts. It hears one part each time that it is let go."""

    def __init__(self):
        self.batches, self.go = queue.SimpleQueue(), threading.Semaphore(0)

    def run(self, items):
        (item,) = items
        self.batches.put(item.data)
        self.go.acquire()
        item.data -= 1
        return [UNFINISHED if item.data else 0]


def test_long_recordings_on_every_thread_give_way_to_a_new_one():
    pool = BatchPool(task := Listener(), BatchLimits(tokens=1, padding=0), 2, logging.getLogger("test"))
    pool.open()
    requests = [request(100), request(100), request(1)]
    try:
        pool.submit(requests[:2], lambda *_: None)
        task.go.release(20)
        assert min(task.batches.get(timeout=60) for _ in range(22)) > 1
        pool.submit(requests[2:], lambda *_: None)
        task.go.release()
        assert task.batches.get(timeout=60) == 1
    finally:
        task.go.release(200)
        pool.close()
    assert [each.ends.get_nowait()["y"].tolist() for each in requests] == [[0]] * 3
