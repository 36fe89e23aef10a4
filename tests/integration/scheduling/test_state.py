"""Implicit state. The Triton that can be installed keeps state for none of its backends, so numpy is the reference."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper
from support.loader import parameters, tensors
from support.onnx_models import build, onnx_file, tensor
from support.traffic import python_model

TENSORS = tensors("input", "X", datatype="INT32", dims=[1]) + tensors("output", "Y", datatype="INT32", dims=[-1])

# Both models append X to their state, and answer with it.
APPEND = build(
    [helper.make_node("Concat", ["PAST", "X"], ["NEXT"], axis=1), helper.make_node("Identity", ["NEXT"], ["Y"])],
    [tensor("X", "INT32", [None, 1]), tensor("PAST", "INT32", [None, None])],
    [tensor(name, "INT32", [None, None]) for name in ("Y", "NEXT")],
)
APPEND_IN_PYTHON = """
import os
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [self.step(*(pb.get_input_tensor_by_name(r, n).as_numpy() for n in ("PAST", "X"))) for r in requests]

    def step(self, past, x):
        if x.item() == -1:
            return pb.InferenceResponse(error=pb.TritonError("no"))
        if x.item() == -2:
            os._exit(1)
        return pb.InferenceResponse([pb.Tensor(name, np.concatenate([past, x], 1)) for name in ("Y", "NEXT")])
"""


def stateful(strategy, initial):
    initial = initial and f"initial_state {{ data_type: TYPE_INT32 dims: 2 {initial} }}"
    state = f'state {{ input_name: "PAST" output_name: "NEXT" data_type: TYPE_INT32 dims: -1 {initial} }}'
    return (
        f"max_batch_size: 3 sequence_batching {{ max_sequence_idle_microseconds: 600000000 {strategy} {state} }}"
        "instance_group { kind: KIND_CPU count: 2 }"
    )


def onnx(strategy, initial, extra=""):
    files = onnx_file(APPEND) | {"initial_state/past": np.array([8, 9], "<i4").tobytes()}
    return TENSORS + stateful(strategy, initial) + extra, files


MODELS = {
    "from_file": onnx("", 'data_file: "past"'),
    "from_zeros": onnx("oldest {}", "zero_data: true", parameters(**{"despina.hosting": "process"})),
    "undeclared": onnx("oldest { max_candidate_sequences: 8 }", ""),
    "python": python_model(stateful("", "zero_data: true"), APPEND_IN_PYTHON, TENSORS),
}
INITIAL = {"from_file": [8, 9], "from_zeros": [0, 0], "undeclared": [0], "python": [0, 0]}


@pytest.mark.parametrize("model", MODELS)
def test_interleaved_sequences_each_see_only_their_own_past(despina, model):
    rng = random.Random(model)

    def converse(values):
        # Each takes up the same id again as soon as it has ended, and restarts once on the way.
        name, past = despina.fresh(), []
        for index, x in enumerate(values):
            start, end = index in (0, 2, 5), index in (4, len(values) - 1)
            past = [*(INITIAL[model] if start else past), x]
            outputs = despina.ask(model, x, sequence_id=name, sequence_start=start, sequence_end=end)
            assert {key: array.tolist() for key, array in outputs.items()} == {"Y": [past]}

    conversations = [rng.choices(range(1000), k=rng.randint(6, 10)) for _ in range(10)]
    with ThreadPoolExecutor(10) as threads:
        list(threads.map(converse, conversations))


def test_a_failed_step_leaves_the_state_as_it_was(despina):
    despina.ask("python", 1, sequence_id=500, sequence_start=True)
    assert despina.ask("python", -1, sequence_id=500).code == "INTERNAL"
    assert despina.ask("python", 2, sequence_id=500, sequence_end=True)["Y"].tolist() == [[0, 0, 1, 2]]


def test_a_client_can_neither_send_nor_ask_for_the_state(despina):
    x, marks = np.zeros((1, 1), np.int32), {"sequence_id": 501, "sequence_start": True}
    refusal = despina.ask("python", {"X": x, "PAST": x}, **marks)
    assert refusal.code == "INVALID_ARGUMENT" and "unexpected inference input 'PAST'" in refusal.message
    assert despina.ask("python", 0, ["NEXT"], **marks).is_a("INVALID_ARGUMENT", "unexpected inference output")


def test_a_sequence_whose_worker_died_is_told_so_and_can_start_again(despina):
    despina.ask("python", 1, sequence_id=502, sequence_start=True)
    assert despina.ask("python", -2, sequence_id=502).code == "INTERNAL"
    assert "it was lost when" in despina.ask("python", 1, sequence_id=502).message
    outputs = despina.ask("python", 3, sequence_id=502, sequence_start=True, sequence_end=True)
    assert outputs["Y"].tolist() == [[0, 0, 3]]
