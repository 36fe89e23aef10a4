"""One Triton, beside Despina in each kind of hosting."""

import os

import pytest
from compatibility.side_by_side.python_api.models import FLAGS, write_repository
from support.triton import TritonProcess

from despina.testing import ServerProcess


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_repository(tmp_path_factory.mktemp("models"))


def _flags(module):
    """A module may name the only `MODELS` that it needs, since each costs both servers a process."""
    names = getattr(module, "MODELS", None)
    return FLAGS if names is None else (FLAGS[0], *(f"--load-model={name}" for name in names))


@pytest.fixture(scope="module")
def triton(request, repository):
    # When Triton 2.51 refuses a call, it races with its worker and can crash. On one core, and with no preemption of
    # a thread by the one that it wakes, the two take turns.
    in_turns = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), "chrt", "--batch", "0")
    with TritonProcess(repository, *_flags(request.module), prefix=in_turns) as server:
        yield server


@pytest.fixture(scope="module", params=["process", "thread"])
def despina(request, repository):
    flags = (*_flags(request.module), f"--hosting={request.param}", "--allow-model-upload=true")
    with ServerProcess(repository, *flags) as server:
        yield server


@pytest.fixture
def both(triton, despina):
    return triton, despina
