"""Sequences, ragged batches, the queue and the response cache, as clients see them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from compatibility.side_by_side import differences as known
from compatibility.side_by_side.asking import Stream, infer, infer_call, metric_lines, output, tensor
from compatibility.side_by_side.models import A, B
from support.triton import wait_until

X = tensor("X", "INT32", [1, 1], [5])


def step(sequence, start=False, end=False):
    return {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}


@pytest.mark.parametrize(("ask", "fine", "refused"), [(infer, 200, 400), (infer_call, "OK", "INVALID_ARGUMENT")])
def test_sequences(both, ask, fine, refused):
    for parameters in (step(1, start=True), step(1), step(1, start=True), step(1, end=True), step(2, True, True)):
        both(ask("controls", X, parameters=parameters), fine)
    both(ask("controls", X), refused)
    both(ask("controls", X, parameters=step(0, start=True)), refused)
    both(ask("controls", X, parameters=step("", start=True)), refused)
    both(ask("controls", X, parameters=step(1)), refused)
    both(ask("controls", tensor("X", "INT32", [2, 1], [1, 2]), parameters=step(3, True, True)), refused)


def test_a_sequence_in_a_stream(both):
    both(Stream(*(infer_call("controls", X, parameters=step(4, it == 0, it == 2)) for it in range(3))), "OK")


def test_implicit_state(both):
    both(infer("total", X, parameters=step(1, start=True)), 200)
    both(infer_call("total", X, parameters=step("one", start=True)), "OK")
    both(infer("total", X, parameters=step(1)), 200, known.forgotten_state(10))
    both(infer("total", X, parameters=step("one", end=True)), 200, known.forgotten_state(10))
    both(infer("total", X, parameters=step(1, end=True)), 200, known.forgotten_state(15))
    both(infer("total", X, parameters=step(3, True, True), outputs=[output("AFTER")]), 400)
    both(infer("total", X, X | {"name": "BEFORE"}, parameters=step(3, True, True)), 400)


def test_ragged_requests_share_a_batch(both):
    calls = [infer_call("ragged", tensor("X", "INT32", [1, size], [7] * size)) for size in (1, 4, 2)]
    assert len(both(Stream(*calls), "OK")["events"]) == 3


def pending(server, model):
    return metric_lines(server)[f'nv_inference_pending_request_count{{model="{model}",version="1"}}']


def behind_a_held_request(folder, action):
    """Asks `action(server, pool)` while the model `queue` runs a request that ends only afterwards."""

    def ask(server):
        gate = folder / str(server.process.pid)
        with ThreadPoolExecutor() as pool:
            pool.submit(infer("queue", X, parameters={"gate": str(gate)}), server)
            try:
                wait_until(gate.with_suffix(".entered").exists)
                return action(server, pool)
            finally:
                gate.touch()

    return ask


def test_a_full_queue(both, tmp_path):
    def overfill(server, pool):
        """Triton takes requests off the queue ahead of time, so it is filled until one is refused."""
        for waiting in range(1, 9):
            future = pool.submit(infer("queue", X), server)
            wait_until(lambda f=future, n=waiting: f.done() or pending(server, "queue") == str(n))
            if future.done():
                return future.result()
        raise AssertionError("the queue took every request")

    both(behind_a_held_request(tmp_path, overfill), 503)


def test_a_timeout_in_the_queue(both, tmp_path):
    both(behind_a_held_request(tmp_path, lambda server, _: infer("queue", X, parameters={"timeout": 1})(server)), 503)


def test_priorities(both):
    for priority in (0, 1, 2, 3):
        both(infer("queue", X, parameters={"priority": priority}), 200)


def test_the_cache(both):
    def other(first):
        return A | {"data": [first, 0, 0, 0]}

    for ask, fine in ((infer, 200), (infer, 200), (infer_call, "OK")):
        both(ask("cached", other(1), B, id="7"), fine)
    both(infer("cached", other(1), B, outputs=[output("DIFFERENCE", classification=1), output("SUM")]), 200)
    both(infer("cached", other(2), B, outputs=[output("SUM")]), 200)
    both(infer("cached", other(2), B, outputs=[output("DIFFERENCE")]), 200, known.CACHED_OUTPUT)
    both(infer("cached", other(-1), B), 400)
    both(infer("cached", other(-1), B), 400, known.CACHED_ERROR)
