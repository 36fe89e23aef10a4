"""What users stored with a release opens whole. Each release wrote its own folder here, through write.py."""

import json
import shutil
from pathlib import Path

import pytest
from support.control import Control, ok
from support.redis_server import Redis

from despina.testing import ServerProcess

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/redis.json"))


def with_key(server, rights):
    api = Control(server)
    api.http.headers["Authorization"] = f"Bearer {rights}-key-of-a-test"
    return api


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def server(request, tmp_path_factory):
    folder = shutil.copytree(request.param, tmp_path_factory.mktemp("stored") / "copy")
    with Redis(folder) as store:
        for key, value in json.loads((folder / "redis.json").read_text()).items():
            store.client.set(key, bytes.fromhex(value))
        flags = ("--model-control-mode=explicit", "--load-model=*", f"--api-key-file={folder}/keys.txt", *store.flags)
        with ServerProcess(folder / "models", *flags) as server:
            yield server


def test_the_first_release_is_among_them():
    assert RELEASES[0].name == "0.1.0"


def test_a_rollout_goes_on_where_it_was(server):
    api = with_key(server, "both-rights")
    state = ok(api.rollout("rolled")).json()
    assert [state[field] for field in ("live", "previous", "staged", "share", "mirror")] == [2, 1, 3, 0.25, 0.5]
    assert [api.infer("rolled", 10, version) for version in (2, 3)] == [12, 13]
    for withdrawn in (3, 2):
        ok(api.rollout("rolled", "rollback", version=withdrawn))
    assert api.infer("rolled", 10) == 11


def test_an_entry_in_redis_is_a_hit(server):
    api = with_key(server, "inference")
    assert api.infer("cached", 10) == 17
    (totals,) = ok(api.http.get("models/cached/stats")).json()["model_stats"]
    assert [totals["inference_stats"][name]["count"] for name in ("cache_hit", "cache_miss")] == [1, 0]


@pytest.mark.parametrize(
    ("rights", "statuses"),
    [("inference", [200, 403]), ("administration", [403, 200]), ("both-rights", [200, 200]), ("unknown", [401, 401])],
)
def test_a_key_keeps_its_rights(server, rights, statuses):
    api = with_key(server, rights)
    assert [api.request("rolled").status_code, api.rollout("rolled").status_code] == statuses
