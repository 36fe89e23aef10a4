"""Fixtures that run one test on the doubles and, where there is one, on a real GPU."""

import contextlib
import os

import pytest
from support.gpu_doubles.install import VERSIONS, environment, installed, two_gpus
from support.gpu_doubles.machine import MISUSE
from support.gpu_requirements import backends_in, require

from despina.builtin.cuda.nvml import discover_gpus
from despina.testing import ServerProcess

HARDWARE = ("doubles", pytest.param("real", marks=pytest.mark.gpu))


@contextlib.contextmanager
def on(hardware, version=VERSIONS[-1]):
    """The simulated machine that this process now sees, or None on real hardware."""
    if hardware == "real":
        yield None
        return
    with pytest.MonkeyPatch.context() as patch, installed(two_gpus(), version) as machine:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield machine


def child_environment(hardware):
    return {**os.environ, **(environment() if hardware == "doubles" else {})}


class GpuServer(ServerProcess):
    """A server with GPUs. On the doubles, any misuse of them fails the test when it stops."""

    def __init__(self, hardware, repository, *flags):
        if hardware == "real":
            require(backends_in(repository))
        cache = {"DESPINA_CACHE": str(repository.with_name(f"{repository.name}-cache"))}
        super().__init__(repository, *flags, env=child_environment(hardware) | cache)
        self.hardware = hardware
        self.uuids = [gpu.uuid for gpu in (two_gpus().boards if hardware == "doubles" else discover_gpus())]

    def __exit__(self, *exception):
        super().__exit__(*exception)
        assert not [line for line in self.log.splitlines() if MISUSE in line]
