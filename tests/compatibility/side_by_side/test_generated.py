"""Seeded requests: valid ones of every datatype and encoding, and ones with a single fault."""

import random

import numpy as np
import pytest
from compatibility.side_by_side import differences as known
from compatibility.side_by_side.asking import Stream, infer, infer_call, output, post, tensor
from compatibility.side_by_side.models import DATATYPES, packed

from despina.base.datatypes import BY_NAME

pytestmark = pytest.mark.parametrize("seed", range(4))

ROUNDS = 30
RAW_ONLY = ("FP16", "BF16")
PLAIN = [name for name in DATATYPES if name not in RAW_ONLY]


def text(rng):
    return "".join(rng.choices('ab "\\/\n\t{}[]:,é€\U0001f600', k=rng.randrange(6)))


def values(rng, datatype, count):
    if datatype == "BYTES":
        return [text(rng) for _ in range(count)]
    if datatype == "BOOL":
        return [rng.random() < 0.5 for _ in range(count)]
    if datatype.startswith(("FP", "BF")):
        return [rng.randrange(-128, 128) * 2.0 ** rng.randrange(-8, 8) for _ in range(count)]
    limits = np.iinfo(BY_NAME[datatype].dtype)
    return [rng.choice((limits.min, limits.max, rng.randint(limits.min, limits.max))) for _ in range(count)]


def tensors(rng, datatypes):
    rows = rng.randint(1, 8)
    for name in sorted(rng.sample(datatypes, rng.randint(1, 4))):
        # The longer ones pass the sizes at which Despina changes its parser and its writer.
        length = rng.choice((1, 1, 2, 3, 7, 300, 1500))
        yield tensor(name, name, [rows, length], values(rng, name, rows * length))


def envelope(rng):
    return {"id": text(rng), "parameters": {f"key{index}": text(rng) for index in range(rng.randrange(3))}}


def over_http(rng, inputs, **members):
    entries, parts = [], []
    for entry in inputs:
        if entry["datatype"] in RAW_ONLY or rng.random() < 0.5:
            parts.append(packed(entry["datatype"], entry["data"]))
            entry = tensor(entry["name"], entry["datatype"], entry["shape"], binary_data_size=len(parts[-1]))
        entries.append(entry)
    return infer("echo", *entries, binary=b"".join(parts) if parts else None, **members)


def over_grpc(rng, inputs, **fields):
    if rng.random() < 0.5 and all(entry["datatype"] in PLAIN for entry in inputs):
        return infer_call("echo", *inputs, **fields)
    raw = [packed(entry["datatype"], entry["data"]) for entry in inputs]
    return infer_call("echo", *(entry | {"data": None} for entry in inputs), raw=raw, **fields)


def test_valid_requests(both, seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        inputs = list(tensors(rng, DATATYPES))
        names = [entry["name"] for entry in inputs]
        wanted = sorted(rng.sample(names, rng.randint(1, len(names))))
        outputs = [output(name, binary_data=name in RAW_ONLY or rng.random() < 0.5) for name in wanted]
        both(over_http(rng, inputs, outputs=outputs, **envelope(rng)), 200)
        call = over_grpc(rng, inputs, outputs=[*map(output, wanted)], **envelope(rng))
        both(call if rng.random() < 0.5 else Stream(call), "OK")


def test_floats_keep_every_bit_through_json(both, seed):
    rng = np.random.default_rng(seed)
    for name, dtype in (("FP32", np.float32), ("FP64", np.float64)):
        numbers = np.frombuffer(rng.bytes(8000), dtype)
        numbers = numbers[np.isfinite(numbers)]
        entry = tensor(name, name, [1, len(numbers)], binary_data_size=numbers.nbytes)
        both(infer("echo", entry, binary=numbers.tobytes()), 200)
        entry = tensor(name, name, [1, len(numbers)], numbers.tolist())
        differs = known.rounded_doubles(numbers.tobytes()) if name == "FP64" else None
        answer = both(infer("echo", entry, parameters={"binary_data_output": True}), 200, differs)
        assert answer["binary"] == numbers.tobytes()


def test_classification_and_generate(both, seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        name, rows, length = rng.choice(("FP32", "FP64", "INT16", "INT64")), rng.randint(1, 3), rng.randint(1, 40)
        scores = [it / 8 if name.startswith("FP") else it for it in rng.sample(range(-999, 999), rows * length)]
        outputs = [output(name, classification=rng.randint(1, 6))]
        both(infer("echo", tensor(name, name, [rows, length], scores), outputs=outputs), 200)
        body = {name: values(rng, name, rng.randint(1, 5)) for name in rng.sample(PLAIN, 2)}
        both(post(f"/v2/models/echo/{rng.choice(('generate', 'generate_stream'))}", body), 200)


def test_requests_with_one_fault(both, seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        first, *others = tensors(rng, PLAIN)
        (rows, length), name = first["shape"], first["name"]
        other_type = rng.choice([it for it in PLAIN if it != name])
        faulty = rng.choice(
            (
                [first | {"name": name.lower()}, *others],
                [first, first, *others],
                [tensor(name, other_type, [rows, length], values(rng, other_type, rows * length)), *others],
                [first | {"shape": [rows, length, 1]}, *others],
                [tensor(name, name, [9, 1], values(rng, name, 9))],
                [first, tensor(other_type, other_type, [rows % 8 + 1, 1], values(rng, other_type, rows % 8 + 1))],
            )
        )
        identity = rng.choice(("", "7"))
        both(over_http(rng, faulty, id=identity), 400)
        both(over_grpc(rng, faulty, id=identity), "INVALID_ARGUMENT")
