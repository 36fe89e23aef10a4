"""What OpenVINO would answer wrongly is refused, and rows that are not independent are not joined."""

import numpy as np
import onnx.parser
import pytest
from support.loader import parameters
from support.onnx_models import onnx_file
from support.openvino_models import ir, network, ops, parameter
from support.row_graphs import ACROSS_ROWS, detector, generated, single
from tritonclient.utils import InferenceServerException

from despina_openvino.runtime import ov

OPENVINO = 'backend: "openvino"'
UNBATCHED = ' max_batch_size: 0 output { name: "y" data_type: TYPE_FP32 dims: -1 }'


@pytest.mark.parametrize(
    ("layer", "wanted", "small", "large"),
    [
        (lambda x: ops.multiply(x, x), lambda x: x * x, 40_000, 100_000),
        (lambda x: ops.add(x, np.int64(2**30)), lambda x: x + 2**30, 5, 2**30),
        (lambda x: ops.floor_mod(x, np.int64(10)), lambda x: x % 10, 1_234_567, 123_456_789),
        (lambda x: ops.divide(ops.multiply(x, x), np.int64(7)), lambda x: x * x // 7, 1001, 40_001),
        (lambda x: ops.reduce_sum(x, [0], True), lambda x: x, 1_234_567, 123_456_789),
        (lambda x: ops.reduce_l1(x, [0], True), lambda x: x, 1_234_567, 123_456_789),
        (lambda x: ops.reduce_l2(x, [0], True), lambda x: x, 1001, 123_456_789),
        (lambda x: ops.relu(x), lambda x: x, 1_234_567, 123_456_789),
        (lambda x: ops.matmul(x, np.int64([[10_001]]), False, False), lambda x: x * 10_001, 1001, 10_001),
        (lambda x: ops.squared_difference(x, np.int64(1)), lambda x: (x - 1) ** 2, 10_002, 100_000),
        (lambda x: ops.multiply(x, ops.convert(ops.constant(np.int32(10**5)), "i64")), lambda x: x * 10**5, 7, 10**5),
    ],
    ids=["multiply", "add", "remainder", "square and divide", "sum", "L1", "L2", "relu", "matmul", "squared", "cast"],
)
def test_integers_are_exact_or_refused(loader, layer, wanted, small, large):
    x = parameter("x", [1], "i64")
    name = loader.load(ir(network([x], y=layer(x))))
    assert loader.infer(name, {"x": np.int64([small])})["y"].tolist() == [wanted(small)]
    status, message = loader.failure(name, {"x": np.int64([large])})
    assert status == 400 and "the integers may be too large" in message


@pytest.mark.parametrize(
    "then", [lambda ids: ids, lambda ids: ops.maximum(ids, np.int64(0)), lambda ids: ops.equal(ids, np.int64(2**33))]
)
def test_a_table_of_wide_ids_is_refused(loader, then):
    x = parameter("x", [2], "i64")
    table = network([x], y=then(ops.gather(ops.constant(np.int64([7_000_000_001, 5])), x, 0)))
    assert "constants outside the range of INT32" in loader.refusal(ir(table))


@pytest.mark.parametrize(
    ("layer", "wanted"),
    [
        (lambda x: ops.slice(x, np.int64([1]), np.int64([2**40]), np.int64([1])), [4]),
        (lambda x: ops.minimum(x, np.int64(2**40)), [3, 4]),
        (lambda x: ops.minimum(x, ops.select(ops.greater(x, np.int64(3)), x, np.int64(2**63 - 1))), [3, 4]),
    ],
)
def test_a_wide_limit_is_not(loader, layer, wanted):
    x = parameter("x", [2], "i64")
    assert loader.infer(loader.load(ir(network([x], y=layer(x)))), {"x": np.int64([3, 4])})["y"].tolist() == wanted


@pytest.mark.parametrize(("datatype", "largest"), [("u8", 255), ("i64", 20)])
def test_a_large_matrix_of_small_integers_is_served(loader, datatype, largest):
    x, weights = parameter("x", [128, 784], datatype), np.full((784, 2), 100, np.int32)
    name = loader.load(ir(network([x], y=ops.matmul(ops.convert(x, "i32"), weights, False, False))))
    values = np.full((128, 784), largest, np.uint8 if datatype == "u8" else np.int64)
    np.testing.assert_allclose(loader.infer(name, {"x": values})["y"], values @ weights, rtol=1e-6)


def test_a_float_is_cast_to_int64_exactly_or_refused(loader):
    x = parameter("x", [1], "f32")
    name = loader.load(ir(network([x], y=ops.convert(x, "i64"))))
    assert loader.infer(name, {"x": np.float32([2e9])})["y"].tolist() == [2 * 10**9]
    assert loader.failure(name, {"x": np.float32([3e9])})[0] == 400


@pytest.mark.parametrize(
    ("then", "wanted", "large"),
    [(lambda ids: ids, 12_345_000, 3e6), (lambda ids: ops.floor_mod(ids, np.int64(97)), 12_345_000 % 97, 1e5)],
)
def test_so_is_a_float_that_the_model_computes(loader, then, wanted, large):
    x = parameter("x", [1], "f32")
    name = loader.load(ir(network([x], y=then(ops.convert(ops.multiply(x, np.float32(1000)), "i64")))))
    assert loader.failure(name, {"x": np.float32([large])})[0] == 400
    assert loader.infer(name, {"x": np.float32([12_345])})["y"].tolist() == [wanted]


def test_an_infinity_that_is_cast_and_masked_is_served(loader):
    x = parameter("x", [2], "f32")
    buckets = ops.select(ops.less(x, np.float32(1)), np.int64(0), ops.convert(ops.log(x), "i64"))
    assert loader.infer(loader.load(ir(network([x], y=buckets))), {"x": np.float32([0, 30])})["y"].tolist() == [0, 3]


@pytest.mark.parametrize(
    ("lookup", "first", "last"),
    [
        ("Gather(table, ids)", -3, 2),
        ("Gather(table, shifted)", -4, 1),
        ("Gather(values, ids)", -3, 2),
        ("Gather<axis = -1>(values, shifted)", -4, 1),
    ],
)
def test_an_index_out_of_range_is_refused_and_not_answered_with_zeros(loader, lookup, first, last):
    graph = f"""<ir_version: 9, opset_import: ["": 17]>
    g (int64[N] ids, float[M] values) => (float[N] y) <float[3] table = {{5, 6, 7}}, int64 one = {{1}}> {{
        shifted = Add(ids, one)
        y = {lookup}
    }}"""
    name = loader.load(onnx_file(onnx.parser.parse_model(graph).SerializeToString()), OPENVINO + UNBATCHED)
    values = np.float32([5, 6, 7])
    for wrong in (first - 1, last + 1):
        status, message = loader.failure(name, {"ids": np.int64([0, wrong]), "values": values})
        assert status == 400 and "an index is out of range" in message and "has 3 entries" in message
    answer = loader.infer(name, {"ids": np.int64([first, last]), "values": values})
    assert {name: array.tolist() for name, array in answer.items()} == {"y": [5, 7]}


def test_a_constant_index_is_refused_on_an_input_that_is_too_short(loader):
    x = parameter("x", [-1])
    name = loader.load(ir(network([x], y=ops.gather(x, np.int64([0, 2]), 0))), UNBATCHED)
    assert loader.failure(name, {"x": np.float32([1, 2])})[0] == 400
    assert loader.infer(name, {"x": np.float32([1, 2, 3])})["y"].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("then", "x", "wanted"),
    [
        ("clipped = Clip(ids, zero, nine) y = Mul(clipped, large)", [500_000], [90_000]),
        ("rest = Mod(ids, nine) y = Mul(rest, large)", [500_000], [10_000]),
        ("y = ReduceSum(ids)", [100_000] + [1] * 1000, [202_000]),
    ],
)
def test_a_cast_is_served_where_later_layers_keep_it_small(loader, then, x, wanted):
    graph = f"""<ir_version: 9, opset_import: ["": 17]>
    g (float[N] x) => (int64[M] y) <int64 zero = {{0}}, int64 nine = {{9}}, int64 large = {{10000}}> {{
        twice = Add(x, x) ids = Cast<to = 7>(twice) {then}
    }}"""
    files = onnx_file(onnx.parser.parse_model(graph).SerializeToString())
    name = loader.load(files, OPENVINO + UNBATCHED.replace("FP32", "INT64"))
    assert loader.infer(name, {"x": np.float32(x)})["y"].tolist() == wanted


def test_a_sequence_does_not_go_on_from_a_refused_step(loader):
    ids = parameter("ids", [1], "i64")
    total = ops.add(
        ov.opset6.read_value(ops.constant(np.float32([0])), "total"), ops.gather(np.float32([1, 2]), ids, 0)
    )
    total.output(0).set_names({"y"})
    model = ov.Model([ops.result(total)], [ov.opset6.assign(total, "total")], [ids])
    name = loader.load(ir(model), "max_batch_size: 0 sequence_batching {}")

    def step(index, start=False):
        return loader.step(name, 1, {"ids": np.int64([index])}, "y", start=start)

    step(0, start=True)
    for index, reason in ((9, "out of range"), (0, "start the sequence again")):
        with pytest.raises(InferenceServerException, match=reason):
            step(index)
    assert [step(1, start=True), step(1)] == [[2], [4]]
    # A first step that is refused before the run must not leave the last sequence's total to the second.
    with pytest.raises(InferenceServerException, match="outside the range of INT32"):
        step(2**40, start=True)
    with pytest.raises(InferenceServerException, match="start the sequence again"):
        step(1)


def test_a_text_longer_than_the_table_of_positions_is_refused(loader):
    x = parameter("x", [-1])
    positions = ops.range(np.int64(0), ops.squeeze(ops.shape_of(x), [0]), np.int64(1), "i64")
    name = loader.load(ir(network([x], y=ops.add(x, ops.gather(np.float32([10, 20]), positions, 0)))), UNBATCHED)
    assert loader.infer(name, {"x": np.float32([1, 2])})["y"].tolist() == [11, 22]
    assert loader.failure(name, {"x": np.float32([1, 2, 3])})[0] == 400


@pytest.mark.parametrize(("given", "wanted"), [("i64", "f64"), ("f64", "i64")])
def test_a_cast_between_fp64_and_an_integer_is_refused(loader, given, wanted):
    x = parameter("x", [1], given)
    assert "Convert layer computes in FP64" in loader.refusal(ir(network([x], y=ops.convert(x, wanted))))


def test_text_comes_through_an_identity_layer_whole(loader):
    graph = '<ir_version: 9, opset_import: ["": 17]> g (string[N, 1] x) => (string[N, 1] y) { y = Identity(x) }'
    name = loader.load(onnx_file(onnx.parser.parse_model(graph).SerializeToString()), OPENVINO)
    for count in (1, 1, 3, 1, 2, 4, 1, 4, 2) * 3:
        texts = np.array([[b"a" * (40 if count % 2 else 1)]] * count, object)
        assert loader.infer(name, {"x": texts})["y"].tolist() == texts.tolist()


def test_fp64_arithmetic_is_refused_unless_fp32_is_accepted(loader):
    x = parameter("x", [1], "f64")
    files = ir(network([x], y=ops.add(x, x)))
    assert "computes in FP64, which OpenVINO would round to FP32" in loader.refusal(files)
    name = loader.load(files, parameters(INFERENCE_PRECISION_HINT="f32"))
    assert loader.infer(name, {"x": np.float64([1.5])})["y"].tolist() == [3]


@pytest.mark.parametrize("seed", range(5))
def test_independent_rows_batch(loader, seed):
    assert "dynamic_batching" in loader.client.get_model_config(loader.load(onnx_file(generated(seed)), OPENVINO))


@pytest.mark.parametrize("layer", ["centre", "running_sum", "rescale_if_any_is_large", "filter_that_rarely_drops"])
def test_rows_that_mix_are_not_joined(loader, layer):
    name = loader.load(onnx_file(single(ACROSS_ROWS[layer])), OPENVINO)
    assert "dynamic_batching" not in loader.client.get_model_config(name)


def test_dynamic_quantisation_is_not_joined_though_the_made_up_ids_share_one_range(loader):
    graph = """<ir_version: 9, opset_import: ["": 17]>
    g (int64[N, 1] ids) => (uint8[N, 1] y) <float[3] table = {5, 5, 900}> {
        x = Gather(table, ids)
        y, scale, zero = DynamicQuantizeLinear(x)
    }"""
    name = loader.load(onnx_file(onnx.parser.parse_model(graph).SerializeToString()), OPENVINO)
    assert "dynamic_batching" not in loader.client.get_model_config(name)


def test_each_client_gets_its_own_detections(loader):
    name = loader.load(onnx_file(detector()), OPENVINO)
    sent = [np.float32([[0, 0]] if client % 2 else [[client + 1, client + 2]]) for client in range(16)]
    for x, answer in zip(sent, loader.together(name, *({"x": x} for x in sent)), strict=True):
        assert answer["y"].tolist() == [[score] for score in x[0] if score]


@pytest.mark.parametrize("datatype", [np.int32, np.int64])
def test_a_far_index_into_a_short_table_of_integers_is_refused_without_a_crash(loader, datatype):
    x = parameter("x", [2], "i64")
    name = loader.load(ir(network([x], y=ops.gather(ops.constant(datatype([10, 20, 30])), x, 0))))
    for index in 3, 10**9, 2**31 - 1, -(2**31):
        status, message = loader.failure(name, {"x": np.int64([0, index])})
        assert status == 400 and "an index is out of range" in message
    assert loader.infer(name, {"x": np.int64([2, -3])})["y"].tolist() == [30, 10]


@pytest.mark.parametrize(
    "layer",
    [
        lambda table, x: ops.gather_elements(table, x, 0),
        lambda table, x: ops.gather_nd(table, x),
        lambda table, x: ops.scatter_elements_update(table, x, np.float32([[9]]), np.int64(0)),
        lambda table, x: ops.scatter_nd_update(table, x, np.float32([[9]])),
        lambda table, x: ops.embedding_bag_packed_sum(table, x),
    ],
    ids=["GatherElements", "GatherND", "ScatterElementsUpdate", "ScatterNDUpdate", "EmbeddingBagPackedSum"],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_an_index_that_openvino_itself_refuses_is_the_clients_mistake(loader, layer, threads):
    """On one thread, OpenVINO's `infer` hides the failure and leaves the last caller's answer in place."""
    x = parameter("x", [1, 1], "i64")
    files = ir(network([x], y=layer(ops.constant(np.float32([[1], [2], [3]])), x)))
    name = loader.load(files, OPENVINO + parameters(INFERENCE_NUM_THREADS=threads))
    for _ in range(2):
        assert loader.infer(name, {"x": np.int64([[2]])})["y"].max() in (3, 9)
        assert loader.failure(name, {"x": np.int64([[3]])})[0] == 400


def test_the_place_of_the_largest_value_is_followed(loader):
    x = parameter("x", [1, 4], "f32")
    place = ops.topk(x, np.int64(1), 1, "max", "value", "i64").output(1)
    name = loader.load(ir(network([x], y=ops.multiply(place, np.int64(10**9)))))
    assert loader.infer(name, {"x": np.float32([[0, 0, 1, 0]])})["y"].tolist() == [[2 * 10**9]]
    assert loader.failure(name, {"x": np.float32([[0, 0, 0, 1]])})[0] == 400
