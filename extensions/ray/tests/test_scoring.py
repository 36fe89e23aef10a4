"""`Scorer`, on batches as Ray Data makes them, and in Ray Data itself."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import onnx_models
from support.cluster.ray_nodes import ADDRESS
from support.control import chain, write_adder

import despina
from despina.testing import write_model
from despina_ray import Scorer


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_adder(folder, "add", 1, 10, config="version_policy {all {}} max_batch_size: 8")
    write_model(folder, "pipeline", chain("add", "add"), {})
    write_adder(folder, "stateful", 1, config="max_batch_size: 1 sequence_batching {}")
    for datatype in ("FP16", "BF16", "UINT8", "INT64", "BOOL", "BYTES"):
        write_model(folder, datatype, None, onnx_models.onnx_file(onnx_models.identity(datatype, [None, 1])))
    write_model(folder, "tokens", None, onnx_models.onnx_file(onnx_models.identity("INT32", [None, None])))
    write_model(folder, "unbatched", None, onnx_models.onnx_file(onnx_models.add_sub([1, 2])))
    return folder


def objects(*rows):
    return np.fromiter(rows, object)


def test_a_batch_is_cut_to_the_models_size_and_keeps_its_columns(repository):
    scorer = Scorer(repository, "add", version=1, inputs={"x": "price"}, outputs={"y": "score"})
    scored = scorer({"id": np.arange(1000), "price": np.arange(1000) / 2})
    assert list(scored) == ["id", "price", "score"]
    np.testing.assert_array_equal(scored["score"], np.arange(1000, dtype=np.float32) / 2 + 1, strict=True)
    assert len(scorer({"price": np.empty(0)})["score"]) == 0


def test_rows_of_different_lengths_keep_their_order(repository):
    rows = [np.arange(length) + 10 * number for number, length in enumerate((3, 1, 3, 2, 1))]
    scored = Scorer(repository, "tokens")({"x": objects(*rows)})
    assert [row.tolist() for row in scored["y"]] == [row.tolist() for row in rows]


def test_a_model_that_does_not_batch_gets_a_row_at_a_time(repository):
    scored = Scorer(repository, "unbatched", outputs={"sum": "sum"})({"a": np.ones((3, 2)), "b": np.eye(3, 2)})
    assert list(scored) == ["a", "b", "sum"]
    assert scored["sum"].tolist() == [[[2, 1]], [[1, 2]], [[1, 1]]]


@pytest.mark.parametrize(
    ("model", "column", "expected"),
    [
        ("FP16", np.array([0.1, np.inf]), [float(np.float16(0.1)), np.inf]),
        ("BF16", np.array([1.5, 257]), [1.5, 256]),
        ("UINT8", np.array([0.0, 255.0]), [0, 255]),
        ("INT64", objects(2**62 + 1, -1), [2**62 + 1, -1]),
        ("BOOL", np.array([0, 1]), [False, True]),
        ("BYTES", objects("naïve", b"", "None"), ["naïve".encode(), b"", b"None"]),
        ("BYTES", np.array(["a", "bc"]), [b"a", b"bc"]),
    ],
)
def test_a_column_takes_the_inputs_type(repository, model, column, expected):
    assert Scorer(repository, model)({"x": column})["y"].tolist() == expected


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        ("UINT8", {"x": np.array([1, 256])}, "column 'x' holds 256, but input 'x' is UINT8"),
        ("UINT8", {"x": np.int8([-1])}, "holds -1"),
        ("INT64", {"x": np.uint64([2**63])}, f"holds {2**63}"),
        ("INT64", {"x": objects(2**70)}, "but input 'x' is INT64"),
        ("INT64", {"x": np.array([1.5])}, "holds 1.5"),
        ("INT64", {"x": np.array([1, np.nan])}, "has a missing value"),
        ("BOOL", {"x": np.array([2])}, "holds 2"),
        ("FP16", {"x": np.array([1e6])}, "holds 1000000.0"),
        ("FP16", {"x": objects("1")}, "holds '1'"),
        ("BF16", {"x": np.float32([3.4e38])}, "but input 'x' is BF16"),
        ("BYTES", {"x": objects("a", None)}, "has a missing value"),
        ("BYTES", {"x": np.array([1])}, "holds int64"),
        ("tokens", {"x": objects(np.arange(2), None)}, "has a missing value"),
        ("add", {"x": np.ones((2, 3))}, "has rows of shape [3], but input 'x' needs [1]"),
        ("add", {"X": np.ones(2)}, "no column 'x' for input 'x'; did you mean 'X'?"),
        ("add", {"x": np.ones(2), "y": np.ones(2)}, "has a column 'y' already"),
    ],
)
def test_a_column_that_does_not_fit_is_named(repository, model, batch, message):
    with pytest.raises(despina.Error, match=re.escape(message)):
        Scorer(repository, model)(batch)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("pipelin", {}, "did you mean 'pipeline'?"),
        ("add", {"inputs": {"price": "x"}}, "has no input 'price'; it has x"),
        ("add", {"outputs": {"Y": "score"}}, "has no output 'Y'; did you mean 'y'?"),
        ("stateful", {}, "runs sequences"),
    ],
)
def test_what_cannot_score_is_refused_at_the_start(repository, model, options, message):
    with pytest.raises(despina.Error, match=re.escape(message)):
        Scorer(repository, model, **options)


JOB = """
import sys
import ray
from despina_ray import Scorer

ray.init(sys.argv[1])
rows = [{"n": n, "x": n / 2, "words": list(range(n % 3 + 1))} for n in range(500)]
data = ray.data.from_items(rows, override_num_blocks=4)
options = {"compute": ray.data.ActorPoolStrategy(size=1), "batch_size": 100, "num_cpus": 0.5}
data = data.map_batches(Scorer, fn_constructor_args=(sys.argv[2], "pipeline"), **options)
names = {"inputs": {"x": "words"}, "outputs": {"y": "echo"}}
data = data.map_batches(Scorer, fn_constructor_args=(sys.argv[2], "tokens"), fn_constructor_kwargs=names, **options)
found = sorted((row["n"], row["y"], list(row["echo"])) for row in data.take_all())
assert found == [(row["n"], row["x"] + 20, row["words"]) for row in rows], found[:5]
print("scored", len(found))
"""


def test_ray_data_scores_a_data_set_with_an_ensemble(nodes, repository):
    command = [sys.executable, "-c", JOB, ADDRESS, repository]
    job = subprocess.run(command, env=os.environ | nodes.env, capture_output=True, text=True, timeout=400)
    assert "scored 500" in job.stdout, job.stderr
