"""A custom operator, compiled here."""

import pytest
from support.loader import floats, parameters, serving
from support.operators import compiled, naming
from support.tensorflow_models import frozen, saved_model, spec, tf, traced

from despina.testing import ServerProcess, write_model
from despina.testing.protocols import ask

X = {"x": floats([1, 2])}


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    """With the default hosting, which keeps one model's operators from another's."""
    with serving(tmp_path_factory.mktemp("models")) as running:
        yield running


@pytest.fixture(scope="module")
def library():
    flags = (*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags(), f"-Wl,-rpath,{tf.sysconfig.get_lib()}")
    return compiled("tensorflow_shift.cc", tf.__version__, "-DSHIFT=10", "-DNDEBUG", *flags)


@pytest.fixture(scope="module")
def models(library):
    operators = tf.load_op_library(str(library))

    def shifted(x):
        return {"y": operators.test_shift(x)}

    return saved_model(traced(shifted, x=spec(None, 2))), frozen(shifted, x=spec(None, 2))


def test_each_model_brings_a_copy_of_the_library(loader, models, library):
    for name in [loader.load(files | {"libshift.so": library}, naming("libshift.so")) for files in models]:
        assert loader.infer(name, X)["y"].tolist() == [[11, 12]]
        loader.client.unload_model(name)


def test_a_missing_operator_or_library_is_explained(loader, models):
    for files in models:
        message = loader.refusal(files)
        assert "TestShift" in message and "model_operations.op_library_filename" in message
    assert "library 'libabsent.so' cannot be loaded" in loader.refusal(models[0], naming("libabsent.so"))


def test_a_preloaded_library_reaches_threads_and_workers(tmp_path, models, library):
    for hosting in ("thread", "process"):
        write_model(tmp_path, hosting, parameters(**{"despina.hosting": hosting}), models[0])
    with ServerProcess(tmp_path, env={"LD_PRELOAD": str(library)}) as server:
        for hosting in ("thread", "process"):
            assert ask(server, "http", hosting, [(X, ())])[0]["y"].tolist() == [[11, 12]]
