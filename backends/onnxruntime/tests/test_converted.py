"""Files as converters write them answer as the objects that they were converted from."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node
from sklearn.linear_model import LogisticRegression
from support.loader import normal, parameters, tensors
from support.onnx_models import build, onnx_file, tensor

ROWS = normal(30, 3)


def classifier(classes, label_shape=(None,), zip_map=True):
    """A logistic regression in the form that skl2onnx and onnxmltools give it, and the original."""
    fitted = LogisticRegression().fit(ROWS, ROWS.argmax(1))
    text = isinstance(classes[0], str)
    nodes = [
        make_node(
            "LinearClassifier",
            ["x"],
            ["label", "raw"],
            domain="ai.onnx.ml",
            coefficients=fitted.coef_.ravel().tolist(),
            intercepts=fitted.intercept_.tolist(),
            post_transform="SOFTMAX",
            **{"classlabels_strings" if text else "classlabels_ints": classes},
        ),
        make_node("Normalizer", ["raw"], ["shares"], domain="ai.onnx.ml", norm="L1"),
    ]
    if zip_map:
        keys = {"classlabels_strings" if text else "classlabels_int64s": classes}
        nodes += [make_node("ZipMap", ["shares"], ["probability"], domain="ai.onnx.ml", **keys)]
        scores = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
        maps = helper.make_map_type_proto(TensorProto.STRING if text else TensorProto.INT64, scores)
        probability = helper.make_value_info("probability", helper.make_sequence_type_proto(maps))
    else:
        nodes += [make_node("Identity", ["shares"], ["probability"])]
        probability = tensor("probability", "FP32", [None, 3])
    label = tensor("label", "BYTES" if text else "INT64", label_shape)
    return onnx_file(build(nodes, [tensor("x", "FP32", [None, 3])], [label, probability])), fitted


@pytest.mark.parametrize("zip_map", [True, False])
@pytest.mark.parametrize("classes", [["zebra", "ant", "émeu"], [7, -1, 300]], ids=["text", "numbers"])
def test_probabilities_come_in_the_order_of_the_classes_that_the_metadata_lists(loader, classes, zip_map):
    files, fitted = classifier(classes, zip_map=zip_map)
    name = loader.load(files)
    answer = loader.infer(name, {"x": ROWS[:4]})
    np.testing.assert_allclose(answer["probability"], fitted.predict_proba(ROWS[:4]), atol=1e-5)
    wanted = [classes[place] for place in fitted.predict(ROWS[:4])]
    assert answer["label"].ravel().tolist() == [each.encode() if isinstance(each, str) else each for each in wanted]
    assert loader.client.get_model_metadata(name)["properties"]["labels"] == {"probability": list(map(str, classes))}
    assert "dynamic_batching" in loader.client.get_model_config(name)


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (None, (30,)),
        (tensors("input", "x", dims=[-1, 3]) + tensors("output", "label", datatype="INT64", dims=[1]), (30,)),
        (tensors("input", "x", dims=[-1, 3]) + tensors("output", "label", datatype="INT64", dims=[-1]), (30,)),
        ("max_batch_size: 32", (30, 1)),
    ],
    ids=["no config", "as declared", "as it is", "batched"],
)
def test_labels_declared_as_one_come_for_every_row(loader, config, shape):
    files, fitted = classifier([0, 1, 2], label_shape=[1])
    labels = loader.infer(loader.load(files, config), {"x": ROWS})["label"]
    assert (labels.shape, labels.ravel().tolist()) == (shape, fitted.predict(ROWS).tolist())


@pytest.mark.parametrize(
    ("declared", "config"), [([1, 3], None), ([], None), ([], tensors("output", "y", dims=[-1, 3]))], ids=str
)
def test_an_output_is_what_the_runtime_gives_whatever_its_declared_shape(loader, declared, config):
    model = build([make_node("Neg", ["x"], ["y"])], [tensor("x", "FP32", ["n", 3])], [tensor("y", "FP32", declared)])
    np.testing.assert_array_equal(loader.infer(loader.load(onnx_file(model), config), {"x": ROWS})["y"], -ROWS)


def lower_case(**locale):
    nodes = [
        make_node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", **locale),
        make_node("Neg", ["weights"], ["z"]),
    ]
    outputs = [tensor("y", "BYTES", [2]), tensor("z", "FP32", ROWS.shape)]
    return build(nodes, [tensor("x", "BYTES", [2])], outputs, {"weights": ROWS})


@pytest.mark.parametrize("locale", [{}, {"locale": "en_US"}, {"locale": "en_ZW.UTF-8"}], ids=str)
def test_text_is_normalised_without_an_english_locale(loader, locale, tmp_path):
    model = onnx.load_from_string(lower_case(**locale))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    name = loader.load({f"1/{file.name}": file for file in tmp_path.iterdir()})
    answer = loader.infer(name, {"x": np.array([b"HeLLo", "ÉCOLE Кошка".encode()], object)})
    assert [text.decode() for text in answer["y"]] == ["hello", "école кошка"]
    np.testing.assert_array_equal(answer["z"], -ROWS)


def test_another_languages_locale_is_not_replaced(loader):
    message = loader.refusal(onnx_file(lower_case(locale="xx_XX.UTF-8")))
    assert "xx_XX.UTF-8" in message and "install that locale" in message


@pytest.mark.parametrize("constant_node", [False, True])
def test_dropout_in_training_mode_is_refused_unless_it_is_meant(loader, constant_node):
    def model(training):
        nodes, weights = [make_node("Dropout", ["x", "rate", "mode"], ["y"])], {"rate": np.float32(0.5)}
        if constant_node:
            nodes.insert(
                0, make_node("Constant", [], ["mode"], value=helper.make_tensor("", TensorProto.BOOL, [], [training]))
            )
        else:
            weights["mode"] = np.bool_(training)
        return onnx_file(build(nodes, [tensor("x", "FP32", [30, 3])], [tensor("y", "FP32", [30, 3])], weights))

    assert "call .eval() on the module" in loader.refusal(model(True))
    np.testing.assert_array_equal(loader.infer(loader.load(model(False)), {"x": ROWS})["y"], ROWS)
    assert 0 in loader.infer(loader.load(model(True), parameters(allow_training_mode="true")), {"x": ROWS})["y"]
