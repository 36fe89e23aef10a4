"""`despina compare`, with real Triton as the reference."""

import json
import shutil

import numpy as np
import pytest
from support.tools_models import double

from despina.testing import ServerProcess
from despina_tools.compare.differences import Outputs, config_differences
from despina_tools.inputs.batches import fullest_batch


@pytest.fixture(scope="module")
def changed(repository, tmp_path_factory):
    """`double` is 0.1% off, `animals` takes fewer rows, and the other models are missing."""
    folder = tmp_path_factory.mktemp("changed")
    double(folder, 2.002)
    config = shutil.copytree(repository / "animals", folder / "animals") / "config.pbtxt"
    config.write_text(config.read_text().replace("max_batch_size: 8", "max_batch_size: 2"))
    with ServerProcess(folder) as server:
        yield server


@pytest.mark.parametrize("schemes", [("http", "http"), ("grpc", "http"), ("http", "grpc")])
def test_despina_matches_triton(run, triton, despina, schemes, tmp_path):
    urls = [f"{scheme}://{getattr(server, scheme)}" for scheme, server in zip(schemes, (triton, despina), strict=True)]
    result = run("compare", *urls, "--samples=4", "--strict-config", "--json", tmp_path / "report.json")
    assert result.status == 0 and result.out.endswith("7 of 7 models passed.\n"), result.out
    for model in json.loads((tmp_path / "report.json").read_text())["models"]:
        assert model["requests"] >= 4 and all(output["values"] for output in model["outputs"].values())
        assert model["outputs"] and min(model["median_latency_ms"]) > 0


def test_a_changed_model_fails_until_the_tolerance_covers_it(run, triton, changed, tmp_path):
    (tmp_path / "rows.csv").write_text("a;b;c;d\n0;0;0;0\n0;0;500;0\n")
    command = ("compare", triton.http, changed.http, "-m", "double", f"--input-data=double={tmp_path}/rows.csv")
    result = run(*command)
    assert result.status == 1
    assert "FAIL  double version 1, 3 requests" in result.out and "y: 2 of 16 values differ" in result.out
    assert "request 2: at [0,2] A gives 1000.0 and B 1001.0" in result.out
    assert run(*command, "--rtol=0.002").status == 0
    assert "B takes more than 0.001 times" in run(*command, "--rtol=0.002", "--max-slowdown=0.001").out


def test_a_narrower_config_and_a_missing_model_fail(run, triton, changed):
    result = run("compare", triton.http, changed.http, "--samples=3")
    assert result.status == 1 and result.out.endswith("0 of 7 models passed.\n")
    assert "max_batch_size: 8 on A, 2 on B (this can break clients)" in result.out
    assert "request 4 fails only on B" in result.out and "B does not serve it" in result.out


def test_a_model_that_answers_nothing_has_not_passed(run, triton, despina, tmp_path):
    (tmp_path / "text.json").write_text('["fail"]')
    result = run("compare", triton.http, despina.http, "-m", "shout", "--input-data", tmp_path / "text.json")
    assert result.status == 1 and "not compared: request 1 fails on both" in result.out


@pytest.mark.parametrize(
    ("a", "b", "agree"),
    [
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, 1e-6], True),
        ([np.nan], [0.0], False),
        ([np.inf], [-np.inf], False),
        ([2**60], [2**60 + 1], False),
        ([1.0], [[1.0]], False),
        ([1.0], [1], False),
        (1.0, 2.0, False),
    ],
)
def test_what_counts_as_the_same_output(a, b, agree):
    outputs = Outputs(rtol=1e-4, atol=1e-5)
    outputs.add("request 1", [{"y": np.array(a)}], [{"y": np.array(b)}])
    assert outputs.agree is agree


def test_what_counts_as_a_breaking_config():
    x, z = ({"name": name, "data_type": "TYPE_FP32", "dims": [4]} for name in "xz")
    a = {"max_batch_size": 4, "input": [x, z], "dynamic_batching": {}}
    b = {"max_batch_size": 8, "input": [{**z, "dims": [5]}, x]}
    found = {each.field: each.breaking for each in config_differences(a, b)}
    assert found == {"max_batch_size": False, "input[z].dims": True, "dynamic_batching": False}


@pytest.mark.parametrize(("lengths", "sent"), [([2, 3, 3, 2, 3], [1, 2, 4]), ([1, 2], [0, 0])])
def test_the_request_of_several_rows_has_several_though_their_lengths_differ(lengths, sent):
    rows = [{"x": np.full((1, length), number)} for number, length in enumerate(lengths)]
    assert fullest_batch(rows, 8)["x"][:, 0].tolist() == sent
