"""ONNX's reference evaluator computes in the file's types, as TensorRT 11 does. ONNX Runtime would widen them."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.tensorrt_models import graph

from despina_tensorrt.fp16 import write_in_fp16

# The casts that the conversion bypasses stay in the file, and the evaluator runs them too.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")

CONSTANTS = """two = Constant<value = float {2}>() one = Constant<value = float {1}>()
    small = Constant<value = float {1e-12}>() last = Constant<value = int64[1] {-1}>()"""
MEAN = "mean = ReduceMean(square, last) safe = Add(mean, small) root = Sqrt(safe)"
NORMS = {
    "rms": f"square = Pow(h, two) {MEAN} n = Div(h, root)",
    "rms by a product": f"square = Mul(h, h) {MEAN} scale = Div(one, root) n = Mul(h, scale)",
    "layer": f"m = ReduceMean(h, last) c = Sub(h, m) square = Pow(c, two) {MEAN} n = Div(c, root)",
    "unit length": "square = Pow(h, two) sum = ReduceSum(square, last) root = Sqrt(sum) n = Div(h, root)",
}


def converted(folder, body):
    content = graph(f"""g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {{1, 0, 0, 1}}> {{
        {CONSTANTS} h = MatMul(x, w) {body} y = MatMul(n, w) }}""")
    (folder / "source.onnx").write_bytes(content)
    lowered = onnx.load(write_in_fp16(folder / "source.onnx", folder))
    onnx.checker.check_model(lowered, full_check=True)
    return onnx.load_from_string(content), lowered


@pytest.mark.parametrize("size", [1e-4, 3, 300, 30_000])
@pytest.mark.parametrize("norm", NORMS)
def test_a_normalisation_survives_values_whose_squares_do_not_fit(tmp_path, norm, size):
    feed = {"x": np.float32([[1, -0.25]]) * size}
    wanted, answer = (ReferenceEvaluator(model).run(None, feed)[0] for model in converted(tmp_path, NORMS[norm]))
    np.testing.assert_allclose(answer, wanted, rtol=5e-3, strict=True)


def test_an_exponential_survives_until_it_is_divided(tmp_path):
    _, lowered = converted(tmp_path, "e = Exp(h) sum = ReduceSum(e, last) n = Div(e, sum)")
    np.testing.assert_allclose(ReferenceEvaluator(lowered).run(None, {"x": np.float32([[20, 20]])})[0], [[0.5, 0.5]])


def test_matrix_products_compute_in_fp16(tmp_path):
    _, lowered = converted(tmp_path, NORMS["rms"])
    values = ReferenceEvaluator(lowered).run(None, {"x": np.float32([[1, 2]])}, intermediate=True)
    products = [node.output[0] for node in lowered.graph.node if node.op_type == "MatMul"]
    assert [values[name].dtype for name in products] == [np.float16, np.float16]


def branches(first, second):
    """Both name their values alike, as exporters do."""
    return f"""top = ReduceMax<keepdims = 0>(h) zero = Sub(top, top) positive = Greater(top, zero) n = If(positive) <
        then_branch = first () => (float[N, 2] r) {{ {first.replace(" n =", " r =")} }},
        else_branch = second () => (float[N, 2] r) {{ {second.replace(" n =", " r =")} }}>"""


def in_a_loop(body):
    return f"""once = Constant<value = int64 {{1}}>() yes = Constant<value = bool {{1}}>() n = Loop(once, yes, x) <
        body = body (int64 step, bool go, float[N, 2] v) => (bool more, float[N, 2] r) {{
            more = Identity(go) {body.replace(" n =", " normal =")} r = MatMul(normal, w) }}>"""


@pytest.mark.parametrize("size", [300, -300])
@pytest.mark.parametrize(
    "body",
    [branches(NORMS["rms"], NORMS["layer"]), in_a_loop(NORMS["rms by a product"])],
    ids=["branches", "loop"],
)
def test_a_normalisation_survives_in_a_subgraph(tmp_path, body, size):
    feed = {"x": np.float32([[1, 0.25]]) * size}
    wanted, answer = (ReferenceEvaluator(model).run(None, feed)[0] for model in converted(tmp_path, body))
    np.testing.assert_allclose(answer, wanted, rtol=5e-3, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        branches("s = Mul(h, h) n = Add(s, s)", "s = Mul(h, h) n = Add(s, one)").replace(" n = If", " wide = If"),
        """twice = Constant<value = int64 {2}>() yes = Constant<value = bool {1}>() start = Mul(h, h)
        wide = Loop(twice, yes, start) <body = body (int64 step, bool go, float[N, 2] sum) => (bool more, float[N, 2] r)
            { more = Identity(go) square = Mul(h, h) r = Add(sum, square) }>""",
        """top = ReduceMax<keepdims = 0>(h) positive = Greater(top, one) wide = If(positive) <
            then_branch = first () => (float[2] r) <float[2] r = {90000, 4}> {},
            else_branch = second () => (float[2] r) <float[2] r = {1, 1}> {}>""",
    ],
    ids=["out of a branch", "round a loop", "a branch's own constant"],
)
def test_a_large_value_crosses_the_edge_of_a_subgraph(tmp_path, body):
    feed = {"x": np.float32([[300, 75]])}
    models = converted(tmp_path, f"{body} root = Sqrt(wide) n = Div(h, root)")
    wanted, answer = (ReferenceEvaluator(model).run(None, feed)[0] for model in models)
    np.testing.assert_allclose(answer, wanted, rtol=5e-3, strict=True)


@pytest.mark.parametrize("imports", ['"" : 18, "own" : 1', '"own" : 1'])
def test_a_function_keeps_its_range_and_its_defaults(tmp_path, imports):
    source = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: [{imports}]>
        g (float[N, 2] x) => (float[N, 2] y) {{ y = own.Norm(x) }}
        <domain: "own", opset_import: ["" : 18, "own" : 1]>
        Norm (x) => (n) {{ {CONSTANTS} h = own.Leaky(x) {NORMS["rms"]} }}
        <domain: "own", opset_import: ["" : 18]>
        Leaky <slope: float = 0.5> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}""")
    onnx.save(source, tmp_path / "source.onnx")
    lowered = onnx.load(write_in_fp16(tmp_path / "source.onnx", tmp_path))
    onnx.checker.check_model(lowered, full_check=True)
    (answer,) = ReferenceEvaluator(lowered).run(None, {"x": np.float32([[400, -600]])})
    np.testing.assert_allclose(answer, np.array([[400, -300]]) / np.sqrt(125_000), rtol=5e-3)
