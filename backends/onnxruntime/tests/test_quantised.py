"""A quantised file gives the same answers on any processor. Only one without VNNI can get them wrong."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from support.onnx_models import onnx_file

RANDOM = np.random.default_rng(0)
X, FIRST, SECOND = RANDOM.random((8, 256), np.float32), *RANDOM.uniform(-1, 1, (2, 256, 256)).astype(np.float32)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._left = [{"x": X}]

    def get_next(self):
        return self._left.pop() if self._left else None


def static(**settings):
    return lambda source, target: quantization.quantize_static(source, target, Samples(), **settings)


QUANTISERS = {
    "dynamic": quantization.quantize_dynamic,
    "QDQ": static(),
    "QDQ, unsigned, by channel": static(activation_type=QuantType.QUInt8, per_channel=True),
    "operators, unsigned": static(quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8),
    "operators, signed": static(quant_format=QuantFormat.QOperator),
}


@pytest.mark.parametrize("second", ["first", "second"], ids=["a shared weight", "two weights"])
@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_sums_of_products_are_not_clipped(loader, tmp_path, quantiser, second):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 256] x) => (float[N, 256] y) {{ h = MatMul(x, first) r = Relu(h) y = MatMul(r, {second}) }}""")
    weights = {"first": FIRST, second: FIRST if second == "first" else SECOND}
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in weights.items())
    onnx.save(model, tmp_path / "floats.onnx")
    QUANTISERS[quantiser](tmp_path / "floats.onnx", tmp_path / "integers.onnx")
    name = loader.load(onnx_file((tmp_path / "integers.onnx").read_bytes()), "max_batch_size: 8")
    wanted = np.maximum(X @ FIRST, 0) @ weights[second]
    assert np.abs(loader.infer(name, {"x": X})["y"] - wanted).max() < 0.025 * np.abs(wanted).max()


def test_a_weight_that_a_subgraph_shares_still_loads(loader):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (uint8[1, 2] x, bool[1] twice) => (int32[1, 2] y) <int8[2, 2] w = {100, 0, 0, -100}, int8 zero = {0}> {
            y = If(twice) <
                then_branch = a () => (int32[1, 2] p) <int8[2, 2] v = {100, 0, 0, -100}, int8 z = {0}> {
                    flip = Constant<value = int64[2] {1, 0}>() r = Gather<axis = 1>(x, flip)
                    m = MatMulInteger(x, v, , z) n = MatMulInteger(r, v, , z) p = Add(m, n) },
                else_branch = b () => (int32[1, 2] q) { q = MatMulInteger(x, w, , zero) }> }""")
    name = loader.load(onnx_file(model.SerializeToString()))
    assert loader.infer(name, {"x": np.uint8([[1, 2]]), "twice": np.array([True])})["y"].tolist() == [[300, -300]]
