"""The local response cache. A recorder's report holds the time of its run, so an equal report is a hit."""

import httpx
import numpy as np
import pytest
from support.loader import tensors
from support.traffic import PATIENCE, RECORDER, ensemble, python_model, results
from support.triton import wait_until

from despina.testing import write_model

CACHED = "response_cache { enable: true }"
SIZE = 1 << 20

TWO_OUTPUTS = """
import json
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        x = request.inputs()[0].as_numpy()
        if not x.any():
            return [pb.InferenceResponse(error=pb.TritonError("zero"))]
        x = x * json.loads(request.parameters()).get("times", 1)
        return [pb.InferenceResponse([pb.Tensor("Y", x + 1), pb.Tensor("Z", -x)])]
"""
CALLER = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        call = pb.InferenceRequest(model_name="member", inputs=requests[0].inputs(), requested_output_names=["REPORT"])
        return [pb.InferenceResponse(call.exec().output_tensors())]
"""
FORGIVING = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        call = pb.InferenceRequest(model_name="late", inputs=requests[0].inputs(), requested_output_names=["REPORT"])
        fallback = [pb.Tensor("REPORT", np.array([[b'{"fallback": true}']], object))]
        return [pb.InferenceResponse(call.exec().output_tensors() or fallback)]
"""
CAUTIOUS = FORGIVING.replace(
    "call.exec().output_tensors() or", 'pb.is_model_ready("late") and call.exec().output_tensors() or'
)
VECTORS = tensors("input", "X", datatype="INT32", dims=[-1]) + tensors("output", "Y", "Z", datatype="INT32", dims=[-1])

FLAGS = [f"--cache-config=local,size={SIZE}", "--model-control-mode=explicit", "--load-model=*"]
MODELS = {
    "cached": python_model(f"max_batch_size: 4 {CACHED}"),
    "two": python_model(f"max_batch_size: 4 {CACHED}", TWO_OUTPUTS, VECTORS),
    "member": python_model("max_batch_size: 1"),
    "chain": ensemble("member", CACHED),
}
ONLY_DESPINA = {
    "caller": python_model(f"max_batch_size: 1 {CACHED}", CALLER),
    "forgiving": python_model(f"max_batch_size: 1 {CACHED}", FORGIVING),
    "forgiving_chain": ensemble("forgiving", CACHED),
    "cautious": python_model(f"max_batch_size: 1 {CACHED}", CAUTIOUS),
    "late": python_model("max_batch_size: 1"),
    "ordered": python_model(f"max_batch_size: 1 dynamic_batching {{ preserve_ordering: true }} {CACHED}"),
    "on_trial": python_model("max_batch_size: 1"),
    "trial_chain": ensemble("on_trial", CACHED),
    "stateful": python_model("max_batch_size: 1 sequence_batching {}"),
    "stateful_chain": ensemble("stateful", CACHED),
}


@pytest.mark.parametrize("model", ["cached", "chain"])
def test_only_an_equal_request_is_a_hit(either, model):
    def counts():
        statistics = either.statistics(model).inference_stats
        return np.array([statistics.cache_hit.count, statistics.cache_miss.count])

    x, before = either.fresh(), counts()
    first = either.ask(model, x)
    assert either.ask(model, x, request_id="another") == first
    assert either.ask(model, [[x, x]])["started"] > first["started"]
    wait_until(lambda: list(counts() - before) == [1, 2])
    assert either.metric("nv_cache_num_hits_per_model", model=model) == counts()[0]


def test_the_same_bytes_in_another_shape_are_a_hit_only_on_triton(either):
    x = either.fresh()
    shapes = [either.ask("two", rows)["Y"].shape for rows in ([[x, x]], [[x], [x]])]
    assert shapes == [(1, 2), (1, 2) if either.name == "triton" else (2, 1)]


def test_a_hit_needs_no_free_instance(either):
    first = either.ask("cached", x := either.fresh())
    with either.holding("cached"):
        assert either.ask("cached", x) == first


def test_an_error_is_not_kept(despina):
    """Triton answers the second with success and no outputs."""
    assert [despina.ask("two", 0).code for _ in range(2)] == ["INTERNAL"] * 2


def test_asking_for_another_output_gets_that_output(despina):
    x = despina.fresh()
    for names in (["Y"], ["Z"], [], ["Y"], ["Z"]):
        outputs = {name: array.item() for name, array in despina.ask("two", x, names).items()}
        assert outputs == {name: {"Y": x + 1, "Z": -x}[name] for name in names or "YZ"}


def test_request_parameters_are_part_of_the_question(despina):
    x = despina.fresh()
    assert [despina.ask("two", x, parameters={"times": n})["Z"].item() for n in (2, 3, 2)] == [-2 * x, -3 * x, -2 * x]


def test_the_steps_of_a_sequence_are_never_cached(despina):
    marks = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    assert despina.ask("stateful_chain", 1, **marks)["started"] < despina.ask("stateful_chain", 1, **marks)["started"]


@pytest.mark.parametrize(("model", "changed"), [("cached", "cached"), ("chain", "member"), ("caller", "member")])
def test_reloading_a_model_or_one_that_it_calls_makes_old_answers_miss(despina, model, changed):
    x = despina.fresh()
    despina.ask(model, x)  # A model's first call of another shows that it depends on that one.
    assert despina.ask(model, x) == despina.ask(model, x)
    code = RECORDER.replace("dict(row,", f"dict(row, edition={x},")
    write_model(despina.folder / "models", changed, None, {"1/model.py": code})
    despina.grpc.load_model(changed)
    assert despina.ask(model, x)["edition"] == x


def test_a_fallback_for_a_call_that_failed_is_not_kept(despina):
    x, models = despina.fresh(), ("forgiving", "forgiving_chain", "cautious")
    despina.grpc.unload_model("late")
    assert [despina.ask(model, x) for model in models] == [{"fallback": True}] * 3
    despina.grpc.load_model("late")
    assert not any("fallback" in despina.ask(model, x) for model in models)


def test_a_staged_members_answers_do_not_outlast_its_trial(despina):
    def rollout(move, **body):
        url = f"http://{despina.server.http}/v2/repository/models/on_trial/rollout/{move}"
        httpx.post(url, json=body, timeout=PATIENCE).raise_for_status()

    known, unknown = despina.fresh(), despina.fresh()
    live = despina.ask("trial_chain", known)
    write_model(despina.folder / "models", "on_trial", None, {"2/model.py": RECORDER.replace("(row,", "(row, new=1,")})
    rollout("stage", version=2, share=1)
    assert all("new" in despina.ask("trial_chain", x) for x in (known, unknown))
    rollout("rollback")
    assert "new" not in despina.ask("trial_chain", unknown) | despina.ask("trial_chain", known) | live


def test_a_hit_does_not_overtake_under_preserve_ordering(despina):
    first = despina.ask("ordered", x := despina.fresh())
    hits = despina.statistics("ordered").inference_stats.cache_hit.count
    with despina.holding("ordered"):
        future = despina.send("ordered", x)
        wait_until(lambda: despina.statistics("ordered").inference_stats.cache_hit.count > hits)
        assert not future.done()
    assert results([future]) == [first]


def test_the_budget_holds_and_the_least_recently_used_goes(despina):
    def hit(x, size=SIZE // 20):
        before = despina.statistics("two").inference_stats.cache_hit.count
        assert (despina.ask("two", np.full((1, size // 4), x))["Z"] == -x).all()
        return despina.statistics("two").inference_stats.cache_hit.count > before

    kept, forgotten, evictions = despina.fresh(), despina.fresh(), despina.metric("nv_cache_num_evictions")
    assert [hit(kept), hit(forgotten), hit(forgotten)] == [False, False, True]
    assert all(hit(kept) and not hit(despina.fresh()) for _ in range(12))
    assert not hit(forgotten)
    # An answer larger than the whole budget is not kept, and drives out nothing.
    assert [hit(kept, SIZE), hit(kept, SIZE), hit(kept)] == [False, False, True]
    assert 0.8 < despina.metric("nv_cache_util") <= 1
    assert despina.metric("nv_cache_num_evictions") > evictions
