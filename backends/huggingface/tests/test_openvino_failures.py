import numpy as np
import onnx.parser
import pytest

from despina_huggingface.graphs import on_openvino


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
