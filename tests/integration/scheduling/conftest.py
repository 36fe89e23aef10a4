"""Each module names its `MODELS`, and may name `FLAGS`. `ONLY_DESPINA` and `DESPINA_FLAGS` are not for Triton."""

import pytest
from support.traffic import SERVERS, serve


def _serve(name, module, tmp_path_factory):
    models, flags = module.MODELS, getattr(module, "FLAGS", [])
    if name == "despina":
        models, flags = models | getattr(module, "ONLY_DESPINA", {}), flags + getattr(module, "DESPINA_FLAGS", [])
    return serve(name, tmp_path_factory.mktemp(name), models, *flags)


@pytest.fixture(scope="module")
def _triton(request, tmp_path_factory):
    with _serve("triton", request.module, tmp_path_factory) as traffic:
        yield traffic


@pytest.fixture(scope="module")
def _despina(request, tmp_path_factory):
    with _serve("despina", request.module, tmp_path_factory) as traffic:
        yield traffic


def _over(request, name, protocol):
    traffic = request.getfixturevalue(f"_{name}")
    traffic.protocol = protocol
    return traffic


@pytest.fixture(params=["http", "grpc"])
def despina(request):
    return _over(request, "despina", request.param)


@pytest.fixture(params=[f"{name}-{protocol}" for name in SERVERS for protocol in ("http", "grpc")])
def either(request):
    """A test that takes this must pass on real Triton too."""
    return _over(request, *request.param.split("-"))


@pytest.fixture(params=list(SERVERS))
def either_grpc(request):
    return _over(request, request.param, "grpc")
