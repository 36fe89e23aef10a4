"""Every flag, Triton's and our own, is acted on, warned about or refused."""

import re
import subprocess

import pytest
from support.traffic import python_model, serve

from benchmarks.baseline import install
from despina.cli import flags as command_line
from despina.server.options import Options, setting_fields
from despina.server.plugins import load_plugins

# What Triton's documentation has, and the build that can be installed lacks.
DOCUMENTED = """
    allow-client-shm allow-gpu-metrics allow-sagemaker allow-vertex-ai cuda-memory-pool-byte-size
    cuda-virtual-address-size enable-peer-access grpc-infer-thread-count grpc-max-response-pool-size
    http-max-input-size min-supported-compute-capability model-load-gpu-limit pinned-memory-pool-byte-size
    sagemaker-port sagemaker-safe-port-range sagemaker-thread-count vertex-ai-default-model vertex-ai-port
    vertex-ai-thread-count
"""
WARNED = """
    buffer-manager-thread-count=1 cache-directory=a cuda-virtual-address-size=0:1
    enable-peer-access=1 grpc-infer-allocation-pool-size=1 grpc-infer-thread-count=1 grpc-max-response-pool-size=1
    host-policy=a,b=c http-thread-count=1 pinned-memory-pool-byte-size=1 repoagent-directory=a sagemaker-thread-count=1
    vertex-ai-thread-count=1
"""
# These do nothing without another flag, or without a backend that reads them.
IDLE = {
    "--repository-poll-secs=1": "--repository-poll-secs has no effect without --model-control-mode=poll",
    "--rate-limit-resource=R:1": "--rate-limit-resource has no effect without --rate-limit=execution_count",
    "--grpc-max-connection-age-grace=1": "age-grace has no effect without --grpc-max-connection-age",
    "--backend-config=pyhton,a=1": "names backend 'pyhton', which is not installed; did you mean 'python'?",
    "--backend-config=python,shm-default-byte-size=1": "key 'shm-default-byte-size' has no effect on model 'one'",
    "--backend-config=colour=red": "key 'colour' has no effect on model 'one'",
    "--model-load-gpu-limit=99:0.5": "--model-load-gpu-limit names GPU 99, which this server does not use",
    "--hosting=two=thread": "--hosting names model 'two', which no repository has",
}


def names(flags):
    return [flag.partition("=")[0] for flag in flags.split()]


def spelled(options):
    return {option.replace("_", "-") for option in options}


def test_each_of_tritons_flags_is_a_setting_or_warned_about_or_refused():
    usage = subprocess.run([install(), "--help"], capture_output=True, text=True, timeout=300)
    tritons = set(re.findall(r"^ +--([\w-]+)(?: <.*)?$", usage.stdout + usage.stderr, re.MULTILINE))
    assert len(tritons) > 60
    settings = spelled([*setting_fields(load_plugins()), *command_line._ALIASES, "help"])
    assert spelled(command_line.IGNORED) == set(names(WARNED))
    known = [*settings, *names(WARNED)]
    assert len(known) == len(set(known))
    assert (tritons | set(DOCUMENTED.split())) - set(known) == set()


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    flags = [*(f"--{flag}" for flag in WARNED.split()), *IDLE, "--backend-config=default-max-batch-size=8"]
    with serve("despina", tmp_path_factory.mktemp("idle"), {"one": python_model("")}, *flags) as traffic:
        return [line for line in traffic.server.log.splitlines() if line.startswith("W")]


@pytest.mark.parametrize("words", [*(f"--{flag} has no effect" for flag in names(WARNED)), *IDLE.values()])
def test_a_flag_that_does_nothing_is_warned_about(log, words):
    assert sum(words in line for line in log) == 1


def test_a_setting_for_all_backends_is_no_mistake(log):
    assert not [line for line in log if "default-max-batch-size" in line]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"grpc_use_ssl": True, "grpc_root_cert": "a"}, "--grpc-root-cert has no effect without --grpc-use-ssl-mutual"),
        ({"http_use_ssl": True, "http_root_cert": "a"}, "--http-root-cert has no effect without --http-use-ssl-mutual"),
        ({"grpc_transport": "grpcio", "write_timeout_secs": 1}, "--write-timeout-secs has no effect on gRPC"),
        ({"grpc_use_ssl_mutual": True, "grpc_root_cert": "a", "write_timeout_secs": 1}, None),
        ({"model_control_mode": "poll", "repository_poll_secs": 1, "grpc_transport": "grpcio"}, None),
    ],
)
def test_a_flag_is_idle_only_without_its_partner(values, words):
    assert [warning[: len(words or "")] for warning in Options(values, load_plugins()).warnings()] == (
        [words] if words else []
    )
