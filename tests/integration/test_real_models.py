"""Served answers equal each framework's own, on Microsoft's pretrained ResNet-50."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_images
from support.loader import serving, tensors
from support.openvino_models import ov
from support.pretrained import RESNET, minilm_onnx, resnet_labels, resnet_onnx
from support.torch_models import exported

PIXELS = tensors("input", "pixels", dims=[3, 224, 224])
ONE_BATCH = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"


class Classifier(torch.nn.Module):
    def __init__(self, resnet):
        super().__init__()
        self.resnet = resnet

    def forward(self, pixels):
        return self.resnet(pixels).logits.softmax(1)


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("models")) as running:
        yield running


@pytest.fixture(scope="module")
def pixels():
    """The middles of scikit-learn's photographs of a temple and a flower, normalised as ImageNet's are."""
    places = np.linspace(0, 426, 224).astype(int)
    photos = np.stack(load_sample_images().images)[:, places][:, :, places + 106] / 255
    normalised = (photos - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)


@pytest.fixture(scope="module")
def resnet():
    name, revision = RESNET
    return transformers.ResNetForImageClassification.from_pretrained(name, revision=revision).eval()


@pytest.fixture(scope="module")
def eager(resnet, pixels):
    with torch.inference_mode():
        return Classifier(resnet)(torch.tensor(pixels)).numpy()


def served(loader, files, config, pixels, input_name="pixels", output_name="probabilities"):
    """One request for each photograph, which the server joins into a batch."""
    name = loader.load(files, ONE_BATCH + config)
    answers = loader.together(name, *({input_name: photo[None]} for photo in pixels))
    assert loader.client.get_inference_statistics(name)["model_stats"][0]["execution_count"] == 1
    loader.client.unload_model(name)
    return np.concatenate([answer[output_name] for answer in answers])


def assert_same(found, wanted, tolerance=1e-5):
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=1e-8)


def test_the_model_recognises_the_temple(eager):
    assert resnet_labels().read_text().splitlines()[eager[0].argmax()] == "palace"


def test_torchscript(loader, resnet, pixels, eager, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(Classifier(resnet), torch.tensor(pixels[:1]), check_trace=False).save(tmp_path / "model.pt")
    config = PIXELS + tensors("output", "probabilities", dims=[1000])
    assert_same(served(loader, {"1/model.pt": tmp_path / "model.pt"}, config, pixels), eager)


def test_torch_export(loader, resnet, pixels, eager):
    # Unwrapped, so the file names a result class of transformers, which the server has not imported.
    files = exported(resnet, (torch.tensor(pixels),), shapes=({0: torch.export.Dim("rows", max=64)},))
    logits = served(loader, files, "", pixels, "pixel_values", "logits")
    assert_same(torch.tensor(logits).softmax(1).numpy(), eager)


def test_onnx_runtime(loader, pixels, eager):
    own = onnxruntime.InferenceSession(resnet_onnx(), providers=["CPUExecutionProvider"]).run(None, {"pixels": pixels})
    found = served(loader, {"1/model.onnx": resnet_onnx()}, "", pixels)
    assert_same(found, own[0])
    assert_same(found, eager, 1e-3)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_cnn_and_a_transformer_batch_with_no_config(loader, backend):
    for file in (resnet_onnx(), minilm_onnx()):
        name = loader.load({"1/model.onnx": file}, f'backend: "{backend}"')
        assert "dynamic_batching" in loader.client.get_model_config(name), loader.server.log[-2000:]
        loader.client.unload_model(name)


def test_openvino(loader, pixels, eager):
    own = ov.Core().compile_model(resnet_onnx(), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(pixels)
    found = served(loader, {"1/model.onnx": resnet_onnx()}, 'backend: "openvino"', pixels)
    assert_same(found, own[0])
    assert_same(found, eager, 1e-3)
