import dataclasses
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.gpu_doubles.machine import Stream
from support.tensorrt_models import (
    ADD_SUB,
    DOUBLE,
    NONZERO,
    PAIRS,
    SPREAD,
    SPREADS,
    UP_TO_8,
    UP_TO_64,
    graph,
    infer,
    parameters,
    request,
    rows,
)

from despina.backend import Code, ConfigError, Device, Error, InvalidArgument, Unavailable
from despina.base.cuda.device import fatal_error

BOTH = 'instance_group { profile: ["0", "1"] }'


def test_shapes_grow_and_shrink_and_earlier_results_stay(bench):
    model = bench.load(bench.plan(ADD_SUB, PAIRS))
    inputs = [rows(*shape) for shape in [(1, 2), (8, 5000), (2, 7), (2, 7), (1, 1)]]
    inputs[3] = -inputs[3]
    results = [infer(model, a=a, b=a[:, ::-1]) for a in inputs]
    for a, result in zip(inputs, results, strict=True):
        assert_array_equal(result["sum"], a + a[:, ::-1], strict=True)
        assert_array_equal(result["less"], a - a[:, ::-1], strict=True)


def test_an_output_that_is_updated_in_place_has_its_inputs_address(simulated):
    content = graph("g (float[N, 3] x) => (float[N, 3] x_in_place) { x_in_place = Neg(x) }")
    model = simulated.load(simulated.plan(content, UP_TO_64))
    for count in (6, 64, 7):
        assert_array_equal(infer(model, x=rows(count))["x_in_place"], -rows(count))


def test_an_engine_with_fixed_shapes(bench):
    model = bench.load(bench.plan(graph("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")))
    assert_array_equal(infer(model, x=rows(2))["y"], -rows(2))


def test_a_warm_batch_allocates_nothing_copies_only_what_is_wanted_and_waits_once(simulated):
    model = simulated.load(simulated.plan(ADD_SUB, PAIRS))
    infer(model, a=rows(8), b=rows(8))
    simulated.machine.calls.clear()
    responses = model.execute([request(model, {"a": rows(n), "b": rows(n)}, ("sum",)) for n in (1, 3)])
    assert_array_equal(responses[1]["sum"], 2 * rows(3))
    expected = {"copy host to device": 1, "run on GPU 0 profile 0": 1, "copy device to host": 1, "sleep": 1}
    assert simulated.machine.calls == expected


def test_a_shape_outside_the_profile_is_the_callers_fault(bench):
    model = bench.load(bench.plan(ADD_SUB, PAIRS))
    with pytest.raises(InvalidArgument, match="dimension 1 to be between 1 and 5000 but received 5001, for input 'a'"):
        infer(model, a=rows(1, 5001), b=rows(1, 5001))
    with pytest.raises(InvalidArgument, match="shapes do not agree"):
        infer(model, a=rows(1, 3), b=rows(1, 4))
    assert_array_equal(infer(model, a=rows(1), b=rows(1))["sum"], 2 * rows(1))
    assert not fatal_error()


def test_profiles_cover_their_union_and_only_the_first_is_used_by_default(bench):
    plan = bench.plan(DOUBLE, UP_TO_8, UP_TO_64)
    model = bench.load(plan, BOTH)
    for count in (1, 64, 7, 9, 2):
        assert_array_equal(infer(model, x=rows(count))["y"], 2 * rows(count))
    with pytest.raises(InvalidArgument, match="between 1 and 8 but received 9"):
        infer(bench.load(plan), x=rows(9))


def test_the_profile_tuned_closest_is_chosen(simulated):
    tuned_for_7 = {"x": [(1, 3), (7, 3), (64, 3)]}
    model = simulated.load(simulated.plan(DOUBLE, UP_TO_8, tuned_for_7), BOTH)
    for count in (5, 6, 8):
        infer(model, x=rows(count))
    assert [simulated.machine.calls[f"run on GPU 0 profile {index}"] for index in (0, 1)] == [1, 2]


@pytest.mark.parametrize(("strategy", "size"), [("STATIC", 1 << 17), ("ON_PROFILE_CHANGE", 1 << 16)])
def test_the_allocation_strategy_sizes_the_scratch_memory(simulated, strategy, size):
    plan = simulated.plan(DOUBLE, UP_TO_8, UP_TO_64)
    model = simulated.load(plan, parameters(execution_context_allocation_strategy=strategy))
    assert simulated.machine.used(0) // 4096 * 4096 == size
    assert_array_equal(infer(model, x=rows(1))["y"], 2 * rows(1))


def test_outputs_whose_size_depends_on_the_data(bench):
    config = 'input { name: "x" data_type: TYPE_FP32 dims: -1 }'
    model = bench.load(bench.plan(NONZERO, {"x": [(1,), (4,), (4000,)]}), config)
    for values in ([0, 1, 0, 2], [0, 0, 0, 0], [1] * 4000, [5, 0, 0, 0]):
        x = np.array(values, np.float32)
        assert_array_equal(infer(model, x=x)["found"], np.array(np.nonzero(x)), strict=True)


def test_shape_tensors_with_and_without_batching(bench):
    plan = bench.plan(SPREAD, SPREADS)
    whole = bench.load(plan)
    for width in (3, 5):
        assert_array_equal(infer(whole, x=rows(2, 1), shape=np.array([2, width]))["y"], rows(2, 1).repeat(width, 1))
    with pytest.raises(InvalidArgument, match="received 7, for input 'shape'"):
        infer(whole, x=rows(2, 1), shape=np.array([2, 7]))
    batched = bench.load(plan, "max_batch_size: 8")
    responses = batched.execute([request(batched, {"x": rows(n, 1), "shape": np.array([4])}) for n in (1, 3)])
    assert_array_equal(responses[1]["y"], rows(3, 1).repeat(4, 1))


def test_a_shape_output_is_repeated_for_each_row_without_the_batch_size(simulated):
    content = graph("g (float[N, H, W] x) => (int64[3] size) { size = Shape(x) }")
    model = simulated.load(simulated.plan(content, {"x": [(1, 1, 1), (2, 2, 2), (4, 9, 9)]}), "max_batch_size: 4")
    assert infer(model, x=np.zeros((2, 5, 7), np.float32))["size"].tolist() == [[5, 7], [5, 7]]


def test_instances_share_one_engine_for_each_gpu_and_run_at_once(simulated):
    first = simulated.load(simulated.plan(DOUBLE, UP_TO_8))
    models = [first, *(simulated.instance(dataclasses.replace(first.context, device=Device("GPU", n))) for n in (0, 1))]
    right = []

    def work(model, count):
        right.extend(np.array_equal(infer(model, x=rows(count))["y"], 2 * rows(count)) for _ in range(20))

    threads = [threading.Thread(target=work, args=(model, count)) for count, model in enumerate(models, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 60
    calls = simulated.machine.calls
    assert (calls["deserialize on GPU 0"], calls["deserialize on GPU 1"]) == (1, 1)


def test_priority_and_busy_waiting(simulated):
    config = "optimization { priority: PRIORITY_MAX cuda { busy_wait_events: true } }"
    infer(simulated.load(simulated.plan(DOUBLE, UP_TO_8), config), x=rows(1))
    assert [value.priority for value in simulated.machine.objects.values() if isinstance(value, Stream)] == [-5] * 3
    assert (simulated.machine.calls["spin"], simulated.machine.calls["sleep"]) == (1, 0)


def test_running_out_of_memory_fails_one_request(simulated):
    board = simulated.machine.shown[0]
    pairs = simulated.load(simulated.plan(ADD_SUB, PAIRS))
    sparse = simulated.load(simulated.plan(NONZERO, {"x": [(1,), (4,), (4000,)]}), 'input { name: "x" dims: -1 }')
    board.memory = simulated.machine.used(0) + 30_000
    with pytest.raises(Error, match="no memory for an output: cuMemAlloc_v2 gave CUDA_ERROR_OUT_OF_MEMORY"):
        infer(sparse, x=np.ones(4000, np.float32))
    with pytest.raises(Error, match="CUDA_ERROR_OUT_OF_MEMORY"):
        infer(pairs, a=rows(8, 5000), b=rows(8, 5000))
    assert_array_equal(infer(pairs, a=rows(1), b=rows(1))["sum"], 2 * rows(1))
    assert infer(sparse, x=np.ones(2, np.float32))["found"].tolist() == [[0, 1]]
    assert not fatal_error()


def test_a_failed_load_releases_what_it_took(simulated):
    simulated.machine.shown[0].memory = 1000
    with pytest.raises(Error, match="OUT_OF_MEMORY"):
        simulated.load(simulated.plan(DOUBLE, UP_TO_8))


def test_a_kernel_fault_is_fatal(simulated):
    content = graph("g (int64[1] x) => (float[1] y) <float[2] table = {1, 2}> { y = Gather(table, x) }")
    model = simulated.load(simulated.plan(content))
    with pytest.raises(Error, match="CUDA_ERROR_ILLEGAL_ADDRESS") as caught:
        infer(model, x=np.array([9]))
    assert caught.value.code is Code.INTERNAL
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in fatal_error()


MULTI = parameters(enable_multi_device="true", multi_device_gpus="1, 0")


def test_a_multi_device_engine_runs_on_all_ranks_at_once(simulated):
    model = simulated.load(simulated.plan(DOUBLE, UP_TO_8), MULTI, device=Device("MODEL"))
    assert_array_equal(infer(model, x=rows(2))["y"], 2 * rows(2))
    with pytest.raises(InvalidArgument, match="between 1 and 8"):
        infer(model, x=rows(9))
    assert infer(model, True, x=rows(1))["y"].__dlpack_device__() == (2, 1)
    assert [simulated.machine.calls[f"run on GPU {index} profile 0"] for index in (0, 1)] == [2, 2]


def test_each_rank_can_have_its_own_plan(simulated):
    config = MULTI + parameters(multi_device_per_rank_engines="true")
    negate = simulated.plan(graph("g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"), UP_TO_8)
    context = simulated.context(b"not read", "max_batch_size: 8 " + config, device=Device("MODEL"))
    (context.path / "model.plan.rank0").write_bytes(negate)
    with pytest.raises(Error, match=r"model\.plan\.rank1 does not exist"):
        simulated.instance(context)
    (context.path / "model.plan.rank1").write_bytes(simulated.plan(DOUBLE, UP_TO_8))
    context.config["output"] = [{"name": "y", "data_type": "TYPE_FP32", "dims": [3]}]
    assert_array_equal(infer(simulated.instance(context), x=rows(2))["y"], -rows(2))


@pytest.mark.parametrize(
    ("config", "kind", "message"),
    [
        (MULTI, "GPU", "needs instance_group .* KIND_MODEL"),
        (parameters(enable_multi_device="true", multi_device_gpus="0,0"), "MODEL", "two or more different GPUs"),
        (parameters(enable_multi_device="true", multi_device_gpus="0,7"), "MODEL", "there is no GPU 7"),
        (MULTI + BOTH, "MODEL", "only one profile"),
    ],
)
def test_multi_device_mistakes(simulated, config, kind, message):
    with pytest.raises((ConfigError, Unavailable), match=message):
        simulated.load(simulated.plan(DOUBLE, UP_TO_8, UP_TO_64), config, device=Device(kind))
