import io
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.loader import floats, parameters, tensors
from support.torch_models import scripted
from torch import Tensor

A, B = floats(5, 7), floats(1, 2)
IDS = tensors("input", "x", datatype="INT64", dims=[-1]) + tensors("output", "y", dims=[-1, 2])


class SubAdd(torch.nn.Module):
    def forward(self, left: Tensor, right: Tensor):
        return left - right, left + right


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(4, 2)

    def forward(self, x: Tensor):
        if x.numel() > 3:
            raise ValueError("at most three ids")
        return self.table(x)


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


@pytest.mark.parametrize(
    ("order", "left", "right"),
    [
        (["right", "left"], "left", "right"),
        (["INPUT__1", "any thing__0"], "any thing__0", "INPUT__1"),
        (["q", "p"], "q", "p"),
        (["KWARGS[right]", "ARGS[0]"], "ARGS[0]", "KWARGS[right]"),
        (["p", "START__1"], "p", "START__1"),
    ],
)
def test_inputs_go_by_name_then_index_then_order(loader, order, left, right):
    name = loader.load(scripted(SubAdd()), tensors("input", *order) + tensors("output", "difference"))
    assert loader.infer(name, {left: A, right: B})["difference"].tolist() == [4, 5]


@pytest.mark.parametrize("outputs", [["OUTPUT__1"], ["RESULT[1]"], ["first", "second"]])
def test_outputs_go_by_index_or_order(loader, outputs):
    name = loader.load(scripted(SubAdd()), tensors("input", "left", "right") + tensors("output", *outputs))
    assert loader.infer(name, {"left": A, "right": B})[outputs[-1]].tolist() == [6, 9]


@pytest.mark.parametrize(
    ("inputs", "output", "reason"),
    [
        (["left"], "y", "needs input 'right'"),
        (["right", "other"], "y", "'right' and 'other' both stand for 'right'"),
        (["left", "INPUT__2"], "y", "'INPUT__2' stands for number 2"),
        (["left", "right"], "OUTPUT__2", "the model's outputs are OUTPUT__0, OUTPUT__1"),
    ],
)
def test_names_that_do_not_fit_are_refused(loader, inputs, output, reason):
    assert reason in loader.refusal(scripted(SubAdd()), tensors("input", *inputs) + tensors("output", output))


def test_a_near_miss_that_goes_by_order_is_warned_about(loader):
    loader.load(scripted(SubAdd()), tensors("input", "Right", "Left") + tensors("output", "y"))
    assert "input 'Right' is taken for 'left'" in loader.server.log


def test_names_are_completed_from_forward(loader):
    blank = "{ data_type: TYPE_FP32 dims: 2 }"
    name = loader.load(scripted(SubAdd()), f"input [{blank}, {blank}] output {blank}")
    assert loader.infer(name, {"left": A, "right": B})["OUTPUT__0"].tolist() == [4, 5]


def test_with_no_config_the_error_lists_what_to_describe(loader):
    assert "input 'left', input 'right', output 'OUTPUT__0', output 'OUTPUT__1'" in loader.refusal(scripted(SubAdd()))


def test_dicts(loader):
    class Features(torch.nn.Module):
        def forward(self, features: dict[str, Tensor]):
            total = features["age"] + features["bonus"] if "bonus" in features else features["age"]
            return {"double": total * 2, "total": total}

    optional = 'input { name: "bonus" data_type: TYPE_FP32 dims: 2 optional: true }'
    name = loader.load(scripted(Features()), optional + tensors("input", "age") + tensors("output", "total"))
    assert loader.infer(name, {"age": A, "bonus": B})["total"].tolist() == [6, 9]
    assert loader.infer(name, {"age": A})["total"].tolist() == [5, 7]
    name = loader.load(scripted(Features()), tensors("input", "age") + tensors("output", "totl"))
    status, message = loader.failure(name, {"age": A})
    assert status == 500 and "no output 'totl'; did you mean 'total'?" in message


def test_tuples_lists_numbers_and_defaults(loader):
    class Nested(torch.nn.Module):
        def forward(
            self, pair: tuple[Tensor, Tensor], more: list[Tensor], times: int, mask: Tensor | None, shift: float = 0.5
        ):
            total = (pair[0] - pair[1] + more[0]) * times + shift
            if mask is not None:
                total = total * mask
            return Pair(total, total + 1), [total * 2], times + 1

    name = loader.load(
        scripted(Nested()),
        tensors("input", "ARGS[0][0]", "ARGS[0][1]", "KWARGS[more][0]")
        + tensors("input", "times", datatype="INT32", dims=[-1])
        + tensors("output", "high", "RESULT[1][0]")
        + tensors("output", "OUTPUT__3", datatype="INT32", dims=[1]),
    )
    inputs = {"ARGS[0][0]": A, "ARGS[0][1]": B, "KWARGS[more][0]": B, "times": np.array([2], np.int32)}
    answer = {key: value.tolist() for key, value in loader.infer(name, inputs).items()}
    assert answer == {"high": [11.5, 15.5], "RESULT[1][0]": [21, 29], "OUTPUT__3": [3]}
    status, message = loader.failure(name, inputs | {"times": np.array([2, 3], np.int32)})
    assert status == 400 and "input 'times' has 2 elements" in message


class Shout(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words]


def test_strings_keep_their_rows(loader):
    kind = {"datatype": "STRING", "dims": [-1]}
    config = "max_batch_size: 4\n" + tensors("input", "words", **kind) + tensors("output", "loud", **kind)
    name = loader.load(scripted(Shout()), config)
    answer = loader.infer(name, {"words": np.array([["é", "b"], ["", "a\0"]], object)})
    assert answer["loud"].tolist() == [["é!".encode(), b"b!"], [b"!", b"a\0!"]]
    status, message = loader.failure(name, {"words": np.array([[b"\xff"]], object)})
    assert status == 400 and "not UTF-8" in message


def test_strings_and_numbers_are_not_mixed_up(loader):
    assert "TYPE_STRING in the model" in loader.refusal(scripted(Shout()), IDS)
    config = tensors("input", "x", datatype="STRING") + tensors("output", "y")
    assert "must be a List[str]" in loader.refusal(scripted(Lookup()), config)


def test_bad_values_are_the_clients_fault(loader):
    name = loader.load(scripted(Lookup()), IDS)
    for ids, reason in {(9,): "index out of range", (0, 0, 0, 0): "at most three ids"}.items():
        status, message = loader.failure(name, {"x": np.array(ids)})
        assert status == 400 and reason in message and "Traceback" not in message


def test_an_empty_sequence_is_the_clients_fault(loader):
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.LSTM(2, 2)

        def forward(self, x: Tensor):
            return self.cell(x)[0]

    config = tensors("input", "x", dims=[-1, 2]) + tensors("output", "y", dims=[-1, 2])
    status, message = loader.failure(loader.load(scripted(Recurrent()), config), {"x": np.ones((0, 2), np.float32)})
    assert status == 400 and "sequence length" in message


@pytest.mark.parametrize(("dims", "status"), [([-1], 400), ([3], 500)])
def test_a_bad_shape_is_the_fault_of_whoever_chose_it(loader, dims, status):
    config = tensors("input", "left") + tensors("input", "right", dims=dims) + tensors("output", "y")
    found, message = loader.failure(loader.load(scripted(SubAdd()), config), {"left": A, "right": floats(1, 2, 3)})
    assert found == status and "must match the size" in message and "Traceback" not in message


def test_controls_and_implicit_state(loader):
    class Accumulate(torch.nn.Module):
        def forward(self, x: Tensor, start: Tensor, state: Tensor):
            total = torch.where(start > 0, x * 100, state + x)
            return total * 2, total

    sequences = """max_batch_size: 2 sequence_batching {
        max_sequence_idle_microseconds: 60000000
        state { input_name: "IN__2" output_name: "OUT__1" data_type: TYPE_FP32 dims: 1 }
        control_input { name: "START__1" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } } }"""
    config = sequences + tensors("input", "INPUT__0", dims=[1]) + tensors("output", "OUTPUT__0", dims=[1])
    name = loader.load(scripted(Accumulate()), config)
    steps = [(1, 1, True), (2, 2, True), (1, 3, False), (2, 4, False)]
    seen = [loader.step(name, id_, {"INPUT__0": floats([x])}, "OUTPUT__0", start) for id_, x, start in steps]
    assert seen == [[[200]], [[400]], [[206]], [[408]]]


def test_ragged_batches(loader):
    class Sums(torch.nn.Module):
        def forward(self, values: Tensor, lengths: Tensor):
            counts: list[int] = lengths.long().tolist()
            return torch.stack([part.sum(0, keepdim=True) for part in values.split(counts)])

    config = """max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }
        input { name: "values" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }
        batch_input {
            kind: BATCH_ELEMENT_COUNT target_name: "COUNT__1" data_type: TYPE_INT32 source_input: "values" }"""
    name = loader.load(scripted(Sums()), config + tensors("output", "sum", dims=[1]))
    answers = loader.together(name, {"values": floats([1, 2, 3])}, {"values": floats([10])})
    assert [answer["sum"].tolist() for answer in answers] == [[[6]], [[10]]]


def test_kind_model(loader):
    config = "instance_group { kind: KIND_MODEL }" + tensors("input", "left", "right") + tensors("output", "y")
    name = loader.load(scripted(SubAdd()), config + parameters(ENABLE_CACHE_CLEANING="true"))
    assert loader.infer(name, {"left": A, "right": B})["y"].tolist() == [4, 5]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_is_explained(loader, zipped):
    buffer = io.BytesIO()
    torch.save(Lookup().state_dict(), buffer, _use_new_zipfile_serialization=zipped)
    assert "holds weights but no program" in loader.refusal({"1/model.pt": buffer.getvalue()}, IDS)


def test_a_missing_operator_library_is_named(loader):
    message = loader.refusal(scripted(Lookup()), IDS + 'model_operations { op_library_filename: "libnone.so" }')
    assert "operator library 'libnone.so' cannot be loaded" in message
