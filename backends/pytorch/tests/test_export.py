"""Both kinds of `model.pt2`: exported programs and AOTInductor packages."""

import io
import re
import zipfile

import numpy as np
import pytest
import torch
from support.loader import floats, normal, tensors
from support.torch_models import Mixer, exported, mixer_package, patches_package

from despina_pytorch.contracts import evaluate


def mixer_program():
    rows, length = torch.export.Dim("rows", max=16), torch.export.Dim("length", max=64)
    arguments = (torch.ones(2, 5, 3), {"ids": torch.ones(2, 5, dtype=torch.int64)})
    shapes = {"grid": {0: rows, 1: length}, "extra": {"ids": (rows, length)}, "scale": {0: rows}}
    return exported(Mixer(), arguments, {"scale": torch.ones(2, 1)}, shapes)


@pytest.fixture(scope="module", params=[mixer_program, mixer_package])
def files(request):
    return request.param()


@pytest.fixture(scope="module")
def mixer(loader, files):
    """The model with no config, and its inputs' names."""
    name = loader.load(files)
    return name, [entry["name"] for entry in loader.client.get_model_config(name)["input"]]


def request(rows, length):
    return normal(rows, length, 3), np.arange(rows * length).reshape(rows, length) % 10, normal(rows, 1)


def direct(grid, ids, scale):
    return Mixer()(torch.tensor(grid), {"ids": torch.tensor(ids)}, scale=torch.tensor(scale))["mixed"].detach().numpy()


def test_the_file_is_config_enough(loader, mixer):
    name, names = mixer
    config = loader.client.get_model_config(name)
    forms = [(entry["data_type"], entry["dims"]) for entry in config["input"] + config["output"]]
    assert names[0] in ("grid", "INPUT__0") and names[1:] == ["ids", "scale"]
    assert [entry["name"] for entry in config["output"]] == ["mixed", "positive"]
    assert forms == [
        ("TYPE_FP32", [-1, 3]),
        ("TYPE_INT64", [-1]),
        ("TYPE_FP32", [1]),
        ("TYPE_FP32", [-1, 3]),
        ("TYPE_INT64", [1]),
    ]
    assert config["max_batch_size"] == 16 and "dynamic_batching" in config


@pytest.mark.parametrize(("rows", "length"), [(1, 1), (1, 7), (16, 64), (3, 2)])
def test_answers_equal_the_modules(loader, mixer, rows, length):
    name, names = mixer
    arrays = request(rows, length)
    answer = loader.infer(name, dict(zip(names, arrays, strict=True)))
    np.testing.assert_allclose(answer["mixed"], direct(*arrays), 1e-6, 1e-6)
    assert answer["positive"].ravel().tolist() == (arrays[0] > 0).sum((1, 2)).tolist()


def test_what_the_export_rules_out_is_refused(loader, mixer):
    name, names = mixer
    grid, ids, scale = request(2, 8)
    for arrays in [(grid, ids[:, :3], scale), request(2, 65), (grid, ids + 10, scale)]:
        assert loader.failure(name, dict(zip(names, arrays, strict=True)))[0] == 400
    assert loader.infer(name, dict(zip(names, (grid, ids, scale), strict=True)))["mixed"].shape == (2, 8, 3)


@pytest.mark.parametrize(
    "names",
    [
        ("INPUT__0", "INPUT__1", "INPUT__2", "OUTPUT__0"),
        ("ARGS[0]", "ARGS[1][ids]", "KWARGS['scale']", "RESULT[mixed]"),
    ],
)
def test_indices_and_paths(loader, files, names):
    config = (
        'platform: "torch_aoti" max_batch_size: 4 parameters { key: "despina.hosting" value { string_value: "thread" }}'
        + tensors("input", names[2], dims=[1])
        + tensors("input", names[1], datatype="INT64", dims=[-1])
        + tensors("input", names[0], dims=[-1, 3])
        + tensors("output", names[3], dims=[-1, 3])
    )
    arrays = request(2, 4)
    answer = loader.infer(loader.load(files, config), dict(zip(names, arrays, strict=False)))
    np.testing.assert_allclose(answer[names[3]], direct(*arrays), 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("max_batch_size: 32", "takes at most 16 rows"),
        (tensors("input", "scal"), "did you mean 'scale'?"),
        (tensors("input", "ids", dims=[-1, -1]), "'ids' is TYPE_FP32 in the config but TYPE_INT64"),
        (tensors("output", "RESULT[2]"), "no output 'RESULT[2]'"),
    ],
)
def test_a_config_is_checked_against_the_file(loader, files, config, reason):
    assert reason in loader.refusal(files, config)


def test_a_package_gets_its_own_process(loader):
    config = loader.client.get_model_config(loader.load(mixer_package()))
    assert config["parameters"]["despina.hosting"]["string_value"] == "process"


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b'"AOTI_MACHINE": "', b'"AOTI_MACHINE": "other_', "compiled for a processor with other_"),
        (b'"AOTI_DEVICE_KEY": "cpu"', b'"AOTI_DEVICE_KEY": "xpu"', "compiled for device 'xpu'"),
        (b"check_input_", b"unknown_", "the config must list them all"),
        (b"    true) {", b"    false) {", "keeps its weights apart"),
    ],
)
def test_a_package_that_cannot_run_here(loader, old, new, reason):
    buffer = io.BytesIO()
    with zipfile.ZipFile(mixer_package()["1/model.pt2"]) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name) if name.endswith(".so") else source.read(name).replace(old, new))
    assert reason in loader.refusal({"1/model.pt2": buffer.getvalue()})


def test_constant_arguments_and_results_are_left_out(loader):
    class Scale(torch.nn.Module):
        def forward(self, times, x, mask=None):
            return None, x * times

    name = loader.load(exported(Scale(), (3, torch.ones(2), None)))
    assert loader.client.get_model_config(name)["max_batch_size"] == 0
    assert loader.infer(name, {"x": floats(1, 2)})["OUTPUT__0"].tolist() == [3, 6]


def test_a_size_that_must_be_a_multiple(loader):
    name = loader.load(patches_package())
    config = loader.client.get_model_config(name)
    x, y = config["input"][0]["name"], config["output"][0]["name"]
    assert loader.infer(name, {x: np.float32([[1] * 20, [5] * 20])})[y].tolist() == [[4] * 5, [20] * 5]
    status, message = loader.failure(name, {x: np.ones((2, 19), np.float32)})
    assert status == 400 and re.search(r"dimension 1 of .* is 19 but must be 4\*s\d+ .*, as 20 is", message)


def test_derived_sizes():
    values = [evaluate(formula, {"s0": 5, "s1": 2}) for formula in ("s0", "1+2*s0", "(-1)+s0*s1", "s0//2", "s9")]
    assert values == [5, 11, 9, None, None]
