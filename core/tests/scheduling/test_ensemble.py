"""Random graphs, with their steps answering in any order, against plain recursion."""

import functools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from despina.scheduling.ensemble import EnsemblePlan, Flow
from despina.scheduling.wiring import Wiring


def config(inputs, outputs, **rest):
    def entries(names):
        return [{"name": name, "data_type": "TYPE_INT64", "dims": [1]} for name in names]

    return {"max_batch_size": 0, "input": entries(inputs), "output": entries(outputs), **rest}


@st.composite
def graphs(draw):
    """What each tensor is made from. Everything comes from `stream`, the decoupled step's output."""
    graph = {"stream": ["x"]}
    for number in range(draw(st.integers(1, 7))):
        graph[f"t{number}"] = draw(st.lists(st.sampled_from(list(graph)), min_size=1, max_size=3))
    return graph


def wire(graph, order):
    steps, members = [], []
    for tensor in order:
        inputs = {f"in{index}": source for index, source in enumerate(graph[tensor])}
        steps.append({"model_name": tensor, "model_version": -1, "input_map": inputs, "output_map": {"out": tensor}})
        members.append(config(inputs, ["out"], model_transaction_policy={"decoupled": tensor == "stream"}))
    return Wiring(config(["x"], graph, ensemble_scheduling={"step": steps}), members)


def compute(tensor, values):
    return int(tensor[1:]) + sum((index + 2) * value for index, value in enumerate(values))


@given(graphs(), st.integers(0, 4), st.data(), st.randoms(use_true_random=False))
def test_any_order_of_answers_gives_the_same_stream(graph, length, data, random):
    wanted = tuple(data.draw(st.lists(st.sampled_from(list(graph)), min_size=1, unique=True)))
    flow = Flow(
        EnsemblePlan(wire(graph, data.draw(st.permutations(list(graph)))), wanted), {"x": np.ones(1)}, (0, False, False)
    )
    ran, streamed = [], 0
    while flow.firings:
        firing = random.choice(flow.firings)
        if not firing.step.decoupled:
            flow.firings.remove(firing)
            ran.append(firing.step.model)
            values = [int(array[0]) for _, array in sorted(firing.inputs.items())]
            flow.deliver(firing, {"out": np.array([compute(firing.step.model, values)])}, {})
        elif streamed < length:
            flow.deliver(firing, {"out": np.array([streamed])}, {})
            streamed += 1
        else:
            flow.firings.remove(firing)

    @functools.cache
    def value(tensor, number):
        return number if tensor == "stream" else compute(tensor, [value(source, number) for source in graph[tensor]])

    def ancestors(tensor):
        return set() if tensor == "stream" else {tensor}.union(*map(ancestors, graph[tensor]))

    results = [{name: int(array[0]) for name, array in outputs.items()} for outputs, _ in flow.results]
    assert results == [{name: value(name, number) for name in wanted} for number in range(length)]
    assert sorted(ran) == sorted([*set().union(*map(ancestors, wanted))] * length)


def test_a_tensor_is_passed_without_a_copy_and_is_read_only_if_it_is_shared():
    graph = {"stream": ["x"], "t0": ["stream"], "t1": ["stream"]}
    for wanted, writable in ((("t0",), True), (("t0", "t1"), False), (("t0", "stream"), False)):
        flow = Flow(EnsemblePlan(wire(graph, graph), wanted), {"x": np.ones(1)}, (0, False, False))
        flow.deliver(flow.firings.pop(), {"out": (array := np.ones(1))}, {})
        for firing in flow.firings:
            assert np.shares_memory(firing.inputs["in0"], array)
            assert firing.inputs["in0"].flags.writeable == writable


def test_one_array_under_two_names_is_shared():
    step = {"model_name": "m", "model_version": -1, "input_map": {}, "output_map": {name: name for name in "abc"}}
    wiring = Wiring(config([], "abc", ensemble_scheduling={"step": [step]}), [config([], "abc")])
    flow = Flow(EnsemblePlan(wiring, tuple("abc")), {}, (0, False, False))
    array = np.ones(3)
    flow.deliver(flow.firings.pop(), {"a": array[:1], "b": array[:1], "c": array[2:]}, {})
    [(outputs, _)] = flow.results
    assert [outputs[name].flags.writeable for name in "abc"] == [False, False, True]
