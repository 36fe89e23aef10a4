"""Poll mode, through the real server."""

import shutil
import time

import pytest
from support.control import PYTHON, adder, chain, error, script, serve, write_adder
from support.triton import wait_until

from despina.testing import write_model

POLL = ("--model-control-mode=poll", "--repository-poll-secs=0.2")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("polled")


@pytest.fixture(scope="module")
def api(models):
    with serve(models, *POLL) as api:
        yield api


def some_polls(api, models):
    """Wait until the server has acted on two more changes, one after the other."""
    for _ in range(2):
        write_adder(models, "ticker", amount := time.monotonic_ns() % 100_000)
        wait_until(lambda amount=amount: api.answers("ticker", amount))


def test_models_and_versions_come_and_go(api, models):
    folder = write_adder(models, "comer", 1)
    wait_until(lambda: api.answers("comer", 1))
    assert "not allowed if polling is enabled" in error(api.load("comer"), 503)
    write_model(models, "around", chain("comer"), {})
    wait_until(lambda: api.answers("around", 1))
    with api.traffic("comer", "around") as seen:
        write_model(models, "comer", None, {"2/model.onnx": adder(2)})
        wait_until(lambda: ("around", 2) in seen)
        shutil.rmtree(folder / "2")
        wait_until(lambda: api.answers("around", 1))
    shutil.rmtree(folder)
    wait_until(lambda: {row.get("reason") for row in api.index("comer") + api.index("around")} == {"unloaded"})
    write_adder(models, "comer", 3)
    wait_until(lambda: api.answers("around", 3))


def test_an_ensemble_may_arrive_before_its_member(api, models):
    write_model(models, "early", chain("late"), {})
    wait_until(lambda: "depends on 'late', which no repository has" in api.reason("early"))
    assert not api.ready()
    write_adder(models, "late", 5)
    wait_until(lambda: api.answers("early", 5))
    assert api.ready()


def test_broken_code_is_tried_once_and_its_repair_loads(api, models):
    folder = write_model(models, "code", PYTHON, {"1/model.py": script("1")})
    wait_until(lambda: api.answers("code", 1))
    with api.traffic("code") as seen:
        (folder / "1/model.py").write_text("def broken(:")
        wait_until(lambda: "SyntaxError" in api.reason("code"))
        some_polls(api, models)
        assert set(seen) == {("code", 1)} and api.ready()
        assert api.server.log.count("failed to load 'code'") == 1
        (folder / "1/model.py").write_text(script("2"))
        wait_until(lambda: ("code", 2) in seen)
    assert api.reason("code") == ""
    some_polls(api, models)
    assert api.server.log.count("loaded 'code' version 1") == 2


def test_a_file_that_keeps_its_size_and_time_is_still_noticed(api, models, tmp_path):
    model = write_adder(models, "dated", 1) / "1/model.onnx"
    wait_until(lambda: api.answers("dated", 1))
    (other := tmp_path / "other").write_bytes(adder(2))
    shutil.copystat(model, other)
    shutil.copy2(other, model)
    wait_until(lambda: api.answers("dated", 2))


def test_a_slow_load_holds_up_no_other_change(api, models, tmp_path):
    write_model(models, "sluggish", PYTHON, {"1/model.py": script("1", f"wait_for('{tmp_path}/go')")})
    wait_until((tmp_path / "go.reached").exists)
    some_polls(api, models)
    (tmp_path / "go").touch()
    wait_until(lambda: api.answers("sluggish", 1))


def test_a_model_that_is_being_copied_is_left_alone(tmp_path):
    folder = write_adder(tmp_path, "copied", 1)
    content = adder(2, ballast=8000)
    with serve(tmp_path, "--model-control-mode=poll", "--repository-poll-secs=1") as api, api.traffic("copied") as seen:
        (folder / "2").mkdir()
        with (folder / "2/model.onnx").open("wb", buffering=0) as file:
            for start in range(0, len(content), 100):
                file.write(content[start : start + 100])
                time.sleep(0.04)
        wait_until(lambda: ("copied", 2) in seen)
        assert "failed to load" not in api.server.log


def test_a_copy_that_begins_while_its_load_is_queued_is_left_alone(tmp_path):
    (models := tmp_path / "models").mkdir()
    with serve(models, *POLL, "--model-load-thread-count=1") as api:
        write_model(models, "ahead", PYTHON, {"1/model.py": script("1", f"wait_for('{tmp_path}/go')")})
        wait_until((tmp_path / "go.reached").exists)
        folder = write_adder(models, "behind", 1)
        wait_until(lambda: api.index("behind")[0].get("state") == "LOADING")
        (folder / "1/model.onnx").write_bytes(adder(2)[:20])
        (tmp_path / "go").touch()
        while not api.answers("ahead", 1) or api.index("behind")[0].get("state") == "LOADING":
            with (folder / "1/model.onnx").open("ab") as file:
                file.write(b"\xff")
        write_adder(models, "behind", 2)
        wait_until(lambda: api.answers("behind", 2))
        assert "failed to load" not in api.server.log


def test_a_repository_that_cannot_be_read_keeps_its_models(tmp_path):
    write_adder(tmp_path / "mount", "kept", 1)
    (tmp_path / "other").mkdir()
    with serve(tmp_path / "mount", f"--model-repository={tmp_path / 'other'}", *POLL) as api, api.traffic("kept"):
        (tmp_path / "mount").rename(tmp_path / "away")
        api.server.wait_for_log("its loaded models go on serving")
        some_polls(api, tmp_path / "other")
        (tmp_path / "away").rename(tmp_path / "mount")
        write_adder(tmp_path / "mount", "kept", 2)
        wait_until(lambda: api.answers("kept", 2))
        assert api.server.log.count("go on serving") == 1
