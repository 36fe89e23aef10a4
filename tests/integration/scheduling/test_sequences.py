"""The sequence batcher through real servers."""

import time

import numpy as np
import pytest
from support.loader import parameters
from support.traffic import FULL, PATIENCE, ensemble, python_model, results
from support.triton import wait_until

CONTROLS = """
control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [3, 7] } }
control_input { name: "END" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 0.5] } }
control_input { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } }
"""

TWO = "instance_group { kind: KIND_CPU count: 2 }"

CALLER = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        calls = [
            pb.InferenceRequest(
                model_name="direct", inputs=r.inputs(), requested_output_names=["REPORT"],
                correlation_id=r.correlation_id(), flags=r.flags(),
            )
            for r in requests
        ]
        return [pb.InferenceResponse(call.exec().output_tensors()) for call in calls]
"""

# Counts down from X, one number for each time that the request is scheduled.
COUNTDOWN = """
import json
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    left = {}

    def execute(self, requests):
        for request in requests:
            name, start, x = (pb.get_input_tensor_by_name(request, n).as_numpy().item() for n in ("ID", "START", "X"))
            self.left[name] = x if start == 7 else self.left[name] - 1
            report = json.dumps(dict(X=x, left=self.left[name], rows=len(requests)))
            response = pb.InferenceResponse([pb.Tensor("REPORT", np.array([[report]], object))])
            if self.left[name] > 1:
                request.get_response_sender().send(response)
                request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            else:
                request.get_response_sender().send(response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def sequences(settings="", size=2, ids="UINT64", idle=600_000_000, extra="", **options):
    control = f'control_input {{ name: "ID" control {{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_{ids} }} }}'
    batching = f"sequence_batching {{ max_sequence_idle_microseconds: {idle} {CONTROLS} {control} {settings} }}"
    return python_model(f"max_batch_size: {size} {batching} {extra}", **options)


MODELS = {
    "direct": sequences(),
    "pair": python_model(
        f"max_batch_size: 2 sequence_batching {{ max_sequence_idle_microseconds: 600000000 {CONTROLS} }} {TWO}"
    ),
    "patient": sequences("direct { minimum_slot_utilization: 1 max_queue_delay_microseconds: 600000000 }"),
    "oldest": sequences("oldest { max_candidate_sequences: 3 preserve_ordering: true }"),
    "brief": sequences(size=1, idle=200_000),
    "countdown": sequences(
        "iterative_sequence: true oldest { max_candidate_sequences: 4 }",
        extra="model_transaction_policy { decoupled: true }",
        code=COUNTDOWN,
    ),
    "through_ensemble": ensemble("direct"),
    "through_bls": python_model("max_batch_size: 1", CALLER),
}
ONLY_DESPINA = {
    "narrow": sequences(size=1, extra=parameters(**{"despina.max_backlog": 1})),
    # Triton 2.51's Python backend cannot read a string control.
    "named": sequences(ids="STRING"),
}


def at(sequence, flags=""):
    return {"sequence_id": sequence, "sequence_start": "S" in flags, "sequence_end": "E" in flags}


def controls(report):
    return [report[name][0] for name in ("START", "END", "READY", "ID")]


def close(traffic, model, *names):
    assert all("X" in report for report in results([traffic.send(model, 0, **at(name, "E")) for name in names]))


@pytest.mark.parametrize(
    ("model", "name"),
    [("direct", 2**64 - 1), ("oldest", 5), ("through_ensemble", 6), ("through_bls", 7)],
)
def test_the_model_is_given_all_four_controls(either, model, name):
    if either.protocol == "grpc" and isinstance(name, int):
        name = min(name, 2**63 - 1)  # The client sends a signed parameter.
    seen = [controls(either.ask(model, 0, **at(name, flags))) for flags in ("S", "", "E", "SE")]
    assert seen == [[7, 0, True, name], [3, 0, True, name], [3, 0.5, True, name], [7, 0.5, True, name]]


@pytest.mark.parametrize(
    ("model", "x", "options", "opening"),
    [
        ("direct", 0, {}, "inference request to model 'direct' must specify a non-zero or non-empty correlation ID"),
        ("direct", 0, at(404), "inference request for sequence 404 to model 'direct' must specify the START flag"),
        ("pair", 0, at("a b"), "inference request for sequence a b to model 'pair' must specify the START flag"),
        ("direct", [[0], [0]], at(1, "S"), "inference request to model 'direct' must specify batch-size 1"),
    ],
)
def test_a_wrong_step_is_refused(either, model, x, options, opening):
    assert either.ask(model, x, **options).is_a("INVALID_ARGUMENT", opening)


def test_an_id_must_have_the_type_of_its_control(despina):
    assert despina.ask("named", 0, **at("naïve 7", "SE"))["ID"] == ["naïve 7"]
    for model, name in (("direct", "text"), ("named", 1)):
        assert despina.ask(model, 0, **at(name, "SE")).is_a("INVALID_ARGUMENT", "sequence batching control 'ID' data")


def test_a_string_id_has_at_most_128_bytes(either):
    assert either.ask("pair", 1, **at("é" * 64, "SE"))["X"] == [1]
    refusal = either.ask("pair", 1, **at("é" * 64 + "x", "SE"))
    assert refusal.is_a("UNIMPLEMENTED", "string correlation ID cannot be longer than 128 characters")


def test_an_ended_sequence_is_forgotten_and_a_second_start_restarts(either):
    assert [either.ask("direct", 0, **at(8, flags))["START"] for flags in ("S", "S", "E")] == [[7], [7], [3]]
    assert either.ask("direct", 0, **at(8)).code == "INVALID_ARGUMENT"


def test_direct_keeps_each_sequence_in_its_row_and_fills_the_gaps(either):
    assert either.ask("direct", 1, **at(1, "S"))["batch"] == [1]
    assert either.ask("direct", 2, **at(2, "S"))["batch"] == [None, 2]
    with either.holding("direct", **at(1)):
        futures = [either.enqueue("direct", x, **at(name)) for name, x in ((2, 20), (1, 10), (2, 21))]
    assert [report["batch"] for report in results(futures)] == [[10, 20], [10, 20], [None, 21]]
    close(either, "direct", 1, 2)


def test_direct_can_wait_for_its_slots_to_fill(either):
    futures = [either.enqueue("patient", name, **at(name, "SE")) for name in (1, 2)]
    assert [report["batch"] for report in results(futures)] == [[1, 2]] * 2


def test_sequences_spread_over_instances_and_stay_there(either):
    first, later = ([either.ask("pair", 0, **at(name, flags))["instance"] for name in "abcd"] for flags in "SE")
    assert first == later
    assert first[0] != first[1] and first[2] != first[3]


def test_oldest_has_no_fillers_and_one_step_of_a_sequence_in_a_batch(either):
    assert [either.ask("oldest", name, **at(name, "S"))["batch"] for name in (1, 2, 3)] == [[1], [2], [3]]
    with either.holding("oldest", **at(1)):
        futures = [either.enqueue("oldest", x, **at(name)) for name, x in ((3, 30), (3, 31), (2, 20))]
    assert [report["batch"] for report in results(futures)] == [[30, 20], [31], [30, 20]]
    close(either, "oldest", 1, 2, 3)


def test_the_backlog_collects_steps_until_a_slot_is_free(either):
    for name in (1, 2):
        either.ask("direct", 0, **at(name, "S"))
    steps = ((3, "S"), (4, "SE"), (3, ""), (3, "E"))
    futures = [either.enqueue("direct", x, **at(*step)) for x, step in enumerate(steps)]
    assert not any(future.done() for future in futures)
    close(either, "direct", 1)
    assert [report["batch"] for report in sorted(results(futures), key=lambda r: r["started"])] == [[0], [2], [3], [1]]
    close(either, "direct", 2)


def test_a_timeout_fails_a_whole_backlogged_sequence(either):
    for name in (1, 2):
        either.ask("direct", 0, **at(name, "S"))
    futures = [either.enqueue("direct", 0, **at(3, "S")), either.send("direct", 0, timeout=1000, **at(3))]
    opening = "timeout of the corresponding sequence has been expired"
    assert all(outcome.is_a("UNAVAILABLE", opening) for outcome in results(futures))
    close(either, "direct", 1, 2)


def test_the_backlog_is_bounded(despina):
    despina.ask("narrow", 0, **at(1, "S"))
    waiting = despina.enqueue("narrow", 2, **at(2, "SE"))
    assert despina.ask("narrow", 3, **at(3, "SE")).is_a("UNAVAILABLE", FULL)
    close(despina, "narrow", 1)
    assert waiting.result(PATIENCE)["X"] == [2]


def test_an_idle_sequence_expires_and_frees_its_slot(either):
    either.ask("brief", 0, **at(1, "S"))
    assert either.ask("brief", 2, **at(2, "SE"))["X"] == [2]
    refusal = either.ask("brief", 0, **at(1))
    assert refusal.is_a("INVALID_ARGUMENT", "inference request for sequence 1 to model 'brief' must specify the START")
    assert ("it expired after 200000 microseconds idle" in refusal.message) == (either.name == "despina")


def test_a_slow_step_expires_its_own_sequence_only_on_triton(either_grpc):
    name = either_grpc.fresh()
    with either_grpc.holding("brief", **at(name, "S")):
        time.sleep(0.6)  # The step outlasts the sequence's idle limit.
        following = either_grpc.enqueue("brief", 1, **at(name, "E"))
    (outcome,) = results([following])
    assert outcome.code == "INVALID_ARGUMENT" if either_grpc.name == "triton" else outcome["X"] == [1]


def cancel(traffic, future):
    future.call.cancel()
    if traffic.name == "triton":
        time.sleep(1.5)  # Triton looks for cancellations once a second, and shows no sign of having found one.
    else:
        # The server reads a connection in order, so it has the cancellation by the time it answers a later call.
        results([future])
        assert traffic.grpc.is_server_live()


def test_cancelling_a_waiting_step_cancels_the_rest_of_its_sequence(either_grpc):
    with either_grpc.holding("direct", **at(1, "S")):
        futures = [either_grpc.enqueue("direct", x, **at(1)) for x in range(3)]
        cancel(either_grpc, futures[1])
    before, _, after = results(futures)
    assert (before["X"], after.code) == ([0], "CANCELLED")
    wait_until(lambda: getattr(either_grpc.ask("direct", 0, **at(1)), "code", "") == "INVALID_ARGUMENT")


def test_cancelling_a_running_step_leaves_the_sequence_open(either_grpc):
    with either_grpc.holding("direct", **at(1, "S")) as running:
        cancel(either_grpc, running)
    assert either_grpc.ask("direct", 1, **at(1, "E"))["X"] == [1]


@pytest.mark.parametrize("model", ["direct", "oldest", "through_ensemble"])
def test_steps_on_one_stream_keep_their_order(either_grpc, model):
    count, names = 60, (11, 12, 13)
    with either_grpc.stream() as (send, receive):
        for x in range(count):
            for name in names:
                send(model, x, **at(name, "S" * (x == 0) + "E" * (x == count - 1)))
        reports = receive(count * len(names))
    for name in names:
        own = [report for report in reports if report["ID"] == [name]]
        assert [report["X"][0] for report in own] == list(range(count))
        assert np.all(np.diff([report["started"] for report in own]) > 0)


def test_iterative_requests_are_batched_again_until_each_is_done(either_grpc):
    with either_grpc.stream() as (send, receive):
        for x in (200, 3):
            send("countdown", x)
        reports = receive(203)
    for x in (200, 3):
        assert [report["left"] for report in reports if report["X"] == x] == list(range(x, 0, -1))


def test_a_cancelled_iterative_request_gives_up_its_slot(_despina):
    for _ in range(5):  # One more than there are slots.
        with _despina.stream() as (send, receive):
            send("countdown", 10**9)
            assert receive(2)[1]["left"] == 10**9 - 1
