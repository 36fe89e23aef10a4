import pytest
from support.forests import Forests


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def forests(tmp_path_factory, kernel_cache):
    # A worker for each pickle and checkpoint would spend minutes importing numba.
    flags = ("--backend-config=fil,allow-pickle=true", "--hosting=thread")
    with Forests.serve(tmp_path_factory.mktemp("models"), kernel_cache, *flags) as served:
        yield served
