"""The Java library, built with `make java`, on the real C library."""

import json
from pathlib import Path

import pytest
from support import embedded_models

from benchmarks.embedding import programs

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    sources = [EXAMPLES / "embedding/Infer.java", HERE / "Checks.java", programs.HERE / "Load.java"]
    return programs.compile_java(sources, programs.build_c_api(tmp_path_factory.mktemp("c")))


def test_the_example_runs(java):
    assert programs.checked([*java, "Infer", EXAMPLES / "models"]) == "68 212\n"


def test_answers_streams_failures_and_a_restart(java, tmp_path):
    for write in (embedded_models.write_double, embedded_models.write_count, embedded_models.write_onnx):
        write(tmp_path / "models")
    printed = programs.checked([*java, "Checks", tmp_path / "models", tmp_path / "held"])
    results = dict(line.split(": ", 1) for line in printed.splitlines())
    assert json.loads(results.pop("config"))["model_transaction_policy"] == {"decoupled": True}
    assert results == {
        "origin": "double 1 é",
        "seen": '[["\\u00e9", 7, 1, {"a": "\\u00e9", "b": -3, "c": 0.5, "d": true}], STRAßE, ]',
        "twice": "[4.0, 8.0, 12.0]",
        "stream": "[0, 1, 2, 3]",
        "a consumer's fault": "later NoSuchElementException",
        "a stream through infer": "later IllegalStateException",
        "an unknown model": "NOT_FOUND",
        "a zero in a name": "IllegalArgumentException",
        "a heap buffer": "IllegalArgumentException",
        "a big-endian buffer": "IllegalArgumentException",
        "no input": "INVALID_ARG",
        "a model's error": "later UNSUPPORTED",
        "a change in flight": "IllegalStateException",
        "a closed request": "IllegalStateException",
        "ready": "[true, true, false]",
        "metrics": "true",
        "after closing": "[2.0, 4.0, 6.0]",
        "started again": "[1, 4]",
    }


def test_concurrent_requests_get_their_own_answers(java, tmp_path):
    with programs.loader([*java, "Load", *embedded_models.load_arguments(tmp_path)]) as load:
        assert load(5000, 300).requests == 5000
