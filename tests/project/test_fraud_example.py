"""examples/fraud answers as its three parts do when they are called directly."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import onnxruntime
import pytest
import xgboost
from sklearn.metrics import roc_auc_score

from despina.testing import ServerProcess
from examples.fraud import build as example


@pytest.fixture(scope="module", params=[True, False], ids=["batched", "single"])
def served(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp("fraud")
    example.build(repository, dynamic_batching=request.param)
    with (
        ServerProcess(repository) as server,
        httpx.Client(base_url=f"http://{server.http}/v2/models", timeout=60) as http,
    ):
        yield http, request.param


def score(http, *arguments):
    response = http.post("/fraud/infer", content=example.request_body(*arguments))
    assert response.status_code == 200, response.text
    return {tensor["name"]: np.reshape(tensor["data"], tensor["shape"]) for tensor in response.json()["outputs"]}


def test_concurrent_calls_equal_the_frameworks_answers(served):
    booster = xgboost.Booster(model_file=bytearray(example.forest()))
    network = onnxruntime.InferenceSession(example.mlp(), providers=["CPUExecutionProvider"])
    calls = [(1 + seed % 3, seed) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda call: score(served[0], *call), calls))
    for call, answer in zip(calls, answers, strict=True):
        features = example.FEATURES["encode"](**example.transactions(*call)[0])
        np.testing.assert_allclose(answer["probability"][:, 0], booster.inplace_predict(features), atol=1e-5)
        np.testing.assert_allclose(answer["embedding"], network.run(None, {"x": features[:, :64]})[0], atol=1e-4)
    assert booster.num_boosted_rounds() == 500


def test_it_ranks_unseen_fraud_above_honest_payments(served):
    assert roc_auc_score(example.transactions(64, 99)[1], score(served[0], 64, 99)["probability"]) > 0.75


def test_the_switch_reaches_every_step(served):
    http, batched = served
    for step in ("encoder", "forest", "mlp"):
        assert ("dynamic_batching" in http.get(f"/{step}/config").json()) == batched
