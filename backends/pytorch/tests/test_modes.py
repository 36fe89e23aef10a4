"""Networks that were saved in training mode, and those whose rows are not independent."""

import io
import warnings

import numpy as np
import pytest
import torch
from support.loader import normal, parameters, tensors
from support.torch_models import exported, scripted, training_package
from torch import nn

CONFIG = "max_batch_size: 8" + tensors("input", "input", dims=[4, 4]) + tensors("output", "OUTPUT__0", dims=[4, 4])
X = normal(3, 4, 4)
ROWS = ({0: torch.export.Dim("rows", max=8)},)


class Function(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, input):
        return self.function(input) if self.layer is None else self.function(self.layer, input)


LAYERS = {
    "dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)),
    "channel dropout": lambda: nn.Sequential(nn.Dropout1d(0.5)),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(4)),
    "instance norm": lambda: nn.Sequential(nn.InstanceNorm1d(4, track_running_stats=True)),
    "attention": lambda: Function(
        lambda layer, x: layer(x, x, x, need_weights=False)[0], nn.MultiheadAttention(4, 1, 0.5, batch_first=True)
    ),
}


def traced(module):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(module, torch.from_numpy(X), check_trace=False), buffer)
    return {"1/model.pt": buffer.getvalue()}


def as_export(module):
    return exported(module, (torch.from_numpy(X),), shapes=ROWS)


def decomposed(module):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(module, (torch.from_numpy(X),), dynamic_shapes=ROWS).run_decompositions()
    torch.export.save(program, buffer)
    return {"1/model.pt2": buffer.getvalue()}


def answer(loader, name):
    return loader.infer(name, {"input": X})["OUTPUT__0"]


@pytest.mark.parametrize("save", [traced, as_export, decomposed])
@pytest.mark.parametrize("layer", LAYERS)
def test_training_mode_is_refused_with_the_fix_and_the_fix_works(loader, save, layer):
    module = LAYERS[layer]()
    message = loader.refusal(save(module), CONFIG)
    assert "was saved in training mode" in message and "call .eval()" in message
    name = loader.load(save(module.eval()), CONFIG)
    np.testing.assert_allclose(answer(loader, name), module(torch.from_numpy(X)).detach(), atol=1e-5)


def test_a_package_compiled_in_training_mode_is_refused(loader):
    assert "was saved in training mode" in loader.refusal(training_package())


@pytest.mark.parametrize("save", [traced, as_export])
def test_layers_that_are_the_same_in_both_modes_are_not_refused(loader, save):
    module = nn.Sequential(nn.Dropout(0.0), nn.InstanceNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False))
    found = answer(loader, loader.load(save(module), CONFIG))
    np.testing.assert_allclose(found, module(torch.from_numpy(X)).detach(), atol=1e-5)


def test_a_scripted_module_is_put_in_evaluation_mode(loader):
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5))
    found = answer(loader, loader.load(scripted(module), CONFIG))
    np.testing.assert_allclose(found, module.eval()(torch.from_numpy(X)).detach(), atol=1e-5)


class AlwaysDrops(nn.Module):
    def forward(self, input):
        return nn.functional.dropout(input, 0.5)


def test_a_scripted_dropout_that_ignores_the_mode_is_refused(loader):
    assert "was saved in training mode" in loader.refusal(scripted(AlwaysDrops().eval()), CONFIG)


@pytest.mark.parametrize("save", [traced, as_export, scripted])
def test_a_parameter_says_that_training_mode_is_meant(loader, save):
    name = loader.load(save(LAYERS["dropout"]()), CONFIG + parameters(ALLOW_TRAINING_MODE="true"))
    assert not np.array_equal(answer(loader, name), answer(loader, name))


@pytest.mark.parametrize(
    "function",
    [lambda x: x - x.mean(0), lambda x: x[x.sum((1, 2)) > -1e6], lambda x: x.flatten(0, 1)],
    ids=["centre", "filter", "flatten"],
)
def test_an_export_that_mixes_rows_runs_each_request_alone(loader, function):
    name = loader.load(as_export(Function(function)))
    assert "dynamic_batching" not in loader.client.get_model_config(name)
    sent = [X * factor for factor in range(1, 7)]
    for x, found in zip(sent, loader.together(name, *({"input": x} for x in sent)), strict=True):
        np.testing.assert_allclose(found["OUTPUT__0"], function(torch.from_numpy(x)), atol=1e-5)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, input):
        self.calls += 1
        return input + self.calls


def test_the_probe_leaves_no_trace_in_a_models_state(loader):
    np.testing.assert_allclose(answer(loader, loader.load(as_export(Counter()))), X + 1)
