"""The dynamic batcher through real servers: sizes, priorities, queue policies and ordering."""

import time

import numpy as np
import pytest
from support.traffic import FULL, TENSORS, python_model, results
from support.triton import wait_until

FOREVER = "max_queue_delay_microseconds: 600000000"
OPTIONAL = TENSORS + 'input { name: "EXTRA" data_type: TYPE_INT32 dims: 1 optional: true }'
POLICIES = """
priority_levels: 4 default_priority_level: 2
default_queue_policy { allow_timeout_override: true }
priority_queue_policy { key: 1 value { max_queue_size: 2 } }
priority_queue_policy { key: 3 value { default_timeout_microseconds: 300000 } }
priority_queue_policy {
  key: 4 value { timeout_action: DELAY default_timeout_microseconds: 600000000 allow_timeout_override: true }
}
"""
OVERRIDE = "default_queue_policy { default_timeout_microseconds: 600000000 allow_timeout_override: true }"


def batcher(settings, size=8, extra="", **options):
    return python_model(f"max_batch_size: {size} dynamic_batching {{ {settings} }} {extra}", **options)


MODELS = {
    "alone": python_model("max_batch_size: 8"),
    "four": batcher(f"preferred_batch_size: 4 {FOREVER}", tensors=OPTIONAL),
    "delayed": batcher("max_queue_delay_microseconds: 200000"),
    "levels": batcher(POLICIES, size=1),
    "override": batcher(OVERRIDE, size=4),
    "ordered": batcher("preserve_ordering: true", size=1, extra="instance_group { kind: KIND_CPU count: 2 }"),
    "ragged": batcher(FOREVER, size=4, tensors=TENSORS.replace("dims: -1", "dims: -1 allow_ragged_batch: true")),
}
ONLY_DESPINA = {
    "hinted": batcher(""),
    "target": batcher("", extra='parameters { key: "despina.latency_target_ms" value { string_value: "300" } }'),
}


def batches(futures):
    return [report["batch"] for report in results(futures)]


def order(futures):
    return [report["X"][0] for report in sorted(results(futures), key=lambda report: report["started"])]


def test_without_a_batcher_requests_run_alone_in_order_whatever_their_priority_and_timeout(either):
    with either.holding("alone"):
        futures = [either.enqueue("alone", x, priority=4 - x, timeout=1) for x in (1, 2, 3)]
    assert (batches(futures), order(futures)) == ([[1], [2], [3]], [1, 2, 3])


def test_a_preferred_size_in_rows_goes_without_waiting_for_the_delay(either):
    futures = [either.enqueue("four", x) for x in (1, [[2], [0]], 3)]
    assert batches(futures) == [[1, 2, 3]] * 3


def test_a_request_is_never_split_and_may_exceed_the_preferred_size(either):
    assert either.ask("four", [[6]] * 6)["batch"] == [6]
    first = either.enqueue("four", [[1]] * 3)
    second = either.send("four", [[2]] * 3)
    assert batches([first]) == [[1]]
    assert batches([second, either.send("four", 3)]) == [[2, 3]] * 2


@pytest.mark.parametrize("names", [("X",), ("X", "EXTRA")])
def test_another_shape_or_set_of_inputs_ends_a_batch(either, names):
    first = either.enqueue("four", 1)
    other = either.send("four", {name: np.full((4, 3 - len(names)), 2, np.int32) for name in names})
    assert batches([first, other]) == [[1], [2]]


def test_a_lone_request_waits_out_the_delay(either):
    sent = time.monotonic_ns()
    assert either.ask("delayed", 1)["started"] - sent >= 200_000_000


def test_requests_pile_up_into_batches_while_the_instance_is_busy(either):
    with either.holding("override"):
        futures = [either.enqueue("override", x) for x in range(6)]
    assert batches(futures) == [[0, 1, 2, 3]] * 4 + [[4, 5]] * 2


def test_priorities_are_strict_and_unknown_ones_are_the_default(either):
    with either.holding("levels"):
        futures = [either.enqueue("levels", x, priority=level) for x, level in enumerate((4, 0, 99, 1, 2))]
    assert order(futures) == [3, 1, 2, 4, 0]


def test_a_full_level_refuses_and_the_others_go_on(either):
    with either.holding("levels"):
        futures = [either.enqueue("levels", x, priority=level) for x, level in enumerate((1, 1, 2))]
        assert either.ask("levels", 9, priority=1).is_a("UNAVAILABLE", FULL)
    assert order(futures) == [0, 1, 2]


@pytest.mark.parametrize(("model", "options"), [("levels", {"priority": 3}), ("override", {"timeout": 300_000})])
def test_a_timeout_fires_while_the_instance_is_busy(either, model, options):
    with either.holding(model):
        before = either.metric("nv_inference_request_failure", model=model, reason="REJECTED")
        sent = time.monotonic()
        assert either.ask(model, 1, **options).is_a("UNAVAILABLE", "Request timeout expired")
        assert time.monotonic() - sent >= 0.3
        wait_until(lambda: either.metric("nv_inference_request_failure", model=model, reason="REJECTED") > before)


def test_a_timeout_fires_on_time(despina):
    """Triton looks about every 500 ms. A busy machine can only add time, so the best of several tries counts."""
    with despina.holding("levels"):
        waits = []
        while len(waits) < 20 and min(waits, default=1e9) > 320_000:
            waits.append(int(despina.ask("levels", 1, priority=3).message.split()[4]))
    assert 300_000 <= min(waits) <= 320_000


def test_a_delayed_request_goes_behind_the_others_of_its_level(either):
    with either.holding("levels"):
        futures = [either.enqueue("levels", 0, priority=4, timeout=1000), either.enqueue("levels", 1, priority=4)]
        time.sleep(0.01)  # The first request's timeout passes.
    assert order(futures) == [1, 0]


def test_a_requests_timeout_with_no_default_is_ignored_only_by_triton(either):
    with either.holding("levels"):
        future = either.enqueue("levels", 1, timeout=1000)
        time.sleep(0.05)  # The request's timeout passes.
    (outcome,) = results([future])
    assert outcome["X"] == [1] if either.name == "triton" else outcome.is_a("UNAVAILABLE", "Request timeout expired")


def test_a_cancelled_request_leaves_its_batch(either_grpc):
    with either_grpc.holding("override"):
        futures = [either_grpc.enqueue("override", x) for x in range(3)]
        futures.pop(1).call.cancel()
        # Triton keeps it in the queue, and looks for cancellations once a second.
        time.sleep(1.5) if either_grpc.name == "triton" else wait_until(lambda: either_grpc.pending("override") == 2)
    assert batches(futures) == [[0, 2]] * 2


def test_preserve_ordering_runs_in_parallel_and_answers_in_order(either):
    before = either.statistics("ordered").execution_count
    with either.holding("ordered") as first:
        later = [either.send("ordered", x) for x in (1, 2)]
        wait_until(lambda: either.statistics("ordered").execution_count == before + 2)
        assert not any(future.done() for future in later)
    held, *others = results([first, *later])
    assert [report["X"] for report in others] == [[1], [2]]
    assert held["instance"] not in {report["instance"] for report in others}


def test_ragged_requests_share_a_batch(either):
    futures = [either.enqueue("ragged", [[length] * length]) for length in (1, 2, 3, 4)]
    assert batches(futures) == [[1, 2, 3, 4]] * 4


def test_one_hint_says_why_unequal_lengths_do_not_batch(despina):
    with despina.holding("hinted"):
        futures = [despina.enqueue("hinted", [[length] * length]) for length in (1, 2, 3, 4)]
    assert batches(futures) == [[1], [2], [3], [4]]
    assert despina.server.log.count("model 'hinted': requests could not share a batch") == 1


def test_a_metric_says_why_each_batch_was_cut(despina):
    def cuts():
        reasons = ("full", "preferred", "delay", "shape", "idle")
        return {reason: despina.metric("despina_batch_cuts_total", reason=reason) for reason in reasons}

    before = cuts()
    results([despina.enqueue("four", 1), despina.enqueue("four", [[1, 2]] * 4)])
    for model, x in (("delayed", 1), ("delayed", [[1]] * 8), ("override", 1)):
        despina.ask(model, x)
    assert cuts() == {reason: count + 1 for reason, count in before.items()}


def test_a_latency_target_sheds_what_it_cannot_serve_in_time(despina):
    with despina.holding("target"):
        assert despina.ask("target", 1).is_a("UNAVAILABLE", "model 'target' is too busy to answer within its latency")
    wait_until(lambda: isinstance(despina.ask("target", 1), dict))
