"""`BatchSplitter`'s budget, and `TracebackLimiter`."""

import logging
import random
from types import SimpleNamespace

import pytest

from despina.backend import BatchSplitter, Error, Response, failures


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(failures, "time", clock)
    return clock


class Model:
    """It fails on any part that has a bad request."""

    def __init__(self, **config):
        context = SimpleNamespace(name="m", config=config, logger=logging.getLogger("test"))
        self.splitter = BatchSplitter(context, lambda exception: Error("its own"))
        self.runs = 0

    def outcomes(self, size, bad, sequence_ids=None):
        def run(part):
            self.runs += 1
            if any(request.number in bad for request in part):
                raise ValueError
            return [Response({"y": request.number}) for request in part]

        ids = sequence_ids or [0] * size
        requests = [SimpleNamespace(number=number, sequence_id=ids[number]) for number in range(size)]
        responses = self.splitter.answer(requests, ValueError(), run)
        return [each["y"] if each.error is None else each.error.message for each in responses]


def expected(size, bad):
    return ["its own" if number in bad else number for number in range(size)]


def test_one_bad_request_fails_alone_wherever_it_is(clock):
    model = Model()
    for size in (2, 3, 7, 64):
        for bad in range(size):
            model.runs = 0
            assert model.outcomes(size, {bad}) == expected(size, {bad})
            assert model.runs <= 14


def test_a_quarter_of_the_requests_may_be_bad(clock):
    model, choose = Model(), random.Random(0)
    for _ in range(100):
        bad = set(choose.sample(range(64), 16))
        assert model.outcomes(64, bad) == expected(64, bad)


def test_a_large_batch_has_a_budget(clock):
    model = Model()
    outcomes = model.outcomes(4096, set(range(1, 4096)))
    assert (model.runs, outcomes[0]) == (129, 0) and "shared with others" in outcomes[1]


def test_a_model_that_always_fails_is_seldom_tried_again_until_it_has_rested(clock):
    model = Model()
    for _ in range(100):
        model.outcomes(64, set(range(64)))
    assert model.runs == 8 + 25
    clock.now += 11
    assert model.outcomes(64, {0}) == expected(64, {0})


@pytest.mark.parametrize(("state", "runs"), [([], 0), ([{}], 1)])
def test_a_step_beside_empty_slots_gets_its_own_error(clock, state, runs):
    model = Model(sequence_batching={"state": state})
    assert (model.outcomes(3, {2}, [0, 0, 7])[2], model.runs) == ("its own", runs)


def test_a_repeated_exception_has_one_traceback_a_minute(clock, caplog):
    logger = logging.getLogger("test.limited")
    failures.limit_tracebacks(logger)

    def fail(number):
        try:
            raise ValueError(f"value {number}")
        except ValueError:
            logger.exception("run failed")

    for number in range(1000):
        fail(number)
    assert (len(caplog.records), caplog.text.count("Traceback")) == (20, 1)
    assert "run failed again: ValueError: value 5" in caplog.text
    clock.now += 61
    fail(1000)
    assert caplog.text.count("Traceback") == 2 and "(980 earlier failures were left out)" in caplog.text
