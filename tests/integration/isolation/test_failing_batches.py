"""A batch that fails: who fails with it, what it costs, and what its clients and the log are told."""

import concurrent.futures
import contextlib
import http.client
import json

import numpy as np
import pytest
from onnx import helper
from support.bystander import Bystander, serve_with_bystander
from support.onnx_models import build, onnx_file, tensor
from support.python_models import lines, source

from despina.testing import write_model

SIZE, SECRET = 64, 987_654_321
# A batch runs only when it is full.
DELAY = "max_queue_delay_microseconds: 600000000"
BATCHED = f"max_batch_size: {SIZE} dynamic_batching {{ {DELAY} }}"
TENSORS = """
input { name: "x" data_type: TYPE_INT64 dims: 1 }
output { name: "y" data_type: TYPE_INT64 dims: 1 }
"""
STATE = """state { input_name: "past" output_name: "next" data_type: TYPE_INT64 dims: 1
                   initial_state { data_type: TYPE_INT64 dims: 1 zero_data: true } }"""

FUNCTION = """
import despina

@despina.model(max_batch_size={size})
def {name}(x: list[int]) -> list[int]:
    with open({runs!r}, "a") as file:
        print(len(x), file=file)
    if max(x) >= 1000:
        raise ValueError(f"{name} cannot take {{max(x)}}")
    return x
"""
PYTHON = """
def execute(self, requests):
    raise ValueError(f"cannot take {max(values(request, 'x').item() for request in requests)}")
"""


def lookup(with_state):
    """y = x, or the sum of a sequence's x. From 1,000 up, the run fails with an error that quotes x."""
    x, y, past, following = (tensor(name, "INT64", [None, 1]) for name in ("x", "y", "past", "next"))
    table = {"table": np.arange(1000)}
    if not with_state:
        return onnx_file(build([helper.make_node("Gather", ["table", "x"], ["y"])], [x], [y], table))
    nodes = [
        helper.make_node("Gather", ["table", "x"], ["found"]),
        helper.make_node("Add", ["past", "found"], ["y"]),
        helper.make_node("Identity", ["y"], ["next"]),
    ]
    return onnx_file(build(nodes, [x, past], [y, following], table))


def sequences(strategy, state=""):
    batching = f"max_sequence_idle_microseconds: 600000000 {strategy} {state}"
    return f"{TENSORS} instance_group {{ count: 1 }} max_batch_size: {SIZE} sequence_batching {{ {batching} }}"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("failing")


@pytest.fixture(scope="module")
def server(root):
    models = root / "models"
    write_model(models, "onnx", TENSORS + BATCHED, lookup(False))
    write_model(models, "oldest", sequences(f"oldest {{ {DELAY} }}", STATE), lookup(True))
    write_model(models, "direct", sequences(f"direct {{ {DELAY} minimum_slot_utilization: 1 }}", STATE), lookup(True))
    write_model(models, "own_state", sequences(f"oldest {{ {DELAY} }}"), lookup(False))
    write_model(models, "python", f'backend: "python" {TENSORS} {BATCHED}', {"1/model.py": source(PYTHON)})
    for name in ("picky", "hopeless"):
        code = FUNCTION.format(name=name, size=SIZE, runs=str(root / name))
        write_model(models, name, f'backend: "function" {BATCHED}', {"1/model.py": code})
    with serve_with_bystander(models) as server, Bystander(server):
        yield server


def batch(server, model, values, **flags):
    """For each value, its answer or its error's text. With `flags`, each is a step of its own sequence."""

    def ask(number, value):
        body = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1, 1], "data": [value]}]}
        if flags:
            body["parameters"] = {"sequence_id": number + 1, **flags}
        with contextlib.closing(http.client.HTTPConnection(server.http, timeout=120)) as connection:
            connection.request("POST", f"/v2/models/{model}/infer", json.dumps(body))
            reply = json.load(connection.getresponse())
        return reply.get("error") or reply["outputs"][0]["data"][0]

    with concurrent.futures.ThreadPoolExecutor(SIZE) as pool:
        return list(pool.map(ask, range(SIZE), values))


ONE_BAD = [*range(SIZE - 1), SECRET]


@pytest.mark.parametrize("model", ["onnx", "picky"])
def test_bad_requests_fail_alone(server, model):
    *good, bad = batch(server, model, ONE_BAD)
    assert good == ONE_BAD[:-1] and str(SECRET) in bad
    values = [number if number >= 7 else SECRET + number for number in range(SIZE)]
    for value, answer in zip(values, batch(server, model, values), strict=True):
        assert answer == value if value < 1000 else str(value) in answer


def test_a_model_that_always_raises_costs_about_one_run_a_batch(server, root):
    for _ in range(8):
        values = range(SECRET, SECRET + SIZE)
        for value, error in zip(values, batch(server, "hopeless", values), strict=True):
            assert str(value) in error or ("log has the details" in error and "98765" not in error)
    runs = [int(rows) for rows in lines(root / "hopeless")]
    assert runs.count(SIZE) == 8 and set(runs) == {1, SIZE}
    assert runs.count(1) <= 24  # It is 10, unless a busy machine leaves 10 s between two batches.
    server.wait_for_log("hopeless cannot take")
    assert "model 'hopeless': " in server.log
    assert 1 <= server.log.count("in hopeless") <= 2


@pytest.mark.parametrize("model", ["oldest", "direct"])
def test_a_bad_step_fails_alone_where_the_server_keeps_the_state(server, model):
    assert batch(server, model, [5] * SIZE, sequence_start=True) == [5] * SIZE
    *good, bad = batch(server, model, ONE_BAD, sequence_start=False)
    assert good == [5 + value for value in ONE_BAD[:-1]] and str(SECRET) in bad
    assert batch(server, model, [1] * SIZE, sequence_end=True) == [*(6 + value for value in ONE_BAD[:-1]), 6]


@pytest.mark.parametrize(
    ("model", "flags", "secret"),
    [("python", {}, 111_222_333), ("own_state", {"sequence_start": True, "sequence_end": True}, 444_555_666)],
)
def test_only_the_log_has_the_details_of_a_batch_that_fails_as_a_whole(server, model, flags, secret):
    for error in batch(server, model, [*range(SIZE - 1), secret], **flags):
        assert "log has the details" in error and str(secret) not in error
    server.wait_for_log(str(secret))
