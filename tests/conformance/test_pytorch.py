import pytest
import torch
from support.loader import normal, tensors
from support.torch_models import exported, scripted

from despina.testing import Conformance, SampleModel
from despina_pytorch.tensors import to_numpy, to_torch

ANY = torch.export.Dim.DYNAMIC


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor(normal(3, 2)))

    def forward(self, x, bias):
        score = x @ self.weights + bias
        return {"score": score, "best": score.argmax(1, keepdim=True)}


class Flip(torch.nn.Module):
    def forward(self, x):
        return {"y": x.transpose(1, 2)}


class Same(torch.nn.Module):
    def forward(self, x):
        return {"y": x}


class SameText(torch.nn.Module):
    def forward(self, x: list[str]):
        return {"y": x}


class TestExport(Conformance):
    backend = "pytorch"
    lacks = {"BYTES": "torch.export takes no tensors of strings"}  # noqa: RUF012

    def server(self, repository, *flags):
        # The cases that are not about hosting then import PyTorch once.
        return super().server(repository, *flags, "--hosting=thread")

    def files(self, module, example, variable):
        shapes = {name: dict.fromkeys(variable, ANY) for name in example}
        return exported(module, tuple(map(to_torch, example.values())), shapes=shapes)

    def sample(self, module, config, requests, variable=(0,), tolerance=1e-5):
        def reference(inputs):
            results = module(**{name: to_torch(array) for name, array in inputs.items()})
            return {name: to_numpy(tensor) for name, tensor in results.items()}

        return SampleModel(self.files(module, requests[0], variable), config, requests, reference, tolerance=tolerance)

    def model(self, folder):
        config = "max_batch_size: 8" + tensors("input", "x", dims=[3]) + tensors("input", "bias")
        config += tensors("output", "score") + tensors("output", "best", datatype="INT64", dims=[1])
        return self.sample(Scorer(), config, [{"x": normal(rows, 3), "bias": normal(rows, 2)} for rows in (3, 1, 2)])

    def multi_output_model(self, folder):
        return self.model(folder)

    def datatype_model(self, folder, datatype, values):
        kind = {"datatype": datatype.replace("BYTES", "STRING"), "dims": [4]}
        config = "max_batch_size: 2" + tensors("input", "x", **kind) + tensors("output", "y", **kind)
        files = self.files(SameText() if datatype == "BYTES" else Same(), {"x": values}, (0,))
        return SampleModel(files, config, [{"x": values}], lambda inputs: {"y": inputs["x"]}, tolerance=0)

    def variable_shape_model(self, folder):
        config = "max_batch_size: 4" + tensors("input", "x", dims=[-1, -1]) + tensors("output", "y", dims=[-1, -1])
        requests = [{"x": normal(*shape)} for shape in [(2, 3, 4), (2, 40, 50), (1, 1, 1)]]
        return self.sample(Flip(), config, requests, variable=(0, 1, 2))


class TestTorchScript(TestExport):
    lacks = dict.fromkeys(("auto_complete", "input_check"), "TorchScript records no datatypes or shapes")

    def files(self, module, example, variable):
        return scripted(module)


@pytest.mark.gpu
class TestExportOnGpu(TestExport):
    kind = "KIND_GPU"


@pytest.mark.gpu
class TestTorchScriptOnGpu(TestTorchScript):
    kind = "KIND_GPU"
