"""A custom operator, compiled here."""

from pathlib import Path

import pytest
import torch
from support.loader import floats, parameters, serving, tensors
from support.operators import compiled, naming
from support.torch_models import exported, scripted

from despina.testing import ServerProcess, write_model
from despina.testing.protocols import ask

CONFIG = tensors("input", "x") + tensors("output", "y")
X = {"x": floats(1, 2)}


class Shifted(torch.nn.Module):
    def forward(self, x):
        return torch.ops.despina_test.shift(x)


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    """With the default hosting, which keeps one model's operators from another's."""
    with serving(tmp_path_factory.mktemp("models")) as running:
        yield running


@pytest.fixture(scope="module")
def library():
    root = Path(torch.__file__).parent
    flags = ("-std=c++20", "-DSHIFT=10", f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib")
    return compiled("pytorch_shift.cc", torch.__version__, *flags, "-ltorch_cpu", "-lc10")


@pytest.fixture(scope="module")
def files(library):
    torch.ops.load_library(library)
    return scripted(Shifted())


def test_two_models_each_bring_a_copy_of_the_library(loader, files, library):
    # In one process, PyTorch would abort when the second registered its namespace.
    names = [loader.load(files | {"1/libshift.so": library}, CONFIG + naming("libshift.so")) for _ in range(2)]
    for name in names:
        assert loader.infer(name, X)["y"].tolist() == [11, 12]
        loader.client.unload_model(name)


@pytest.fixture(scope="module")
def program(files):
    return exported(Shifted(), (torch.ones(2),))


def test_an_exported_program_uses_it(loader, program, library):
    name = loader.load(program, naming(library))
    assert loader.infer(name, X)["OUTPUT__0"].tolist() == [11, 12]
    loader.client.unload_model(name)


def test_without_the_library_the_load_says_what_to_set(loader, files, program):
    for message in (loader.refusal(files, CONFIG), loader.refusal(program)):
        assert "despina_test" in message and "model_operations.op_library_filename" in message


def test_a_preloaded_library_reaches_threads_and_workers(tmp_path, files, library):
    for hosting in ("thread", "process"):
        write_model(tmp_path, hosting, CONFIG + parameters(**{"despina.hosting": hosting}), files)
    with ServerProcess(tmp_path, env={"LD_PRELOAD": str(library)}) as server:
        for hosting in ("thread", "process"):
            assert ask(server, "http", hosting, [(X, ())])[0]["y"].tolist() == [11, 12]
