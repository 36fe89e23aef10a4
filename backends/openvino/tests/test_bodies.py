"""Inside an If or a Loop too, an answer is ONNX Runtime's or the request is refused."""

import re

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from support.onnx_models import onnx_file

CONFIG = 'backend: "openvino" default_model_filename: "model.onnx" max_batch_size: 0'


def branch(inner, depth=0):
    """Each of these takes the text of layers that make `out` of `in`, and wraps them."""
    return f"""out = If(taken) <
        then_branch = then{depth} () => (int64[?] r{depth}) {{ {inner.replace("out", f"r{depth}")} }},
        else_branch = else{depth} () => (int64[?] s{depth}) {{ s{depth} = Neg(in) }}>"""


def other_branch(inner):
    return f"""skipped = Not(taken) out = If(skipped) <
        then_branch = first () => (int64[?] s) {{ s = Sub(in, one) }},
        else_branch = second () => (int64[?] r) {{ {inner.replace("out", "r")} }}>"""


def loop(inner):
    inner = re.sub(r"\bin\b", "carried", inner).replace("out", "next")
    return f"""count = Cast<to = 7>(taken) out = Loop(count, taken, in) <
        body = body (int64 step, bool go, int64[?] carried) => (bool more, int64[?] next) {{
            more = Identity(go) {inner}
        }}>"""


WRAPPERS = {
    "then": branch,
    "else": other_branch,
    "loop": loop,
    "a branch in a loop": lambda inner: loop(branch(inner)),
    "a branch in a branch": lambda inner: branch(branch(inner), 1),
}


def model(layers, constants=""):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (int64[N] in, bool[1] flag) => (int64[?] out)
        <int64[3] table = {{10, 20, 30}}, int64 one = {{1}}, int64 ten = {{10}}, float million = {{1e6}}{constants}>
        {{ taken = Squeeze(flag) {layers} }}""").SerializeToString()


def feed(values, taken=True):
    return {"in": np.int64(values), "flag": np.array([taken])}


def assert_as_on_onnxruntime(loader, name, graph, inputs):
    (wanted,) = onnxruntime.InferenceSession(graph).run(None, inputs)
    assert loader.infer(name, inputs)["out"].tolist() == wanted.tolist()


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("layers", "fine", "refused", "words"),
    [
        ("out = Gather(table, in)", [2, -3], [[0, 3], [-4], [2**31 - 1], [-(2**31)]], "an index is out of range"),
        ("out = Gather(in, in)", [1, -2], [[0, 2], [-2]], "an index is out of range"),
        ("out = Mul(in, in)", [46_000, -3], [[1, 100_000], [-100_000]], "Multiply layer"),
        ("out = Mod(in, ten)", [2**24 - 1, 3], [[2**24 + 1], [123_456_789]], "Mod layer"),
        ("f = Cast<to = 1>(in) g = Mul(f, million) out = Cast<to = 7>(g)", [2048, -1], [[3000]], "casts a value"),
    ],
    ids=["table", "variable table", "product", "remainder", "cast"],
)
def test_a_layer_in_a_body_is_exact_or_refused(loader, wrapper, layers, fine, refused, words):
    graph = model(WRAPPERS[wrapper](layers))
    name = loader.load(onnx_file(graph), CONFIG)
    for values in refused:
        status, message = loader.failure(name, feed(values))
        assert status == 400 and words in message
        assert_as_on_onnxruntime(loader, name, graph, feed(fine))
    # What did not run is no reason to refuse.
    assert_as_on_onnxruntime(loader, name, graph, feed(refused[0], taken=False))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_empty_tensor_has_no_bad_value(loader, wrapper):
    graph = model(WRAPPERS[wrapper]("rows = Gather(table, in) out = Mul(rows, rows)"))
    name = loader.load(onnx_file(graph), CONFIG)
    assert loader.failure(name, feed([7]))[0] == 400
    assert_as_on_onnxruntime(loader, name, graph, feed([]))


def test_any_iteration_counts(loader):
    """Only the second of three looks up the input's values, which its next then hides."""
    graph = model(
        """out = Loop(three, taken, in) <body = body (int64 step, bool go, int64[?] v) => (bool more, int64[?] next) {
            more = Identity(go) second = Equal(step, one) factor = Cast<to = 7>(second)
            at = Mul(in, factor) next = Gather(table, at) }>""",
        ", int64 three = {3}",
    )
    name = loader.load(onnx_file(graph), CONFIG)
    assert loader.failure(name, feed([3]))[0] == 400
    assert_as_on_onnxruntime(loader, name, graph, feed([2]))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_what_comes_out_of_a_body_is_followed(loader, wrapper):
    inner = WRAPPERS[wrapper]("out = Mul(in, in)").replace("out =", "square =")
    graph = model(f"{inner} out = Mul(square, square)")
    name = loader.load(onnx_file(graph), CONFIG)
    assert loader.failure(name, feed([1000]))[0] == 400
    assert_as_on_onnxruntime(loader, name, graph, feed([200]))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ("out = Gather(ids, in)", "constants outside the range of INT32"),
        ("out = Identity(ids)", "constants outside the range of INT32"),
        ("f = Cast<to = 11>(in) g = Sqrt(f) out = Cast<to = 7>(g)", "computes in FP64"),
    ],
    ids=["wide table", "wide constant", "FP64"],
)
def test_a_body_that_cannot_be_exact_is_refused_at_load(loader, wrapper, layers, words):
    graph = model(WRAPPERS[wrapper](layers), ", int64[2] ids = {7000000001, 5}")
    assert words in loader.refusal(onnx_file(graph), CONFIG)


def test_a_scan_with_fixed_shapes_keeps_its_own_outputs(loader):
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (int64[3, 2] in) => (int64[2] total, int64[3, 2] out)
        <int64[3] table = {10, 20, 30}, int64[2] zeros = {0, 0}> {
            total, out = Scan(zeros, in) <num_scan_inputs = 1,
                body = body (int64[2] sum, int64[2] at) => (int64[2] next, int64[2] row) {
                    row = Gather(table, at) next = Add(sum, row) }> }""").SerializeToString()
    name = loader.load(onnx_file(graph), CONFIG)
    assert loader.failure(name, {"in": np.int64([[0, 1], [3, 0], [2, 2]])})[0] == 400
    answer = loader.infer(name, {"in": np.int64([[0, 1], [1, 0], [2, 2]])})
    assert answer["total"].tolist() == [60, 60] and answer["out"].tolist() == [[10, 20], [20, 10], [30, 30]]


@pytest.mark.parametrize("wrapper", [lambda inner: inner, branch], ids=["alone", "in a branch"])
@pytest.mark.parametrize("limits", ["count, yes", "three, any"], ids=["no trips", "false at the start"])
def test_a_loop_that_does_not_run_gives_no_rows_of_an_earlier_request(loader, wrapper, limits):
    layers = f"""count = ReduceMax<keepdims = 0>(in) any = Cast<to = 9>(count) last, rows = Loop({limits}, in) <
        body = body (int64 step, bool go, int64[?] v) => (bool more, int64[?] next, int64[?] row) {{
            more = Identity(go) next = Neg(v) row = Identity(v) }}>
        out = Reshape(rows, flat)"""
    graph = model(wrapper(layers), ", int64 three = {3}, bool yes = {1}, int64[1] flat = {-1}")
    name = loader.load(onnx_file(graph), CONFIG)
    for values in [0, 0], [2, 1], [0, 0], [1, 1]:
        assert_as_on_onnxruntime(loader, name, graph, feed(values))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_sum_in_a_body_is_judged_by_its_own_terms(loader, wrapper):
    graph = model(WRAPPERS[wrapper]("out = ReduceSum(in)"))
    name = loader.load(onnx_file(graph), CONFIG)
    assert_as_on_onnxruntime(loader, name, graph, feed([50_256] + [11] * 511))
    assert loader.failure(name, feed([2**24 - 1, 2, 1 - 2**24]))[0] == 400


def test_each_output_of_a_loop_has_its_own_size(loader):
    graph = model(
        """time, count = Loop(three, taken, in, counter) <
            body = body (int64 step, bool go, int64[?] t, int64[1] c) => (bool more, int64[?] later, int64[1] next) {
                more = Identity(go) later = Add(t, ten) next = Add(c, one) }>
        half = Div(count, ten) out = Concat<axis = 0>(time, half)""",
        ", int64 three = {3}, int64[1] counter = {20}",
    )
    assert_as_on_onnxruntime(loader, loader.load(onnx_file(graph), CONFIG), graph, feed([1_700_000_000]))
