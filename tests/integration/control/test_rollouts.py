"""Staging, sharing, mirroring, promoting and rolling back, through the real server."""

import base64
import collections
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import onnx_models
from support.control import PYTHON, adder, chain, error, ok, script, serve, write_adder
from support.triton import wait_until

from despina.testing import write_model

SCRIPT = Path(__file__).parents[3] / "examples/rollout/rollout.py"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("rollouts")


@pytest.fixture(scope="module")
def api(models):
    with serve(models, "--model-control-mode=explicit", "--cache-config=local,size=1000000") as api:
        yield api


@pytest.fixture
def start(api, models):
    """Serve version 1 of a model, and then put version 2 beside it."""

    def start(name, first=None, second=None, config=None):
        kind = "py" if isinstance(first, str) else "onnx"
        write_model(models, name, config, {f"1/model.{kind}": first or adder(1)})
        ok(api.load(name))
        return write_model(models, name, None, {f"2/model.{kind}": second or adder(2)})

    return start


def test_a_staged_version_answers_only_by_name_until_it_is_promoted(api, models, start):
    folder = start("plain")
    write_model(models, "cached", chain("plain") + "response_cache { enable: true }", {})
    assert ok(api.rollout("plain")).json()["kept"] == "none"
    status = ok(api.rollout("plain", "stage", version=2)).json()
    assert (status["live"], status["staged"], status["versions"], status["kept"]) == (1, 2, [1, 2], "repository")
    ok(api.load("cached"))
    with api.traffic("plain", "cached"):
        assert (api.infer("plain"), api.infer("cached"), api.infer("plain", version=2)) == (1, 1, 2)
        for _ in range(2):
            assert ok(api.rollout("plain", "promote", version=2)).json()["previous"] == 1
        assert (api.infer("plain"), api.infer("cached"), api.versions("plain")) == (2, 2, [2])
        for _ in range(2):
            assert ok(api.rollout("plain", "rollback", version=2)).json()["live"] == 1
        ok(api.load("plain"))
        assert (api.infer("plain"), api.infer("cached"), api.versions("plain")) == (1, 1, [1])
        ok(api.rollout("plain", "clear"))
        assert api.infer("plain") == 2
    assert not (folder / "rollout.json").exists()


def test_a_share_holds_for_ensemble_steps_too(api, models, start):
    start("shared")
    ok(api.rollout("shared", "stage", version=2, share=0.25))
    write_model(models, "user", chain("shared") + "response_cache { enable: true }", {})
    ok(api.load("user"))
    for name in ("shared", "user"):
        # More than five standard deviations either side.
        assert 35 < collections.Counter(api.infer(name) for _ in range(300))[2] < 115
    assert {api.infer("shared", version=1) for _ in range(30)} == {1}
    assert ok(api.rollout("shared", "rollback")).json()["versions"] == [1]
    assert {api.infer("user") for _ in range(30)} == {1}


def test_a_sequence_stays_on_one_version_while_the_share_changes(api, start):
    config = (
        PYTHON
        + "sequence_batching { max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: 32 } }"
    )
    start("stateful", script("1"), script("2"), config)
    assert "cannot be mirrored" in error(api.rollout("stateful", "stage", version=2, mirror=1))
    ok(api.rollout("stateful", "stage", version=2, share=0.5))
    homes = {number: api.infer("stateful", sequence_id=number, sequence_start=True) for number in range(1, 17)}
    assert set(homes.values()) == {1, 2}
    ok(api.rollout("stateful", "stage", version=2, share=0.01))
    assert {number: api.infer("stateful", sequence_id=number) for number in homes} == homes
    ok(api.rollout("stateful", "promote"))
    assert {number: api.infer("stateful", sequence_id=number, sequence_end=True) for number in homes} == homes


def test_a_mirror_never_reaches_or_delays_the_client(api, models, start, tmp_path):
    record = f"wait_for('{tmp_path}/go'); pathlib.Path('{tmp_path}/got').open('a').write(f'{{x.item():g}} '); assert x"
    start("mirrored", script("1"), script("2", before=record), PYTHON)
    ok(api.rollout("mirrored", "stage", version=2, mirror=1))
    write_model(models, "front", chain("mirrored"), {})
    ok(api.load("front"))
    api.infer("mirrored", 99, version=1)
    assert {api.infer("front" if x % 2 else "mirrored", x) for x in range(70)} == {1}
    (tmp_path / "go").touch()
    wait_until(lambda: api.successes("mirrored", 2) == 63)
    assert (tmp_path / "got").read_text().split() == list(map(str, range(64)))
    assert api.rollout("mirrored").json()["mirrored"] == {"sent": 64, "failed": 1, "skipped": 6}
    ok(api.rollout("mirrored", "stage", version=2))
    api.infer("mirrored")
    assert api.rollout("mirrored").json()["mirrored"]["sent"] == 64


@pytest.mark.parametrize(
    ("action", "body", "sentence"),
    [
        ("stage", {"version": 1}, "version 1 is live, so it cannot be staged"),
        ("stage", {"version": 9}, "has no version 9, only 1, 2, 3"),
        ("stage", {"version": -1}, "takes a version's number"),
        ("stage", {"version": 2, "share": 5}, "from 0 to 1, such as 0.05 for 5%"),
        ("stage", {"version": 2, "shaer": 0.5}, "unknown field `shaer`"),
        ("stage", {"version": 2, "share": 0.5}, "its input 'x' has another type or shape"),
        ("stage", {"version": 3, "persist": True}, "3/model.onnx"),
        ("promote", {"version": 3, "persist": True}, "3/model.onnx"),
        ("promote", {}, "no version is staged"),
        ("rollback", {}, "replaced no other"),
    ],
)
def test_a_refused_call_changes_nothing(api, models, start, action, body, sentence):
    if not (folder := models / "refusing").exists():
        start("refusing", second=onnx_models.identity("INT32", [None, 1]))
        write_model(models, "refusing", None, {"3/model.onnx": "junk"})
    assert sentence in error(api.rollout("refusing", action, **body))
    assert api.index("refusing") == [{"name": "refusing", "version": "1", "state": "READY"}]
    assert api.rollout("refusing").json()["kept"] == "none" and not (folder / "rollout.json").exists()
    assert "is not found" in error(api.rollout("nothing", "promote"), 404)


def test_a_choice_in_the_repository_holds_for_replicas_and_restarts(tmp_path):
    folder = write_adder(tmp_path, "ranker", 1)
    write_model(tmp_path, "user", chain("ranker"), {})
    flags = ["--model-control-mode=poll", "--repository-poll-secs=0.2"]
    with (
        serve(tmp_path, *flags) as api,
        serve(tmp_path, *flags, "--frontends=2") as replica,
        replica.traffic("user") as seen,
    ):
        assert ok(api.rollout("ranker", "promote", version=1, persist=True)).json()["kept"] == "repository"
        write_model(tmp_path, "ranker", None, {"2/model.onnx": adder(2), "3/model.onnx": "junk"})
        ok(api.rollout("ranker", "stage", version=2))
        wait_until(lambda: replica.versions("ranker") == [1, 2])
        assert set(seen) == {("user", 1)}
        ok(replica.rollout("ranker", "promote"))
        wait_until(lambda: api.answers("user", 2))
        assert ok(api.rollout("ranker", "rollback", persist=False)).json()["kept"] == "memory"
        assert (api.infer("user"), replica.infer("user")) == (1, 2)
        assert api.server.log.count("\"loaded 'ranker' version 2") == 1
    kept = json.loads((folder / "rollout.json").read_text())
    assert kept == {"format": 1, "live": 2, "previous": 1, "staged": None, "share": 0, "mirror": 0}

    (folder / "rollout.json").write_text(json.dumps(kept | {"staged": 3, "share": 0.9}))
    with serve(tmp_path) as restarted:
        assert {restarted.infer("user") for _ in range(20)} == {2}
        assert "3/model.onnx" in restarted.reason("ranker") and restarted.ready()
        assert "needs --model-control-mode" in error(restarted.rollout("ranker", "rollback"), 503)


@pytest.mark.parametrize(
    "moves",
    [
        [("promote", {"version": 1})],
        [
            ("promote", {"version": 1, "persist": False}),
            ("promote", {"version": 2, "persist": False}),
            ("rollback", {}),
        ],
        [("promote", {"version": 1, "persist": False}), ("stage", {"version": 2})],
    ],
    ids=["promote", "rollback", "stage"],
)
def test_a_restart_does_not_make_a_version_live_that_was_kept_from_it(api, models, moves):
    folder = write_adder(models, name := f"restarted-{moves[-1][0]}", 1, 2)
    ok(api.load(name))
    for action, body in moves:
        ok(api.rollout(name, action, **body))
    with serve(folder) as restarted:
        assert restarted.infer(name) == 1


def test_where_a_choice_cannot_be_kept_the_call_says_what_to_send(tmp_path):
    (tmp_path / "alone.onnx").write_bytes(adder(1))
    flags = ("--model-control-mode=explicit", "--load-model=alone", "--allow-model-upload=true")
    with serve(tmp_path / "alone.onnx", *flags) as api:
        ok(api.load("sent", config="{}", **{"file:1/model.onnx": base64.b64encode(adder(1)).decode()}))
        for name, cause in (("alone", "is a bare model file"), ("sent", "an uploaded model has no folder")):
            message = error(api.rollout(name, "promote", version=1), 501)
            assert cause in message and 'send "persist": false' in message
            assert ok(api.rollout(name, "promote", version=1, persist=False)).json()["kept"] == "memory"


def test_the_example_script_promotes_a_good_version_and_withdraws_a_bad_one(api, models):
    def run(*arguments):
        limits = ["--requests=10", "--max-slowdown=1e6", f"--server=http://{api.server.http}", "--shares", "0.5"]
        return subprocess.run(
            [sys.executable, SCRIPT, *arguments, *limits], capture_output=True, text=True, timeout=200
        )

    write_model(models, "released", PYTHON, {"1/model.py": script("1")})
    ok(api.load("released"))
    assert run("hold", "released").returncode == 0
    write_model(models, "released", None, {"2/model.py": script("2"), "3/model.py": script("1 / 0")})
    with api.traffic("released") as seen:
        for _ in range(2):
            assert (result := run("release", "released", "2")).returncode == 0, result
        result = run("release", "released", "3")
        assert result.returncode == 1 and "too many of its requests failed" in result.stderr
    assert set(seen) == {("released", 1), ("released", 2)}
    assert api.versions("released") == [2]
    result = run("release", "released", "4")
    assert result.returncode == 2 and "has no version 4" in result.stderr
