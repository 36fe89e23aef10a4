import pytest
from support.loader import serving


@pytest.fixture(scope="session")
def loader(tmp_path_factory):
    # A worker for each of so many models would spend minutes importing the runtime.
    with serving(tmp_path_factory.mktemp("models"), "--hosting=thread") as running:
        yield running
