import pytest
from support.fake_engine import World


@pytest.fixture
def world(tmp_path):
    (tmp_path / "models").mkdir()
    with World(tmp_path / "models") as made:
        yield made
