"""The rate limiter through real servers."""

import time

import pytest
from support.traffic import python_model, results, serve
from support.triton import wait_until


def limited(count, priority=1, resource="R"):
    limiter = f'rate_limiter {{ resources {{ name: "{resource}" count: {count} }} priority: {priority} }}'
    return python_model(f"max_batch_size: 1 instance_group {{ kind: KIND_CPU count: 1 {limiter} }}")


FLAGS = ["--rate-limit=execution_count", "--rate-limit-resource=R:4", "--rate-limit-resource=S:1"]
MODELS = {
    "bulk": limited(4, priority=1000),
    "critical": limited(4),
    "half": limited(2),
    "other_half": limited(2),
    "apart": limited(1, resource="S"),
}


def test_instances_run_together_only_while_their_resources_suffice(either):
    executions = either.statistics("other_half").execution_count
    with either.holding("half"):
        with either.holding("other_half"):
            assert either.ask("apart", 1)["X"] == [1]
            future = either.enqueue("critical", 1)
        wait_until(lambda: either.statistics("other_half").execution_count > executions)
        assert either.pending("critical") == 1
        freed = time.monotonic_ns()
    assert results([future])[0]["started"] > freed


def test_a_critical_model_goes_first(either):
    either.ask("bulk", 0)
    with either.holding("half"):
        futures = [either.enqueue(model, 1) for model in ("bulk", "critical")]
    bulk, critical = results(futures)
    assert critical["started"] < bulk["started"]


def test_a_critical_models_queue_is_served_before_a_bulk_one(despina):
    with despina.holding("bulk"):
        futures = [despina.enqueue(model, x) for x, model in enumerate(["bulk"] * 3 + ["critical"] * 3)]
    assert [r["X"][0] for r in sorted(results(futures), key=lambda r: r["started"])] == [3, 4, 5, 0, 1, 2]


def test_resources_mean_nothing_while_the_limiter_is_off(tmp_path):
    with serve("despina", tmp_path, {"a": limited(1), "b": limited(1)}) as traffic, traffic.holding("a"):
        assert traffic.ask("b", 1)["X"] == [1]


def test_a_demand_above_the_capacity_fails_the_load(tmp_path):
    message = r"config.pbtxt:\d+: an instance needs 5 of resource 'R' but --rate-limit-resource provides 4"
    with pytest.raises(RuntimeError, match=message), serve("despina", tmp_path, {"greedy": limited(5)}, *FLAGS):
        pass
