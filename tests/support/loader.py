"""Loads models one at a time, into a real server or straight into this process."""

import contextlib
import dataclasses
import itertools
import logging

import numpy as np
import pytest
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from despina.backend import Context
from despina.config import normalise
from despina.testing import ServerProcess, write_model
from despina.testing.models import load_config
from despina.testing.protocols import ask, http_client


class Loader:
    def __init__(self, server, repository, client):
        self.server, self.repository, self.client = server, repository, client
        self._numbers = itertools.count()

    def load(self, files, config=None):
        name = f"model_{next(self._numbers)}"
        write_model(self.repository, name, config, files)
        self.client.load_model(name)
        return name

    def refusal(self, files, config=None):
        """Why a model does not load."""
        with pytest.raises(InferenceServerException) as caught:
            self.load(files, config)
        return caught.value.message()

    def infer(self, name, inputs):
        return ask(self.server, "http", name, [(inputs, ())])[0]

    def together(self, name, *requests):
        return ask(self.server, "grpc", name, [(inputs, ()) for inputs in requests])

    def failure(self, name, inputs):
        """The HTTP status and the message of a request that fails."""
        with pytest.raises(InferenceServerException) as caught:
            self.infer(name, inputs)
        return int(caught.value.status()), caught.value.message()

    def step(self, name, sequence, inputs, output, start=False):
        """One output of one request of a sequence, as a list."""
        tensors = [
            tritonclient.http.InferInput(key, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
                array
            )
            for key, array in inputs.items()
        ]
        return self.client.infer(name, tensors, sequence_id=sequence, sequence_start=start).as_numpy(output).tolist()


@contextlib.contextmanager
def serving(repository, *flags):
    # Tests leave sequences open, which the server would wait for.
    flags = ("--model-control-mode=explicit", "--exit-timeout-secs=1", *flags)
    with ServerProcess(repository, *flags) as server, http_client(server) as client:
        yield Loader(server, repository, client)


def instance_context(model_class, repository, files, config="", name="model", **fields):
    """What an instance is built from, for tests of what no client can see. The first of `files` is the model's."""
    folder = write_model(repository, name, config, files)
    logger = logging.getLogger(name)
    context = Context(
        name=name,
        version=1,
        path=folder / "1",
        config=load_config(folder),
        client=None,
        metrics=None,
        logger=logger,
        file=folder / next(iter(files)),
        **fields,
    )
    return dataclasses.replace(context, config=normalise(model_class.describe(context)))


def tensors(side, *names, datatype="FP32", dims=(2,)):
    """The config's lines for inputs or outputs of one kind."""
    return "".join(f' {side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {list(dims)} }}\n' for name in names)


def parameters(**values):
    return "".join(
        f" parameters {{ key: '{key}' value {{ string_value: '{text}' }} }}\n" for key, text in values.items()
    )


def floats(*rows):
    return np.array(rows, np.float32)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)
