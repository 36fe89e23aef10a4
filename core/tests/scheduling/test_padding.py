"""Padded batching: which requests are grouped, and what the model and the caller then see."""

import itertools
import random

import numpy as np
import pytest
from support.fake_clock import MS, config, request, simulate

from despina.base.errors import ConfigError
from despina.base.records import Request, Response
from despina.builtin.padding import plugin
from despina.builtin.padding.lengths import LengthGrouper
from despina.builtin.padding.tensors import Padding
from despina.engine.execution.validation import RequestValidator
from despina.scheduling.dynamic import DynamicBatcher

PLAIN = config(max_batch_size=16, dynamic_batching={})


def grouping(*limits):
    batcher = DynamicBatcher(PLAIN)
    batcher.add_policy(LengthGrouper(batcher.queue, *limits))
    return batcher


def padded_config(pad="x=9", trim="y=x", datatype="INT32", dims=(2, -1), **fields):
    tensor = {"data_type": f"TYPE_{datatype}", "dims": list(dims)}
    values = {"despina.pad": {"string_value": pad}, "despina.trim": {"string_value": trim}}
    fields = {"max_batch_size": 8, "dynamic_batching": {}} | fields
    return config(input=[{"name": "x", **tensor}], output=[{"name": "y", **tensor}], parameters=values, **fields)


def padding(*arguments, **fields):
    return Padding.from_config(padded_config(*arguments, **fields))


@pytest.mark.parametrize("seed", range(30))
def test_waste_and_overtaking_are_bounded(seed):
    rng = random.Random(seed)
    patience, waste = rng.choice([0, 5 * MS, 50 * MS]), rng.choice([0, 0.05, 0.3])
    scheduler = grouping(patience, waste)
    waiting, overtaken = [], {}
    for now in range(0, 150 * MS, MS):
        for _ in range(rng.randrange(4)):
            waiting.append(request(now, length=rng.randint(1, 40), rows=rng.randint(1, 3), key=rng.choice("AAAAB")))
            scheduler.append(waiting[-1], now)
        if not (batch := scheduler.next_batch(0, now)):
            assert not waiting
            continue
        rows = sum(each.rows for each in batch)
        assert batch[0] is waiting[0] and rows <= 16 and len({each.key for each in batch}) == 1
        assert sum(each.rows * each.length for each in batch) >= (1 - waste) * rows * max(e.length for e in batch)
        for each in waiting[: waiting.index(batch[-1])]:
            assert each in batch or now - overtaken.setdefault(each, now) < patience
        waiting = [each for each in waiting if each not in batch]
    assert len(scheduler) == len(waiting)


def test_preserve_ordering_forbids_overtaking():
    ordered = padded_config(dims=[-1], dynamic_batching={"preserve_ordering": True})
    plugin.despina_scheduler(ordered, scheduler := DynamicBatcher(ordered))
    for length in (5, 5, 50, 5):
        scheduler.append(request(inputs={"x": np.zeros((1, length), np.int32)}, key=((length,),)), 0)
    assert [[each.length for each in scheduler.next_batch(0, 0)] for _ in range(3)] == [[5, 5], [50], [5]]


def test_grouping_comes_close_to_batches_with_no_padding_and_no_fixed_cost():
    rng = random.Random(0)
    lengths = [rng.randint(4, 14) for _ in range(2000)]

    def rate(grouped):
        unsent = iter(lengths)

        def follow_up(now):
            length = next(unsent, 0)
            return length and request(now, length=length, key=None if grouped else length)

        def cost(batch, now):
            return (8 + len(batch) * max(each.length for each in batch)) * MS / 4

        first = list(map(follow_up, itertools.repeat(0, 64)))
        return simulate(
            grouping(1000 * MS) if grouped else DynamicBatcher(PLAIN), first, cost, follow_up=follow_up
        ).rate

    grouped = rate(True)
    assert grouped >= 1.5 * rate(False)
    assert grouped >= 0.85 * 4000 / np.mean(lengths)


def test_inputs_are_padded_and_every_response_is_trimmed():
    rules, sent = padding(), np.arange(4, dtype=np.int32).reshape(1, 2, 2)
    short, long = request(inputs={"x": sent}), request(inputs={"x": np.ones((2, 2, 3), np.int32)})
    rules.batch_started(0, [short, long], 0)
    assert short.inputs["x"].tolist() == [[[0, 1, 9], [2, 3, 9]]]
    for final in (False, True):
        rules.responded(short, response := Response({"y": short.inputs["x"]}, final=final))
        assert response["y"].tolist() == sent.tolist()
    rules.responded(long, response := Response({"y": sent}))
    assert not response.outputs and "gave shape [1,2,2] for a length of 3" in response.error.message


@pytest.mark.parametrize(
    ("datatype", "text", "value"), [("STRING", "[PAD]", b"[PAD]"), ("FP16", "-inf", -np.inf), ("BOOL", "True", True)]
)
def test_a_pad_value_is_read_in_its_inputs_type(datatype, text, value):
    rules = padding(f" x = {text}, ", "y=", datatype, [-1])
    batch = [request(inputs={"x": np.zeros((1, length), rules.values["x"].dtype)}) for length in (1, 2)]
    rules.batch_started(0, batch, 0)
    assert batch[0].inputs["x"].tolist() == [[0, value]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pad": "X=0"}, "names no input 'X'; did you mean 'x'"),
        ({"pad": "x"}, "takes name=value pairs"),
        ({"pad": "x=1.5"}, "which is no TYPE_INT32 value"),
        ({"pad": "x=-1", "datatype": "UINT8"}, "which is no TYPE_UINT8 value"),
        ({"pad": "x=1e9", "datatype": "FP16"}, "which is no TYPE_FP16 value"),
        ({"pad": ""}, "needs 'despina.pad'"),
        ({"max_batch_size": 0}, "a max_batch_size above 0"),
        ({"trim": ""}, "output 'y' has a variable dimension"),
        ({"trim": "y=z"}, "which 'despina.pad' does not pad"),
        ({"dims": [-1, -1]}, "exactly one variable dimension"),
    ],
)
def test_a_wrong_parameter_is_explained(fields, message):
    with pytest.raises(ConfigError, match=message):
        padding(**fields)


def test_a_shape_tensor_cannot_be_padded():
    shaped = padded_config(dims=[-1])
    shaped["input"][0]["is_shape_tensor"] = True
    with pytest.raises(ConfigError, match="cannot take 'x', which is a shape tensor"):
        Padding.from_config(shaped)


def test_only_the_lengths_of_padded_inputs_leave_the_batching_key():
    """The inputs are padded in another order than the config's, around one that is not padded."""
    tensor = {"data_type": "TYPE_INT32", "dims": [-1]}
    inputs = [
        {"name": "extra", **tensor, "optional": True},
        {"name": "ids", "data_type": "TYPE_INT32", "dims": [1, -1], "reshape": {"shape": [-1]}},
        {"name": "plain", **tensor},
        {"name": "mask", **tensor},
    ]
    pad = {"despina.pad": {"string_value": "mask=0, ids=7"}}
    mixed = config(max_batch_size=8, dynamic_batching={}, input=inputs, parameters=pad)
    validator, policy, groups = RequestValidator(mixed), Padding.from_config(mixed), {}
    for extra, ids, plain, mask in itertools.product([None, 1, 2], range(4), [1, 2], range(4)):
        shapes = {"ids": (1, 1, ids), "plain": (1, plain), "mask": (1, mask)}
        if extra:
            shapes["extra"] = (1, extra)
        sent = Request("m", "1", {name: np.ones(shape, np.int32) for name, shape in shapes.items()})
        validator.check(sent)
        policy.admit(sent, 0)
        assert sent.length == max(ids, mask)
        groups.setdefault(sent.key, set()).add((extra, plain, ids > 0, mask > 0, ids == mask))
    kinds = [kind for group in groups.values() for kind in group]
    assert len(groups) == len(kinds) == len(set(kinds)) == 3 * 2 * 5
