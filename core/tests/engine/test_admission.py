"""The quick check of a request agrees with the config's plain meaning, and only requests that can join share a key."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from despina.base.errors import InvalidArgument
from despina.base.records import Request
from despina.engine.execution.validation import RequestValidator

DIMS = st.lists(st.sampled_from([-1, 1, 2]), min_size=1, max_size=2)
ENTRIES = st.fixed_dictionaries({"dims": DIMS, "optional": st.booleans(), "data_type": st.just("TYPE_FP32")})
CONFIGS = st.tuples(st.sampled_from([0, 2]), st.dictionaries(st.sampled_from("abc"), ENTRIES, min_size=1))


@st.composite
def nearly_right(draw, max_rows, entries):
    def seldom():
        return draw(st.integers(0, 11)) == 0

    rows, inputs = draw(st.integers(1, 2)), {}
    for name, entry in draw(st.permutations(list(entries.items()))):
        if seldom():
            continue
        shape = [draw(st.integers(0, 2)) if size == -1 or seldom() else size for size in entry["dims"]]
        if bool(max_rows) != seldom():
            shape.insert(0, draw(st.integers(0, 3)) if seldom() else rows)
        inputs["z" if seldom() else name] = np.zeros(shape, np.int32 if seldom() else np.float32)
    return inputs


def is_right(max_rows, entries, inputs):
    if not {name for name, entry in entries.items() if not entry["optional"]} <= set(inputs) <= set(entries):
        return False
    for name, tensor in inputs.items():
        dims = [-1, *entries[name]["dims"]] if max_rows else entries[name]["dims"]
        if tensor.dtype != np.float32 or tensor.ndim != len(dims):
            return False
        if any(want not in (-1, size) for want, size in zip(dims, tensor.shape, strict=True)):
            return False
    rows = {len(tensor) for tensor in inputs.values()}
    return not max_rows or (len(rows) <= 1 and rows <= {1, 2})


@settings(max_examples=400)
@given(CONFIGS, st.data())
def test_requests_are_admitted_and_keyed_as_the_config_says(config, data):
    max_rows, entries = config
    listed = [{"name": name, **entry} for name, entry in entries.items()]
    admission = RequestValidator(
        {"name": "m", "max_batch_size": max_rows, "input": listed, "output": [], "parameters": {}}
    )
    admitted = []
    for _ in range(3):
        request = Request("m", "", data.draw(nearly_right(max_rows, entries)))
        try:
            admission.check(request)
        except InvalidArgument as error:
            assert not is_right(max_rows, entries, request.inputs)
            assert "'m'" in error.message
            continue
        assert is_right(max_rows, entries, request.inputs)
        assert request.rows == (len(next(iter(request.inputs.values()), [0])) if max_rows else 1)
        admitted.append((request.key, {name: x.shape[bool(max_rows) :] for name, x in request.inputs.items()}))
    for key, shapes in admitted:
        assert [key == other for other, _ in admitted] == [shapes == other for _, other in admitted]
