"""Seeded calls of the API. Each function writes one line for the `probe` model."""

DTYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
WORDS = ["a", "B", "é", "a b", "日本", '"', "\\", "%s", "0"]


def _array(rng, dtype):
    shape = [rng.choice([1, 2, 3, 3, 0]) for _ in range(rng.randrange(4))]
    array = f"(np.arange(int(np.prod({shape}))) % 5).astype({dtype!r}).reshape({shape})"
    return array + rng.choice(["", ".T", "[::-1]", "[..., ::2]"]) if shape else array


def tensors(rng):
    dtype = rng.choice([*DTYPES, "S", "O", "c8"])
    tensor = f"t = pb.Tensor({rng.choice(WORDS)!r}, {_array(rng, dtype)})"
    return f"{tensor}; t.name(), t.shape(), t.is_cpu(), t.as_numpy()"


def capsules(rng):
    tensor = f"t = pb.Tensor('a', {_array(rng, rng.choice(DTYPES))}.copy())"
    return f"{tensor}; u = pb.Tensor.from_dlpack('b', {rng.choice(['t', 't.to_dlpack()'])}); u.shape(), u.as_numpy()"


def strings(rng):
    items = [
        rng.choice([bytes(rng.choices(b"\0\na\xff", k=rng.randrange(4))), rng.choice(WORDS), rng.randrange(99)])
        for _ in range(4)
    ]
    array = f"np.array({items!a}, object).reshape({rng.choice([4, (2, 2)])}){rng.choice(['', '.T'])}"
    return f"raw = pb.serialize_byte_tensor({array}); raw, pb.deserialize_bytes_tensor(raw)"


def requests(rng):
    sound = {
        "request_id": rng.choice(WORDS),
        "correlation_id": rng.choice([rng.getrandbits(64), rng.choice(WORDS)]),
        "flags": rng.getrandbits(rng.choice([2, 32])),
        "timeout": rng.getrandbits(rng.choice([8, 64])),
        "model_version": rng.randrange(-1, 9),
        "parameters": {word: rng.choice([True, -5, 2**40, "é"]) for word in rng.sample(WORDS, 3)},
    }
    faulty = {
        "request_id": [1, None, ["a"]],
        "correlation_id": [0.5, [1], None],
        "flags": [-1, 2**32, "1", 0.5, None],
        "timeout": [-1, 2**64, "1", None],
        "model_version": ["1", 2**63, -(2**63) - 1, 1.5],
        "parameters": [{1: 1}, {"a": None}, {"a": b"b"}],
    }
    given = {name: sound[name] for name in rng.sample(list(sound), rng.randrange(7))}
    if rng.random() < 0.4:
        name = rng.choice(list(faulty))
        given[name] = rng.choice(faulty[name])
    facts = "r.request_id(), r.correlation_id(), r.flags(), r.timeout(), json.loads(r.parameters())"
    return f"r = call('m', **{given!r}); {facts}"


def calls(rng):
    x = [rng.randrange(-99, 99) / 4 for _ in range(rng.randrange(1, 6))]
    if rng.random() < 0.3:
        return f"[show(r) for r in call('counting', [{rng.randrange(5)}, {rng.randrange(2)}]).exec(decoupled=True)]"
    request = f"call('double', {x}, {rng.sample(['Y', 'Z'], rng.randrange(3))})"
    return f"sorted(show({rng.choice([f'{request}.exec()', f'wait({request}.async_exec)'])}).items())"


def configs(rng):
    def tensor():
        entry = {"name": rng.choice("ab"), "data_type": rng.choice(["TYPE_FP32"] * 3 + ["TYPE_INT8"])}
        entry["dims"] = rng.choice([[1], [1], [1], [-1, 2]])
        return {key: value for key, value in entry.items() if rng.random() < 0.95}

    start = {"name": "m", "max_batch_size": rng.choice([0, 4]), "input": [], "output": []}
    start |= rng.choice([{}, {}, {"sequence_batching": {}}, {"model_transaction_policy": {"decoupled": True}}])
    steps = [
        rng.choice(
            [
                f"c.add_input({tensor()})",
                f"c.add_output({tensor()})",
                f"c.set_max_batch_size({rng.randrange(2, 12)})",
                "c.set_dynamic_batching()",
                f"c.set_model_transaction_policy({{'decoupled': {rng.random() < 0.8}}})",
            ]
        )
        for _ in range(rng.randrange(1, 6))
    ]
    return "; ".join([f"c = pb.ModelConfig(json.dumps({start}))", *steps, "json.dumps(c.as_dict(), sort_keys=True)"])


def metrics(rng):
    """Only sound calls, since a run of refused ones can crash Triton."""
    kind = rng.choice(["COUNTER", "GAUGE"])
    methods, least = (["increment"], 0) if kind == "COUNTER" else (["increment", "set"], -9)
    steps = [f"{rng.choice('ab')}.{rng.choice(methods)}({rng.randrange(least, 20) / 2})" for _ in range(4)]
    series = f"a, b = (f.Metric(labels={{'k': v}}) for v in {rng.choices(WORDS[:3], k=2)})"
    return "; ".join([f"f = family({kind!r})", series, *steps, "a.value(), b.value()"])


KINDS = [tensors, capsules, strings, requests, calls, configs, metrics]
