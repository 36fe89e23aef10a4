"""Each call of `triton_python_backend_utils` has the same outcome on both servers, or differs as the manual says."""

import ast
import random
import re

import httpx
import pytest
import triton_python_backend_utils as pb
from compatibility.side_by_side.harness import Differs, compare, documented
from compatibility.side_by_side.python_api import cases, generated
from compatibility.side_by_side.python_api.differences import DIFFERENT, FATAL, MORE_NAMES
from compatibility.side_by_side.python_api.models import evaluate

PAGE = "backends/python/README.md"
MODELS = ("probe", "double", "refusing", "telling", "counting", "sequence")


def outcomes(both, code):
    """Triton 2.51 can crash when it refuses a call. It is then started again, and must answer in the end."""
    triton, despina = both
    for attempt in range(5):
        try:
            if attempt:
                triton.__enter__()
            theirs = evaluate(triton, code)
        except (httpx.TransportError, RuntimeError):
            triton.__exit__()
        else:
            # A model runs from a private copy, whose path ends with that of its folder in the repository.
            return theirs, re.sub(r"/[^']*/loaded/v1/work/\d+/[\w-]+", "", evaluate(despina, code))
    pytest.fail(f"Triton cannot run {code}")


@pytest.mark.parametrize("code", cases.SAME)
def test_a_call_has_the_same_outcome(both, code):
    compare(*outcomes(both, code))


@pytest.mark.parametrize(("row", "case"), [(row, case) for row in DIFFERENT for case in DIFFERENT[row]], ids=str)
def test_a_difference_is_as_documented(both, row, case):
    code, theirs, ours = case
    compare(*outcomes(both, code), Differs(row, theirs, ours, PAGE))


@pytest.mark.parametrize("code", FATAL)
def test_what_ends_triton_gets_an_answer(despina, code):
    assert "A call that ends Triton 2.51" in documented(PAGE)
    assert evaluate(despina, code) == FATAL[code]


@pytest.mark.parametrize("thing", cases.OBJECTS.strip().splitlines())
def test_the_names_are_tritons_and_the_documented_few(both, thing):
    theirs, ours = map(ast.literal_eval, outcomes(both, f"public({thing})"))
    assert ours == sorted(theirs + MORE_NAMES.get(thing, []))


def test_every_name_is_in_some_case():
    codes = " ".join([*cases.SAME, *FATAL, *(case[0] for group in DIFFERENT.values() for case in group)])
    classes = [each for each in map(vars(pb).get, pb.__all__) if isinstance(each, type)]
    names = {*pb.__all__, *(name for each in classes for name in vars(each) if not name.startswith("_"))}
    # One case lists the constants, and one the codes. The other classes are reached through their instances.
    unused = {name for name in names if name not in codes and not name.isupper()}
    assert unused == {*MORE_NAMES["pb"], "LogLevel"} - {"Metric", "MemoryType"}


@pytest.mark.parametrize("kind", generated.KINDS)
def test_generated_calls_have_the_same_outcome(both, kind):
    seen = set()
    for seed in range(60):
        code = kind(random.Random(seed))
        theirs, ours = ({"code": code, "outcome": outcome} for outcome in outcomes(both, code))
        compare(theirs, ours)
        seen.add(ours["outcome"])
    assert len(seen) > 15
