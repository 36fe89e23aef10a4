"""A TorchScript model's requests are not joined where one could steer or scale the others."""

import json
import subprocess
import sys

import pytest
import torch
from support.loader import tensors
from support.torch_models import scripted
from torch import Tensor

from despina.testing import write_model
from despina_pytorch.rows import Flow


class Guarded(torch.nn.Module):
    def forward(self, x: Tensor):
        if torch.isnan(x).any():
            return torch.zeros_like(x)
        return -x


class Shrinking(torch.nn.Module):
    def forward(self, x: Tensor):
        while x.max().item() > 1e4:
            x = x / 10
        return x


class Checked(torch.nn.Module):
    def forward(self, x: Tensor):
        assert not torch.isnan(x).any()
        for _ in range(x.size(1)):
            x = x + 1 if x.size(1) > 1 and x.dim() == 2 else x
        return x


class Copied(torch.nn.Module):
    def forward(self, x: Tensor):
        y = torch.zeros(x.shape)
        y.copy_(x)
        return y / 255 if (y == 255).any() else y


class CheckedAndChanged(torch.nn.Module):
    def forward(self, x: Tensor):
        if (x == 255).any():
            assert x.min() >= 0
            x.div_(255)
        return x


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.TransformerEncoder(attention(), 1)

    def forward(self, x: Tensor):
        return self.layers(x)


def quantised():
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2)).eval()
    return torch.ao.quantization.quantize_dynamic(layers, {torch.nn.Linear})


def attention():
    return torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        *((make, "steer") for make in (Guarded, Shrinking, Copied, CheckedAndChanged)),
        (quantised, "one range"),
        *((make, "") for make in (Checked, attention, Encoder)),
    ],
)
def test_what_raises_a_doubt(make, words):
    doubt = Flow(torch.jit.script(make().eval())).doubt
    assert words in doubt and bool(doubt) == bool(words)


def test_check_shows_a_doubt_that_the_probe_would_miss(tmp_path):
    config = (
        "max_batch_size: 8 dynamic_batching {}" + tensors("input", "x", dims=[2]) + tensors("output", "y", dims=[2])
    )
    for make in (Checked, Guarded):
        write_model(tmp_path, make.__name__, config, scripted(make()))
    result = subprocess.run([sys.executable, "-m", "despina", "check", tmp_path, "--json"], capture_output=True)
    assert [model["rows"] for model in json.loads(result.stdout)["models"]] == ["independent", "unknown"]
