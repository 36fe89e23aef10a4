"""Changes that keep a format, and so reach the checks behind its parser. Each returns None if the input is not one."""

import contextlib
import json
import re

from google.protobuf.message import DecodeError

from despina.base.datatypes import BY_NAME

WORDS = [
    *BY_NAME,
    *("", "x", "y", "1", "-1", "é", "\0", "\n", "{}", "%s", "..", "9" * 30, "a" * 300, "😀", "null"),
    *("id", "name", "data", "shape", "parameters", "inputs", "outputs", "headers", "priority", "timeout"),
    *("binary_data", "binary_data_size", "binary_data_output", "classification", "triton_enable_empty_final_response"),
    *("sequence_id", "sequence_start", "sequence_end"),
    *("shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"),
]
EDGES = [sign * 2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0)]
INTEGERS = [*range(-1, 5)] * 4 + EDGES
FLOATS = [0.0, -0.0, 1.0, 0.1, 65504.0, 65520.0, 3.4e38, 3.5e38, 1e308, 5e-324, float("nan"), float("inf")]
DEEP = json.loads('{"":' * 300 + "0" + "}" * 300)
_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*"|[\w.+-]+|\s+|.', re.DOTALL)


def any_value(chance):
    simple = [None, True, False, [], {}, [[]], "\ud800", 10**400, DEEP]
    return chance.choice(chance.choice([WORDS, INTEGERS, INTEGERS, FLOATS, simple]))


def change_value(value, chance):
    """A JSON value with one change, usually deep inside."""
    if not (isinstance(value, (dict, list)) and chance.random() < 0.93):
        return chance.choice([[value], any_value(chance), any_value(chance), any_value(chance)])
    value = value.copy()
    keys = list(value) if isinstance(value, dict) else range(len(value))
    if keys and (luck := chance.random()) < 0.8:
        key = chance.choice(keys)
        if luck < 0.08:
            del value[key]
        else:
            value[key] = change_value(value[key], chance)
    elif isinstance(value, dict):
        key = chance.choice(WORDS)
        value[key] = {chance.choice(WORDS): any_value(chance)} if key == "parameters" else any_value(chance)
    else:
        value.append(chance.choice([*value, any_value(chance)]))
    return value


def change_tokens(text, chance, others):
    """Drop, repeat, swap or replace one token."""
    if not (tokens := _TOKEN.findall(text)):
        return None
    at, new = chance.randrange(len(tokens)), chance.choice(chance.choice([tokens, others]))
    pair = tokens[at : at + 2]
    tokens[at : at + 2] = chance.choice([pair[1:], pair[::-1], [new, *pair], [new, *pair[1:]], [new, *pair[1:]]])
    return b"".join(tokens)


def change_json(text, chance):
    if chance.random() < 0.3:
        # Each parser has a depth at which it gives up, and what one takes may be too deep for the next step.
        depth = chance.choice([1, 1, 1, 101, 260, chance.randint(900, 1030)])
        nested = b"[" * depth + chance.choice([b"", b"1"]) + b"]" * depth
        return change_tokens(text, chance, [b"[", b"]", b",", b" ", b"1e400", b"-0", b"1.0", b"NaN", nested, nested])
    try:
        changed = json.dumps(change_value(json.loads(text), chance))
    except (ValueError, RecursionError):
        return None
    return changed.encode(chance.choice(["utf-8"] * 40 + ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"]))


def change_protobuf(data, chance, kind, words=WORDS):
    try:
        message = kind.FromString(data)
    except DecodeError:
        return None
    # A number may not fit its field.
    with contextlib.suppress(ValueError, TypeError):
        _change_message(message, chance, words)
    return message.SerializeToString(deterministic=True)


def _change_message(message, chance, words):
    fields = [*message.DESCRIPTOR.fields, *[field for field, _ in message.ListFields()] * 2]
    if not fields:
        return
    field = chance.choice(fields)
    value = getattr(message, field.name)
    if chance.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type is not None:
        if field.message_type.GetOptions().map_entry:
            value = value[chance.choice([*sorted(value), chance.choice(words)])]
        elif field.is_repeated:
            value = chance.choice(value) if value and chance.random() < 0.8 else value.add()
        if hasattr(value, "DESCRIPTOR"):
            _change_message(value, chance, words)
    else:
        choices = {
            field.TYPE_STRING: words,
            field.TYPE_BYTES: [chance.randbytes(chance.choice([0, 1, 4, 8, 16]))],
            field.TYPE_BOOL: [True, False],
            field.TYPE_FLOAT: FLOATS,
            field.TYPE_DOUBLE: FLOATS,
        }
        new = chance.choice(choices.get(field.type, INTEGERS))
        if not field.is_repeated:
            setattr(message, field.name, new)
        elif value and chance.random() < 0.6:
            value[chance.randrange(len(value))] = new
        else:
            value.append(new)
