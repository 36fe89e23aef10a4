"""Which forests may run in the server's own process."""

import pickle

import pytest
from support.forests import train_lightgbm, train_xgboost

from despina_fil.safety import hosting


def place(folder, files):
    for name, content in files.items():
        (file := folder / name.removeprefix("1/")).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
    return hosting(file, {})


def test_a_small_forest_in_a_checked_format_stays_in_the_server(tmp_path):
    for trained in (train_xgboost(), train_xgboost(format="ubj"), train_lightgbm()):
        assert place(tmp_path, trained.files) == "thread"


@pytest.mark.parametrize("kind", ["large", "pickle", "checkpoint", "beside a pickle"])
def test_any_other_goes_to_a_worker(tmp_path, kind):
    trained = train_xgboost()
    files = {
        "large": {"xgboost.json": trained.files["1/xgboost.json"] + b" " * (4 << 20)},
        "pickle": {"xgboost.json": pickle.dumps({})},
        "checkpoint": {"checkpoint.tl": trained.form.serialize_bytes()},
        "beside a pickle": {"model.pkl": pickle.dumps({}), **trained.files},
    }
    assert place(tmp_path, files[kind]) == "shared"
