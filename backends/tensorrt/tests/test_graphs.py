import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.tensorrt_models import ADD_SUB, DOUBLE, NONZERO, PAIRS, SPREAD, SPREADS, UP_TO_8, graph, infer, rows

from despina.backend import ConfigError


def graphs(specs=""):
    return f"optimization {{ cuda {{ graphs: true {specs} }} }}"


def spec(batch_size, width, extra=""):
    inputs = " ".join(f'input {{ key: "{name}" value {{ dim: {width} }} }}' for name in "ab")
    return f"graph_spec {{ batch_size: {batch_size} {inputs} {extra} }}"


def launches(bench, model, shapes):
    """Check each answer, and say which came from a graph (all None on a real GPU)."""
    replayed = []
    for shape in shapes:
        before = bench.machine and bench.machine.calls["graph launch"]
        assert_array_equal(infer(model, a=rows(*shape), b=rows(*shape))["sum"], 2 * rows(*shape), strict=True)
        replayed.append(bench.machine and bench.machine.calls["graph launch"] > before)
    return replayed


def test_default_graphs_serve_every_batch_size_at_the_tuned_shape(bench, caplog):
    model = bench.load(bench.plan(ADD_SUB, PAIRS), graphs())
    # The wide request makes the ordinary buffers grow, which must leave the graphs' alone.
    replayed = launches(bench, model, [(8, 16), (1, 16), (8, 5000), (5, 16), (7, 16), (1, 15)])
    assert not bench.machine or replayed == [True, True, False, True, True, False]
    assert "CUDA graph" not in caplog.text


def test_graph_specs_and_their_lower_bound(bench):
    config = graphs(spec(2, 7) + spec(6, 300, "graph_lower_bound { batch_size: 4 }"))
    model = bench.load(bench.plan(ADD_SUB, PAIRS), config)
    replayed = launches(bench, model, [(2, 7), (1, 7), (6, 300), (4, 300), (3, 300), (2, 16), (2, 7)])
    assert not bench.machine or replayed == [True, False, True, True, False, False, True]


def test_a_graph_without_batching_and_with_device_tensors(bench):
    model = bench.load(bench.plan(graph("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")), graphs())
    negated = infer(model, True, x=rows(2))["y"]
    assert_array_equal(infer(model, x=negated)["y"], rows(2))
    assert_array_equal(negated.to_host(), -rows(2))
    assert not bench.machine or bench.machine.calls["graph launch"] == 2


def test_models_that_cannot_have_graphs_say_so_and_run(bench, caplog):
    sparse = bench.load(bench.plan(NONZERO, {"x": [(1,), (4,), (9,)]}), 'input { name: "x" dims: -1 }' + graphs())
    assert infer(sparse, x=np.array([0, 1, 0, 1], np.float32))["found"].tolist() == [[1, 3]]
    assert "whose output shapes depend on the data" in caplog.text
    spread = bench.load(bench.plan(SPREAD, SPREADS), graphs())
    assert infer(spread, x=rows(2, 1), shape=np.array([2, 3]))["y"].shape == (2, 3)
    assert "with shape tensors" in caplog.text


def test_a_failed_capture_falls_back(simulated, caplog):
    content = graph("""g (float[N, 3] x) => (float[N, 3] y) <bool yes = {1}> {
        y = If(yes) <then_branch = t () => (float[N, 3] a) { a = Neg(x) },
                     else_branch = e () => (float[N, 3] b) { b = Abs(x) }> }""")
    model = simulated.load(simulated.plan(content, UP_TO_8), graphs())
    assert "no more CUDA graphs are captured" in caplog.text
    assert_array_equal(infer(model, x=rows(1))["y"], -rows(1))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (spec(9, 4), "batch_size 9, which must be from 1 to 8"),
        (spec(2, 4, "graph_lower_bound { batch_size: 3 }"), "no lower than its graph_lower_bound"),
        (spec(2, 5001), "between 1 and 5000 but received 5001"),
        ("graph_spec { batch_size: 1 }", "must give the dimensions of input 'a'"),
        ('graph_spec { batch_size: 1 input { key: "A" value { dim: 1 } } }', "did you mean 'a'"),
    ],
)
def test_mistakes_in_a_graph_spec(simulated, specs, message):
    with pytest.raises(ConfigError, match=message):
        simulated.load(simulated.plan(ADD_SUB, PAIRS), graphs(specs))


def test_a_spec_without_graphs_is_warned_about(simulated, caplog):
    simulated.load(simulated.plan(DOUBLE, UP_TO_8), "optimization { cuda { graph_spec { batch_size: 1 } } }")
    assert "graph_spec has no effect without graphs: true" in caplog.text
