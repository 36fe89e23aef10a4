"""Repositories in buckets. Every store is on loopback, and every test has explicit credentials."""

import concurrent.futures
import json
import os
import random
import socket
import ssl

import numpy as np
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from support.control import PYTHON, adder, chain, error, ok, script, serve
from support.object_stores import KEY, SECRET, Minio, StandIn
from support.triton import wait_until

import despina
from despina.builtin.cloud_storage import downloads
from despina.builtin.cloud_storage.bucket import Bucket
from despina.builtin.cloud_storage.location import Location
from despina.builtin.cloud_storage.remote import RemoteRepository

X = {"x": np.zeros((1, 1), np.float32)}


@pytest.fixture(autouse=True)
def sealed(monkeypatch, tmp_path):
    """No account of the machine's is used, and whatever is not for loopback meets a closed port."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "TRITON_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        values = dict.fromkeys(("ALL_PROXY", "AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"), nowhere)
        values |= {"NO_PROXY": "127.0.0.1", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
        values |= {"HOME": str(tmp_path), "DESPINA_CACHE": str(tmp_path / "cache")}
        for name, value in (values | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}).items():
            monkeypatch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    minio = Minio(tmp_path_factory.mktemp("minio"))
    try:
        minio.start()
        yield minio
    finally:
        minio.stop()


@pytest.fixture
def store(minio, tmp_path):
    return minio.store(f"models/{tmp_path.name}")


@pytest.fixture
def url(minio, tmp_path):
    return f"s3://{minio.address}/bucket/models/{tmp_path.name}"


@pytest.fixture
def fetched(monkeypatch):
    """The key of each part that this process downloads."""
    keys, read = [], Bucket.read
    monkeypatch.setattr(Bucket, "read", lambda self, blob, *span: keys.append(blob.key) or read(self, blob, *span))
    return keys


def answer(url, model="ranker", **options):
    with despina.Server(url, **options) as server:
        return server.infer(model, X)["y"].item()


def test_polling_a_bucket_through_an_outage(minio, store, url, tmp_path):
    store.put("ranker/1/model.onnx", adder(1))
    store.put("code/config.pbtxt", PYTHON.encode())
    store.put("code/1/model.py", script("x + int(pathlib.Path(__file__).with_name('a b%2F#é').read_text())").encode())
    store.put("code/1/a b%2F#é", b"10")
    store.put("both/config.pbtxt", chain("ranker", "code").encode())
    with serve(url, "--model-control-mode=poll", "--repository-poll-secs=0.2") as api, api.traffic("both") as seen:
        assert api.infer("both") == 11
        store.put("ranker/2/model.onnx", b"junk")
        wait_until(lambda: f"{url}/ranker/2/model.onnx" in api.reason("ranker"))
        store.put("ranker/2/model.onnx", adder(2))
        wait_until(lambda: ("both", 12) in seen)
        minio.stop()
        try:
            api.server.wait_for_log("its loaded models go on serving")
            assert api.loaded() == {"ranker", "code", "both"} and api.ready() and api.infer("both") == 12
        finally:
            minio.start()
        store.delete("ranker/2/model.onnx")
        wait_until(lambda: api.answers("both", 11))
        # Unlike glob, this passes over a folder that is being removed.
        wait_until(lambda: sum("model.onnx" in files for _, _, files in os.walk(tmp_path / "cache")) == 1)
        assert SECRET not in api.server.log and api.server.log.count("loaded 'code'") == 1
    assert not list(tmp_path.glob("cache/**/work/*"))


def test_a_rollout_is_kept_in_the_bucket(store, url):
    store.put("ranker/1/model.onnx", adder(1))
    with serve(url, "--model-control-mode=explicit") as api:
        assert "did you mean 'ranker'" in error(api.load("ranke"))
        ok(api.load("ranker"))
        store.put("ranker/2/model.onnx", adder(2))
        ok(api.rollout("ranker", "stage", version=2, persist=True))
        assert api.infer("ranker", version=2) == 2
        assert answer(url) == 1
        ok(api.rollout("ranker", "clear"))
        assert [meta["path"] for meta in store.list().collect()] == ["ranker/1/model.onnx", "ranker/2/model.onnx"]


def test_only_what_serves_is_downloaded_and_only_once(store, url, fetched, tmp_path):
    for key, amount in (("ranker/1", 1), ("ranker/2", 2), ("ranker-b/1", 3)):
        store.put(f"{key}/model.onnx", adder(amount))
    assert [answer(url, load_on_demand=True) for _ in range(2)] == [2, 2]
    assert fetched == ["ranker/2/model.onnx"]
    [cached] = tmp_path.glob("cache/**/files/*")
    cached.write_bytes(adder(7))
    assert answer(url, load_on_demand=True) == 2
    store.put("ranker/2/model.onnx", adder(5))
    assert answer(url, load_on_demand=True) == 5
    assert len(list(tmp_path.glob("cache/**/files/*"))) == 1


def test_a_listing_goes_past_its_first_page(store, url):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: store.put(f"many/1/{number}", b""), range(1005)))
    store.put("ranker/1/model.onnx", adder(1))
    assert answer(url, model_control_mode="explicit", load_model="ranker") == 1


def test_a_file_comes_in_parts_and_whole_or_not_at_all(store, url, fetched, monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "PART", 100_000)
    store.put("big/1/weights", random.Random(0).randbytes(950_001))
    repository = RemoteRepository(url)
    try:
        [stale] = repository.models()
        store.put("big/1/weights", content := random.Random(1).randbytes(950_001))
        with pytest.raises(despina.Error, match="big/1/weights: it changed while it was being downloaded"):
            stale.fetch(stale.open(), [1])
        assert not [path for path in tmp_path.glob("cache/**/*") if path.is_file() and path.name != "lock"]
        fetched.clear()
        [fresh] = repository.find("big")
        fresh.fetch(source := fresh.open(), [1])
        assert (source.folder / "1/weights").read_bytes() == content and len(fetched) == 10
    finally:
        repository.close()


def test_what_a_killed_server_left_is_removed_and_a_live_ones_is_not(store, url, tmp_path):
    store.put("ranker/1/model.onnx", adder(1))
    with despina.Server(url):
        [live] = tmp_path.glob("cache/**/work/*")
        (live.parent / "dead/ranker").mkdir(parents=True)
        assert answer(url) == 1
        assert list(live.parent.iterdir()) == [live]


@pytest.mark.parametrize("way", ["credential file", "profile", "endpoint variable"])
def test_each_way_to_name_an_account(minio, store, url, monkeypatch, tmp_path, way):
    store.put("ranker/1/model.onnx", adder(1))
    if way == "credential file":
        wrong, right = {"key_id": "other", "secret_key": "other"}, {"key_id": KEY, "secret_key": SECRET, "profile": ""}
        (tmp_path / "keys.json").write_text(json.dumps({"s3": {"": wrong, url[:-3]: right, f"{url}/x": wrong}}))
        monkeypatch.setenv("TRITON_CLOUD_CREDENTIAL_PATH", str(tmp_path / "keys.json"))
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "other")
        monkeypatch.setenv("AWS_SESSION_TOKEN", "other")
    elif way == "profile":
        (tmp_path / ".aws").mkdir()
        (tmp_path / ".aws/credentials").write_text(f"[ml]\naws_access_key_id={KEY}\naws_secret_access_key = {SECRET}")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.setenv("AWS_PROFILE", "ml")
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{minio.address}")
        url = url.replace(f"{minio.address}/", "")
    monkeypatch.setenv("TRITON_AWS_MOUNT_DIRECTORY", str(tmp_path / "mount"))
    assert answer(url) == 1
    assert list(tmp_path.glob("mount/**/files/*"))


def test_a_bucket_that_cannot_be_read_gets_one_line(minio, url, monkeypatch):
    def refusal(url):
        with pytest.raises(despina.Error) as caught:
            despina.Server(url).start()
        assert "\n" not in caught.value.message and "hunter2" not in caught.value.message
        return caught.value.message

    assert refusal(url.replace("/bucket/", "/absent/")).endswith("does not exist (NoSuchBucket)")
    assert "Connection refused" in refusal(url.replace(minio.address, os.environ["ALL_PROXY"]))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    assert refusal(url).endswith("(SignatureDoesNotMatch)")


def test_a_store_that_is_busy_for_a_while_is_asked_again():
    with StandIn({"models/ranker/1/model.onnx": adder(4)}) as stand_in:
        stand_in.refusals = 7  # No pause is over two seconds, so these end well within the time allowed.
        assert answer(f"s3://{stand_in.url}/bucket/models") == 4
        assert stand_in.refusals == 0


@pytest.mark.parametrize("scheme", ["gs", "as"])
def test_google_and_azure(scheme, monkeypatch, tmp_path):
    objects = {"models/": b"", "models/ranker/": b"", "models/ranker/1/": b"", "models/ranker/1/model.onnx": adder(4)}
    objects |= {"models/whole/1/": b"", "models/whole/config.pbtxt": chain("ranker").encode(), "models/README": b"x"}
    with StandIn(objects) as stand_in:
        if scheme == "gs":
            form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            key = rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()
            account = {"type": "service_account", "private_key": key, "private_key_id": "1", "client_email": "a@b"}
            (tmp_path / "key.json").write_text(json.dumps(account))
            monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
            monkeypatch.setenv("GOOGLE_BASE_URL", stand_in.url)
        else:
            monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "account")
            monkeypatch.setenv("AZURE_STORAGE_KEY", "c2VjcmV0")
            monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", stand_in.url)
            monkeypatch.setenv("AZURE_STORAGE_TOKEN", "for-another-program")
        url = "gs://bucket/models" if scheme == "gs" else "as://account/container/models"
        assert answer(url, "whole") == 4
        assert all(each.startswith(("Bearer ey", "SharedKey account:")) for each in stand_in.authorizations)

        objects["models/ranker/1/../../../../../../escaped"] = b"x"
        with pytest.raises(despina.Error, match="escaped"):
            answer(url)
        assert not list(tmp_path.parent.rglob("escaped"))


def test_keys_and_prefixes_may_hold_what_a_url_must_escape(minio, tmp_path):
    prefix, names = f"{tmp_path.name}/é a%20+#[1]", ["a b", "50%", "%41", "a+b", "a#b", "a?b", "[é]~*"]
    for name in names:
        minio.store(prefix).put(f"ranker/1/{name}", name.encode())
    repository = RemoteRepository(f"s3://{minio.address}/bucket/{prefix}")
    try:
        [model] = repository.models()
        model.fetch(source := model.open(), [1])
        assert {file.name: file.read_text() for file in (source.folder / "1").iterdir()} == {n: n for n in names}
    finally:
        repository.close()


def test_an_s3_service_may_have_its_own_authority_and_no_bulk_delete(monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with StandIn({"models/ranker/note": b"x"}, context) as stand_in:
        bucket = Bucket(Location.parse(f"s3://{stand_in.url}/bucket/models"))
        with pytest.raises(despina.Error, match=r"(?i)certificate"):
            bucket.list()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "authority.pem"))
        assert [blob.key for blob in bucket.list()] == ["ranker/note"]
        bucket.write("ranker/note", None)
        assert stand_in.objects == {}
