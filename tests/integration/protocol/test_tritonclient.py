"""NVIDIA's own client, over both protocols."""

import json

import ml_dtypes
import numpy as np
import pytest
from support.protocol_models import DATATYPES
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

A, B = np.arange(8, dtype=np.float32).reshape(2, 4), np.ones((2, 4), np.float32)


def inputs(triton, **arrays):
    made = [triton.api.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]
    return [each.set_data_from_numpy(array) for each, array in zip(made, arrays.values(), strict=True)]


def plain(triton, method, *arguments):
    return getattr(triton, method)(*arguments, **({"as_json": True} if triton.wire == "grpc" else {}))


def refusal(triton, model, **arrays):
    with pytest.raises(InferenceServerException) as caught:
        triton.infer(model, inputs(triton, **arrays))
    return caught.value.status(), caught.value.message()


def extremes(datatype):
    if datatype == "BYTES":
        return np.array([[b"", b"\0\xff\0"], ["é".encode(), b"x" * 70000]], object)
    if datatype == "BOOL":
        return np.array([[True, False], [False, True]])
    dtype = ml_dtypes.bfloat16 if datatype == "BF16" else triton_to_np_dtype(datatype)
    limits = np.iinfo(dtype) if "INT" in datatype else ml_dtypes.finfo(dtype)
    return np.array([[limits.min, limits.max], [0, 1]], dtype)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_comes_back_unchanged(triton, datatype):
    sent = extremes(datatype)
    result = triton.infer(datatype.lower(), inputs(triton, x=sent)).as_numpy("y")
    assert result.shape == sent.shape
    assert result.tolist() == sent.tolist()


@pytest.mark.parametrize("size", [0, 1, 1023, 8200, 400_000])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_any_size_with_any_compression(triton, size, compression):
    sent = np.random.default_rng(size).standard_normal((2, size), np.float32)
    keys = ["compression_algorithm"]
    keys = keys if triton.wire == "grpc" else [f"{side}_{keys[0]}" for side in ("request", "response")]
    result = triton.infer("fp32", inputs(triton, x=sent), **dict.fromkeys(keys, compression))
    np.testing.assert_array_equal(result.as_numpy("y"), sent, strict=True)


def test_many_strings(triton):
    sent = np.array([[b"%d" % number for number in range(100_000)]], object)
    assert triton.infer("bytes", inputs(triton, x=sent)).as_numpy("y").tolist() == sent.tolist()


def test_health_and_metadata(triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("add_sub") and triton.is_model_ready("add_sub", "1")
    assert not triton.is_model_ready("add_sub", "2") and not triton.is_model_ready("missing")
    assert plain(triton, "get_server_metadata")["name"] == "triton"
    metadata = plain(triton, "get_model_metadata", "add_sub")
    assert (metadata["versions"], metadata["platform"]) == (["1", "3"], "onnxruntime_onnx")
    assert [(each["name"], list(map(int, each["shape"]))) for each in metadata["inputs"]] == [
        ("a", [-1, 4]),
        ("b", [-1, 4]),
    ]
    config = plain(triton, "get_model_config", "add_sub")
    assert config.get("config", config)["max_batch_size"] == 4


def test_versions_ids_and_chosen_outputs(triton):
    for asked, answered, id in (("", "3", "first"), ("1", "1", "sécond"), ("", "3", "")):
        wanted = [triton.api.InferRequestedOutput("difference")]
        result = triton.infer("add_sub", inputs(triton, a=A, b=B), asked, wanted, request_id=id)
        response = result.get_response(**({"as_json": True} if triton.wire == "grpc" else {}))
        assert (response["model_version"], response.get("id", "")) == (answered, id)
        assert [output["name"] for output in response["outputs"]] == ["difference"]
        np.testing.assert_array_equal(result.as_numpy("difference"), A - B)


def test_statistics_count_rows_and_runs(triton):
    def counts():
        [model] = plain(triton, "get_inference_statistics", "add_sub", "1")["model_stats"]
        successes = model["inference_stats"]["success"].get("count", 0)
        return np.array([model.get("inference_count", 0), model.get("execution_count", 0), successes], int)

    before = counts()
    triton.infer("add_sub", inputs(triton, a=A, b=B), "1")
    assert (counts() - before).tolist() == [2, 1, 1]


def test_top_three_classes_as_in_the_quickstart(triton):
    image = np.broadcast_to(np.float32([1.5, 15.25, -2, 7])[:, None, None], (4, 2, 2)).copy()
    wanted = [triton.api.InferRequestedOutput("scores", class_count=3)]
    best = triton.infer("classifier", inputs(triton, image=image), outputs=wanted).as_numpy("scores")
    assert [item.decode() for item in best] == ["15.250000:1:COFFEE MUG", "7.000000:3:CAFÉ", "1.500000:0:CUP"]


def test_parameters_and_forwarded_headers_reach_the_model(triton):
    parameters = {"n": 2, "on": True, "text": "é", "x-tenant": "claimed"}
    headers = {"x-tenant": "checked", "x-other": "unseen"}
    result = triton.infer(
        "probe", inputs(triton, x=A[0]), parameters=parameters, headers=headers, priority=1, timeout=9
    )
    assert json.loads(result.as_numpy("seen")[0]) == parameters | {"x-tenant": "checked"}
    with pytest.raises(InferenceServerException, match="'priority' cannot be forwarded"):
        triton.infer("probe", inputs(triton, x=A[0]), headers={"priority": "1"})


def test_response_parameters_keep_their_types(triton):
    response = triton.infer("probe", inputs(triton, x=A[0]), parameters={"reply": True}).get_response()
    if triton.wire == "grpc":
        given = response.parameters
        assert (given["count"].int64_param, given["fine"].bool_param, given["word"].string_param) == (3, True, "é")
    else:
        assert response["parameters"] == {"count": 3, "fine": True, "word": "é"}


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": A}, "missing required input(s) ['b']"),
        ({"a": A, "B": B}, "unexpected inference input 'B' for model 'add_sub'; did you mean 'b'?"),
        ({"a": A, "b": B.astype(np.int32)}, "input 'b' data-type is 'INT32', but model 'add_sub' expects 'FP32'"),
        ({"a": A[0], "b": B[0]}, "Expected [-1,4], got [4]; is the batch dimension missing?"),
        ({"a": A, "b": B[:1]}, "'a' has 2, 'b' has 1"),
        ({"a": A.repeat(3, 0), "b": A.repeat(3, 0)}, "batch-size must be <= 4 for 'add_sub'"),
        ({"a": A[:0], "b": A[:0]}, "input 'a' has no rows"),
    ],
)
def test_a_mistake_names_the_model_the_tensor_and_what_was_expected(triton, arrays, words):
    status, message = refusal(triton, "add_sub", **arrays)
    assert status in ("400", "StatusCode.INVALID_ARGUMENT")
    assert words in message and "add_sub" in message


def test_an_unknown_model_gets_a_suggestion(triton):
    status, message = refusal(triton, "add_sum", a=A)
    assert status in ("404", "StatusCode.NOT_FOUND")
    assert message.startswith("Request for unknown model") and "did you mean 'add_sub'" in message


def test_a_decoupled_model_needs_a_stream(triton):
    status, message = refusal(triton, "count", count=np.int32([1]))
    assert status in ("501", "StatusCode.UNIMPLEMENTED")
    assert "doesn't support models with decoupled transaction policy" in message


@pytest.mark.parametrize(
    ("code", "http", "grpc"),
    [
        ("INVALID_ARG", 400, "INVALID_ARGUMENT"),
        ("NOT_FOUND", 404, "NOT_FOUND"),
        ("UNAVAILABLE", 503, "UNAVAILABLE"),
        ("UNSUPPORTED", 501, "UNIMPLEMENTED"),
        ("INTERNAL", 500, "INTERNAL"),
        ("ALREADY_EXISTS", 400, "ALREADY_EXISTS"),
        ("CANCELLED", 400, "CANCELLED"),
        ("UNKNOWN", 400, "UNKNOWN"),
    ],
)
def test_each_code_has_its_status(triton, code, http, grpc):
    text = "première ligne\n100% " + "é" * 9000 + " the end"
    with pytest.raises(InferenceServerException) as caught:
        triton.infer("probe", inputs(triton, x=A[0]), parameters={"fail": code, "text": text})
    assert caught.value.status() in (str(http), f"StatusCode.{grpc}")
    assert caught.value.message().startswith("première ligne\n100% é") and caught.value.message().endswith("the end")


def test_unload_and_load(triton):
    def state():
        index = plain(triton, "get_model_repository_index")
        return next(
            row["state"] for row in (index["models"] if triton.wire == "grpc" else index) if row["name"] == "int8"
        )

    triton.unload_model("int8")
    assert state() in ("UNLOADING", "UNAVAILABLE") and not triton.is_model_ready("int8")
    triton.load_model("int8", config='{"max_batch_size": 8}')
    assert state() == "READY"
    with pytest.raises(InferenceServerException, match="--allow-model-upload"):
        triton.load_model("int8", config="{}", files={"file:1/model.onnx": b"\xff"})
