"""Which graphs may run in the server's own process."""

import subprocess
import sys

import numpy as np
import onnx.parser
import pytest
from support.onnx_models import gemm

from despina_onnxruntime.safety import hosting, objection

HEADER = '<ir_version: 9, opset_import: ["" : 19, "ai.onnx.ml" : 3, "mine" : 1]>'


@pytest.fixture
def judge(tmp_path):
    def judge(content, config=None):
        if isinstance(content, str):
            content = onnx.parser.parse_model(f"{HEADER} {content}").SerializeToString()
        (tmp_path / "model.onnx").write_bytes(content)
        return objection(tmp_path / "model.onnx", config or {})

    return judge


@pytest.mark.parametrize(
    "text",
    [
        "g (float[N, M] x) => (float[N, M] y) { t = Tanh(x) y = Mul(t, x) }",
        "g (float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Div(a, b) }",
        "g (int32[N, 2] a) => (float[N, 2] y) { f = Cast<to = 1>(a) y = Div(f, f) }",
        "g (int64[N, 1] x) => (float[N, 1] y) <float[2] table = {1, 2}> { y = Gather(table, x) }",
        "g (float[N, 2, 2] x) => (float[N, 4] y) <int64[2] s = {-1, 4}> { y = Reshape(x, s) }",
        "g (float[N, 2] x) => (float[N, 2] y) { s = Shape(x) r = Reshape(x, s) y = Softmax(r) }",
        "g (string[N, 1] x) => (float[N, 1] y) { y = ai.onnx.ml.LabelEncoder(x) }",
    ],
)
def test_safe(judge, text):
    assert judge(text) == ""


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (int32[1] a, int32[1] b) => (int32[1] y) { y = Div(a, b) }", "may divide integers"),
        ("g (int64[1] a) => (int64[1] y) <int64[1] b = {-1}> { y = Mod(a, b) }", "may divide integers"),
        ("g (float[1] a) => (int32[1] y) { i = Cast<to = 6>(a) y = Div(i, i) }", "may divide integers"),
        ("g (float[2] a) => (int64[1] y) { i = ArgMax(a) y = Div(i, i) }", "may divide integers"),
        ("g (float[1] x, int64[1] n) => (float[L] y) { y = Tile(x, n) }", "Tile node is not known"),
        ("g (int64[1] n) => (float[L] y) { y = ConstantOfShape(n) }", "ConstantOfShape node is not known"),
        ("g (float[4] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }", "gives the sizes"),
        ("g (float[4] x) => (float[L] y) { s = ArgMax(x) y = Slice(x, s, s) }", "gives the sizes"),
        ("g (float[4] x, int64[2] s) => (float[A, B] y) <int64[2] s = {2, 2}> { y = Reshape(x, s) }", "the sizes"),
        ("g (float[N, 2] x) => (float[N, N] y) { t = Transpose(x) y = MatMul(x, t) }", "or the weights"),
        ("g (float[N, 1] x) => (float[N, N] y) { t = Transpose(x) y = Add(x, t) }", "each row with every other"),
        ("g (float[N, 1] a, float[N] b) => (float[N, N] y) { y = Add(a, b) }", "each row with every other"),
        ("g (float[A, B] a, float[A, B] b) => (float[A, B] y) { y = Add(a, b) }", "each row with every other"),
        ("g (float[N, 1, W] x) => (float[N, 1, 1] y) { y = GlobalMaxPool(x) }", "shapes say how much work"),
        ("g (float[1] x) => (float[1] y) { y = mine.Relu(x) }", "Relu node is not known"),
        (
            """g (bool[1] c) => (bool[1] y) { y = If(c) <then_branch = t () => (bool[1] a) { a = Not(c) },
            else_branch = e () => (bool[1] b) { b = Not(c) }> }""",
            "If node is not known",
        ),
        (
            """g (int32[1] x) => (int32[1] y) { y = Relu(x) }
            <domain: "", opset_import: ["" : 19]> Relu (a) => (b) { b = Div(a, a) }""",
            "defines functions",
        ),
    ],
)
def test_unsafe(judge, text, reason):
    assert reason in judge(text)


def test_size_counts(judge):
    assert judge(gemm(np.zeros((1024, 2048)), np.zeros(2048))) == ""
    assert judge(gemm(np.zeros((2048, 2048)), np.zeros(2048))) == "it is large"
    chain = " ".join(f"v{number + 1} = Relu(v{number})" for number in range(201))
    assert judge(f"g (float[1] v0) => (float[1] v201) {{ {chain} }}") == "it is large"


def test_so_do_other_files_and_the_config(judge, tmp_path):
    content = gemm(np.zeros((64, 64)), np.zeros(64))
    assert "custom operators" in judge(content, {"model_operations": {"op_library_filename": ["ops.so"]}})
    accelerators = {"cpu_execution_accelerator": [{"name": "openvino"}]}
    assert "accelerator" in judge(content, {"optimization": {"execution_accelerators": accelerators}})
    onnx.save(onnx.load_from_string(content), tmp_path / "model.onnx", save_as_external_data=True)
    assert objection(tmp_path, {}) == "its weights are in other files"


def test_a_damaged_file_is_left_to_a_worker(judge, tmp_path):
    content = gemm(np.zeros((2, 2)), np.zeros(2))
    for damaged in (b"", b"\xff" * (1 << 20), b"version https://git-lfs", content[: len(content) // 2]):
        assert judge(damaged)
    assert hosting(tmp_path / "absent.onnx", {}) == "shared"


def test_the_runtime_is_not_imported():
    check = "import sys, despina_onnxruntime.safety; sys.exit('onnxruntime' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
