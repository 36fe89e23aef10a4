import numpy as np
import onnx.parser
import pytest

from despina_huggingface.graphs import on_onnxruntime, on_openvino


def test_a_failed_run_on_one_thread_does_not_give_the_last_answer(tmp_path):
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (int64[N, 1] input_ids) => (float[N, 1] logits) <float[2, 1] table = {1, 2}>
        { logits = GatherElements(table, input_ids) }""")
    onnx.save(graph, tmp_path / "model.onnx")
    run = on_openvino(tmp_path / "model.onnx", "text-classification", "fp32", streams=1, threads=1)
    first, second = (run({"input_ids": np.int64([[index]])}) for index in (1, 0))
    assert (first.tolist(), second.tolist()) == ([[2]], [[1]])
    with pytest.raises(RuntimeError, match="indices"):
        run({"input_ids": np.int64([[7]])})


@pytest.mark.parametrize(
    ("layers", "ids", "wanted"),
    [
        ("sums = MatMulInteger(x, w, , zero)", 255, 2 * 255 * 127),
        ("a = MatMulInteger(x, w, , zero) b = MatMulInteger(x, w, one, zero) sums = Add(a, b)", 2, 6 * 127),
    ],
    ids=["large sums", "a shared weight"],
)
def test_a_file_that_its_author_has_quantised(tmp_path, layers, ids, wanted):
    graph = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (int64[N, 2] input_ids) => (float[N, 1] logits)
        <int8[2, 1] w = {{127, 127}}, int8 zero = {{0}}, uint8 one = {{1}}>
        {{ x = Cast<to = 2>(input_ids) {layers} logits = Cast<to = 1>(sums) }}""")
    onnx.save(graph, tmp_path / "model.onnx")
    run = on_onnxruntime(tmp_path / "model.onnx", "text-classification", threads=1)
    assert run({"input_ids": np.full((4, 2), ids)}).tolist() == [[wanted]] * 4
