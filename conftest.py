"""Settings for every test in the tree."""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_collection_finish():
    """The test modules have imported every framework, and each full collection would walk all their objects again."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from support.gpu_requirements import require, runtimes_of

        from despina.builtin.cuda.nvml import discover_gpus

        if not discover_gpus():
            pytest.skip("needs an NVIDIA GPU")
        require(runtimes_of(item))
