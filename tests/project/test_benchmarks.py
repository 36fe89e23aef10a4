"""The parts of the benchmarks whose mistakes would show only as a wrong figure. Nothing here is timed."""

import numpy as np
import pytest

from benchmarks import generator, wire
from benchmarks.__main__ import select
from benchmarks.method import BenchmarkError, Load, alternate, percentile, ratios
from benchmarks.report import Figure, Table
from benchmarks.suites import latency, real


def test_a_result_is_the_median_of_ratios_within_rounds():
    # The ratio of the medians would be 4.
    assert Figure("", ratios([10, 40, 100], [5, 20, 10]), "x").value == 2


def test_contenders_take_turns_at_going_first():
    clock = iter(range(6))
    assert alternate("ab", lambda _: next(clock), 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_a_percentile_is_a_value_that_was_seen():
    assert [percentile([3, 1, 2, 400], percent) for percent in (0, 50, 75, 99)] == [1, 2, 3, 400]


@pytest.mark.parametrize(("value", "met"), [(99.9, False), (100, True), (250, True), (250.1, False), (np.nan, False)])
def test_a_target_is_judged_before_rounding(value, met):
    figure = Figure("wait", [value], " µs", at_least=100, at_most=250)
    assert figure.met is met
    assert Table("", [figure]).markdown().endswith("| yes |" if met else "| **no** |")


def test_an_answer_that_only_broadcasts_to_the_right_one_is_wrong():
    expected = {"y": np.ones((2, 3))}
    wire.check_answer({"y": np.ones((2, 3)) + 1e-6}, expected, "it")
    for answer in ({"y": np.ones((1, 3))}, {"y": np.full((2, 3), 1.01)}, {"y": np.full((2, 3), np.nan)}, {}):
        with pytest.raises(BenchmarkError):
            wire.check_answer(answer, expected, "it")


def test_shed_requests_raise_neither_the_rate_nor_lower_the_latency():
    timings = np.array([(200, 0.010)] * 4 + [(503, 0.001)] * 6, [("status", int), ("latency", float)])
    run = generator.Run(timings, seconds=2, busy=0, answers={}, bad_answer=b"")
    assert (run.load(), run.shed()) == (Load(rate=2, p50_ms=10, p99_ms=10), 6)


def test_the_load_swings_tenfold():
    times = latency.schedule(peak=10_000, seconds=4, seed=0)
    assert times == sorted(times)
    assert np.histogram(times, bins=4, range=(0, 4))[0] == pytest.approx([1000, 10_000] * 2, rel=0.1)


def test_the_best_fixed_setting_must_hold_the_target():
    limit = 20
    assert latency.best_fixed([Load(9, 1, limit + 1), Load(5, 1, 2), Load(7, 1, limit)], limit) == 2
    assert latency.best_fixed([Load(9, 1, limit + 2), Load(5, 1, limit + 1)], limit) == 1


def test_rows_are_chosen_by_name_and_a_misspelt_one_is_refused():
    chosen = select(["http:mlp,image-grpc", "delay", "http:echo-1"])
    images = ["image-grpc-8", "image-grpc-4x2", "image-grpc-1x8"]
    assert chosen == {"http": ["mlp-64", "mlp-grpc-64", *images, "echo-1"], "delay": []}
    for word in ("htp", "http:tin", "delay:tiny"):
        with pytest.raises(BenchmarkError):
            select([word])


def test_a_second_result_has_its_own_column_and_verdict():
    figure = Figure("row", [5], "x", at_least=4, also=Figure("Of the control", [80], "%", at_least=85))
    assert figure.verdicts() == [True, False]
    assert Table("", [figure]).markdown().endswith("| row | 5x | ≥ 4x | yes | 80% (≥ 85%: **no**) |")


def test_the_bare_runtime_gets_the_server_s_batch_sizes_and_equal_shapes():
    samples = [({"x": np.zeros((1, length))}, {}) for length in (5, 7, 5, 9, 5, 7)]
    batches = real.same_batches(samples, [1, 2, 3])
    assert [[inputs["x"].size for inputs, _ in batch] for batch in batches] == [[5, 5, 5], [7, 7], [9]]
