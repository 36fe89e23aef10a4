"""Ensembles through the server, with their steps in workers and in threads."""

import json

import pytest
import tritonclient.grpc as grpc
from support.python_models import (
    DECOUPLED,
    TENSORS,
    floats,
    grpc_floats,
    infer,
    later,
    lines,
    outputs,
    post,
    statistics,
    stream,
    write_ensemble,
    write_puppet,
)
from support.triton import TritonProcess, wait_until

from despina.testing import ServerProcess

TWO_INPUTS = TENSORS + 'input { name: "W" data_type: TYPE_FP32 dims: -1 optional: true }'
JOIN = "w = pb.get_input_tensor_by_name(request, 'W'); y = [*x, *(w.as_numpy() if w else [-1])]"
COUNT = "[send([n]) for n in range(int(x[0]))]; finish()"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_puppet(root, "a")
    write_puppet(root, "b", TENSORS + "instance_group { count: 2 }")
    write_puppet(root, "join", TWO_INPUTS)
    write_puppet(root, "source", DECOUPLED)
    batching = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    write_puppet(root, "batching", TENSORS + batching)
    write_ensemble(root, "chain", "b X=T : Y=Y", "a X=X : Y=T", outputs="Y T")
    write_ensemble(root, "diamond", "a X=X : Y=left", "b X=X : Y=right", "join X=left W=right : Y=Y")
    write_ensemble(root, "twins", "a X=X : Y=y Z=z", "b X=y : Y=changed", "join X=changed W=z : Y=Y")
    write_ensemble(root, "shared", "a X=X : Y=t", "b X=t : Y=changed", "join X=changed W=t : Y=Y")
    write_ensemble(root, "nested", "diamond X=X : Y=t", "diamond X=t : Y=Y")
    write_ensemble(root, "optional", "join X=X W=W : Y=Y", inputs="X W?")
    write_ensemble(root, "batched", "a X=X : Y=t", "batching X=t : Y=u", "b X=u : Y=Y")
    write_ensemble(root, "streamed", "a X=X : Y=t", "source X=t : Y=u", "b X=u : Y=Y")
    write_ensemble(root, "restreamed", "source X=X : Y=t", "source X=t : Y=Y")
    return root


@pytest.fixture(scope="module", params=["process", "thread"])
def server(request, repository):
    with ServerProcess(
        repository, f"--hosting={request.param}", "--model-control-mode=explicit", "--load-model=*"
    ) as it:
        yield it


@pytest.fixture(scope="module")
def triton(repository):
    with TritonProcess(repository) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "code", "expected"),
    [
        ("chain", {"a": "y = x + 1", "b": "y = x * 10"}, {"Y": [30], "T": [3]}),
        ("diamond", {"a": "y = x + 1", "b": "y = x * 10", "join": JOIN}, {"Y": [3, 20]}),
        ("nested", {"a": "y = x + 1", "b": "y = x * 10", "join": JOIN}, {"Y": [4, 21, 30, 200]}),
        ("optional", {"join": JOIN}, {"Y": [2, -1]}),
    ],
)
def test_replies_are_those_of_triton(triton, server, model, code, expected):
    theirs, ours = (infer(each, model, [2], **code).json() for each in (triton, server))
    for reply in (theirs, ours):
        assert {output["name"]: output["data"] for output in reply["outputs"]} == expected
        reply["outputs"].sort(key=json.dumps)
    assert ours == theirs


def test_a_step_fails_as_on_triton_and_is_named(triton, server):
    code = "response = pb.InferenceResponse(error=pb.TritonError('too hot', pb.TritonError.INVALID_ARG))"
    theirs, ours = (infer(each, "chain", a=code) for each in (triton, server))
    assert ours.status_code == theirs.status_code == 400
    assert ours.json()["error"] == theirs.json()["error"] + " [step 2 ('a')]"


def test_an_optional_input_reaches_its_step(server):
    reply = post(server, "models/optional/infer", inputs=[floats(1), floats(2, name="W")], parameters={"join": JOIN})
    assert outputs(reply) == {"Y": [1, 2]}


def test_an_absent_output_fails_only_a_step_that_needs_it(server):
    assert outputs(infer(server, "twins", join=JOIN)) == {"Y": [1, -1]}
    assert outputs(infer(server, "chain", b="y = None")) == {"T": [1]}
    assert "missing required input(s) ['X'] [step 1 ('b')]" in infer(server, "chain", a="y = None").json()["error"]


@pytest.mark.parametrize(("wanted", "value", "runs_of_b"), [("T", 2, 0), ("Y", 20, 1)])
def test_any_one_output_can_be_asked_for_and_unneeded_steps_do_not_run(server, wanted, value, runs_of_b):
    before = statistics(server, "b")["execution_count"]
    body = {"inputs": [floats(1)], "outputs": [{"name": wanted}], "parameters": {"a": "y = x + 1", "b": "y = x * 10"}}
    assert outputs(post(server, "models/chain/infer", **body)) == {wanted: [value]}
    assert statistics(server, "b")["execution_count"] == before + runs_of_b


def test_branches_run_at_the_same_time(server, tmp_path):
    meet = f"note('{tmp_path}/in'); until(lambda: os.path.getsize('{tmp_path}/in') == 2)"
    assert outputs(infer(server, "diamond", a=meet, b=meet, join=JOIN)) == {"Y": [1, 1]}


def test_a_step_is_batched_by_its_own_scheduler(server):
    replies = [later(infer, server, "batched", [n], batching="y = x + 100 * batch") for n in range(3)]
    assert [outputs(reply.result())["Y"] for reply in replies] == [[300], [301], [302]]


@pytest.mark.parametrize(("model", "first"), [("shared", "y = x"), ("twins", "y = z = x + 0"), ("diamond", "")])
def test_a_step_that_writes_to_its_input_harms_no_other(server, model, first):
    assert outputs(infer(server, model, [1], a=first, b="x[:] = 9", join=JOIN))["Y"] in ([9, 1], [1, 9])


def test_a_step_cannot_change_an_output_of_the_ensemble(server):
    assert outputs(infer(server, "chain", [1], b="x[:] = 9")) == {"Y": [9], "T": [1]}


def test_the_id_and_parameters_reach_every_step_over_grpc(server, tmp_path):
    code = f"note('{tmp_path}/seen', [request.request_id(), parameters['n'], parameters['yes'], parameters['é']])"
    parameters = {"a": code, "b": code, "n": -7, "yes": True, "é": "ü"}
    with grpc.InferenceServerClient(server.grpc) as client:
        for model in ("a", "chain"):
            client.infer(model, grpc_floats([1]), request_id="mine", parameters=parameters)
    assert lines(tmp_path / "seen") == ["['mine', -7, True, 'ü']"] * 3


def test_a_failed_branch_cancels_the_other(server, tmp_path):
    failing = f"until(lambda: os.path.exists('{tmp_path}/began')); 1 / 0"
    reply = infer(server, "diamond", a=failing, b=f"note('{tmp_path}/began'); until(request.is_cancelled)")
    assert reply.json()["error"].startswith("in ensemble 'diamond', Failed to process the request(s) for model 'a_0")
    assert "ZeroDivisionError" in reply.json()["error"]


def test_a_stream_keeps_its_order_through_a_step_with_two_instances(server):
    code = {"source": COUNT, "b": "time.sleep(0.02 * (x[0] % 3 == 0)); y = x * 2"}
    assert stream(server, "streamed", [20], [0], **code) == [[*([2 * n] for n in range(20)), None], [None]]


def test_a_stream_can_feed_its_own_model(server):
    code = "[send([-1]) for _ in range(int(x[0]))] if x[0] > 0 else send([7]); finish()"
    assert stream(server, "restreamed", [300], source=code) == [[[7]] * 300 + [None]]


def test_a_failure_in_mid_stream_is_sent_once_and_stops_the_source(server, tmp_path):
    source = f"send([1]); until(request.is_cancelled); finish(); note('{tmp_path}/stopped')"
    [[error]] = stream(server, "streamed", [1], source=source, b="1 / 0")
    assert error.endswith("[step 3 ('b')]")
    wait_until((tmp_path / "stopped").exists)


def test_the_limit_on_requests_in_flight_holds_over_all_requests(server, repository, tmp_path):
    write_ensemble(repository, "limited", "max_inflight_requests: 1", "b X=X : Y=Y")
    try:
        assert post(server, "repository/models/limited/load").status_code == 200
    finally:
        (repository / "limited").rename(tmp_path / "limited")  # Triton 2.51 lacks the field.
    code = f"note('{tmp_path}/log', 'in'); time.sleep(0.05); note('{tmp_path}/log', 'out')"
    replies = [later(infer, server, "limited", [n], b=code) for n in range(5)]
    assert [outputs(reply.result())["Y"] for reply in replies] == [[n] for n in range(5)]
    assert lines(tmp_path / "log") == ["in", "out"] * 5


@pytest.mark.parametrize(
    ("steps", "line", "message"),
    [
        (["a X=x : Y=Y"], 5, "input 'X' of step 1 ('a') needs tensor 'x', which is no input"),
        (["a X=X : Y=t"], 3, "the ensemble's output 'Y' needs tensor 'Y'"),
        (["a X=X : y=Y"], 5, "the model of step 1 ('a') has no output 'y'; did you mean 'Y'?"),
        (["a X=X : Y=Y", "b X=X : Y=Y"], 6, "tensor 'Y' is both output 'Y' of step 1 ('a') and"),
        (["join W=X : Y=Y"], 5, "step 1 ('join') does not map its model's input 'X'"),
        (["join X=X W=u : Y=Y", "a X=Y : Y=u"], None, "its steps wait for each other"),
        (["source X=X : Y=t", "join X=t W=X : Y=Y"], 6, "'t' streams from step 1 ('source')"),
        (['step { model_name: "a" input_map { source_index: 0 } }'], 5, "key"),
    ],
)
def test_faulty_wiring_is_refused_at_load(server, repository, tmp_path, steps, line, message):
    write_ensemble(repository, "faulty", *steps)
    try:
        error = post(server, "repository/models/faulty/load").json()["error"]
    finally:
        post(server, "repository/models/faulty/unload")
        (repository / "faulty").rename(tmp_path / "faulty")
    assert message in error
    assert f"config.pbtxt:{line or ''}" in error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            ("TYPE_FP32", "TYPE_INT32"),
            "tensor 'X' is TYPE_INT32 as the ensemble's input 'X' but TYPE_FP32 as input 'X'",
        ),
        (("dims: -1", "dims: [2, 2]"), "tensor 'X' has shape [2,2] as the ensemble's input 'X' but [-1] as input 'X'"),
    ],
)
def test_types_and_shapes_are_checked_at_load(server, repository, tmp_path, change, message):
    config = write_ensemble(repository, "faulty", "a X=X : Y=Y") / "config.pbtxt"
    config.write_text(config.read_text().replace(*change, 1))
    try:
        assert f"{message} of step 1 ('a')" in post(server, "repository/models/faulty/load").json()["error"]
    finally:
        post(server, "repository/models/faulty/unload")
        (repository / "faulty").rename(tmp_path / "faulty")
