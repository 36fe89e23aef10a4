"""The generate routes."""

import pytest
from compatibility.side_by_side import differences as known
from compatibility.side_by_side.asking import post
from compatibility.side_by_side.models import CODES, DATATYPES, SAMPLES

pytestmark = pytest.mark.parametrize("route", ["generate", "generate_stream"])

FOUR = [1, 2, 3, 4]


@pytest.fixture
def generate(route):
    return lambda model, body=None, **members: post(f"/v2/models/{model}/{route}", members if body is None else body)


def test_datatypes(both, generate):
    for datatype in DATATYPES:
        half = known.HALF_IN_JSON if datatype in ("FP16", "BF16") else None
        both(generate("echo", {datatype: SAMPLES[datatype]}), 200, half)
        both(generate("echo", {datatype: SAMPLES[datatype][0]}), 200, half)


def test_shapes(both, generate):
    both(generate("add", A=FOUR, B=FOUR, id="7"), 200)
    both(generate("add/versions/1", A=FOUR * 2, B=FOUR * 2), 200)
    both(generate("pipeline", A=FOUR, B=FOUR), 200)
    both(generate("probe", X=FOUR, SQUARE=FOUR), 200)
    both(generate("pairs", X=FOUR), 200)
    both(generate("echo", INT32=[]), 200)
    both(generate("pairs", X=[[1, 2], [3, 4]]), 200, known.NESTED_LISTS)
    both(generate("pairs", X=[1, 2, 3]), 400)
    both(generate("add", A=FOUR), 400)
    both(generate("add", A=FOUR * 5, B=FOUR * 5), 400)
    both(generate("echo", INT32="one"), 400, known.MISTAKE)
    both(generate("echo", INT32={}), 400, known.MISTAKE)
    both(generate("nothing", A=FOUR), 404)
    both(generate("add", b"{"), 400, known.MISTAKE)
    both(generate("add", b""), 400, known.MISTAKE)


def test_parameters(both, generate, route):
    sequence = known.sequence_in_generate("body" if route == "generate" else "events")
    both(generate("probe", word="é", number=3, flag=True, parameters={"inner": "x"}), 200)
    both(generate("probe", fraction=0.5), 200)
    both(generate("probe", sequence_id=5, priority=1, timeout=7), 200)
    both(generate("probe", parameters={"sequence_id": 5, "sequence_start": True}), 200, sequence)
    both(generate("probe", parameters={"priority": 1, "timeout": 7}), 200)
    both(generate("probe", stop=["a", "b"]), 200, known.LOOSE_PARAMETER)
    both(generate("probe", parameters={"stop": ["a", "b"]}), 200, known.LOOSE_PARAMETER)
    both(generate("probe", seed=None), 200, known.LOOSE_PARAMETER)
    both(generate("probe", triton_mine=1), 400, known.RESERVED_KEY)
    both(generate("probe", options={"a": 1}), 400)
    both(generate("probe", parameters=1), 400, known.mistake("Expected JSON object", "'parameters' is 1"))
    both(generate("probe", id=7), 400, known.mistake("Unable to parse 'id'", "'id' is 7"))


def test_repeated_keys(both, generate):
    both(generate("pairs", b'{"X": [1, 2], "X": [3, 4]}'), 400)
    both(generate("pairs", parameters={"X": FOUR}), 200)
    both(generate("probe", b'{"word": "a", "word": "b"}'), 400, known.REPEATED_KEY)
    both(generate("probe", b'{"parameters": {"word": "a", "word": "b"}}'), 400, known.REPEATED_KEY)
    both(generate("probe", word="a", parameters={"word": "b"}), 400, known.REPEATED_KEY)


def test_failing_models(both, generate):
    for code, (status, _) in CODES.items():
        both(generate("probe", fail=code), status, None if status == 400 else known.code_in_generate(status))
    both(generate("probe", {"raise": "out of luck"}), 500, known.code_in_generate(500))


def test_decoupled_models(both, generate, route):
    several = (200, None) if route == "generate_stream" else (400, known.NOT_ONE_RESPONSE)
    both(generate("count", COUNT=1), 200)
    both(generate("count", COUNT=0, last=True), 200)
    both(generate("count", COUNT=0), *several)
    both(generate("count", COUNT=3), *several)
    both(generate("count", COUNT=0, fail="INTERNAL"), 500, known.code_in_generate(500))
    both(generate("count", COUNT=2, fail="INTERNAL"), *several)
