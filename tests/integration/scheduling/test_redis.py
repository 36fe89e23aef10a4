"""The response cache in a real Redis. A recorder's report holds the time of its run, so an equal report is a hit."""

import asyncio
import signal

import pytest
from support.redis_server import PASSWORD, Redis
from support.traffic import RECORDER, ensemble, python_model, serve
from support.triton import wait_until

from despina import Server
from despina.base.errors import InvalidArgument

CACHED = "response_cache { enable: true }"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as store:
        yield store


def replica(store, folder, code=RECORDER, password=PASSWORD):
    models = {
        "cached": python_model(f"max_batch_size: 1 {CACHED}", code),
        "member": python_model("max_batch_size: 1", code),
        "chain": ensemble("member", CACHED),
    }
    settings = ("host=127.0.0.1", f"port={store.port}", "socket_timeout=1000")
    flags = [f"--cache-config=redis,{setting}" for setting in settings]
    return serve("despina", folder, models, "--hosting=thread", *flags, env={"TRITONCACHE_REDIS_PASSWORD": password})


@pytest.fixture(scope="module")
def traffic(store, tmp_path_factory):
    with replica(store, tmp_path_factory.mktemp("replica")) as traffic:
        yield traffic


def cached_answer(traffic, model, x):
    """Ask until the answer is a hit: it is stored after it has been sent."""
    answers = [traffic.ask(model, x)]
    wait_until(lambda: answers.append(traffic.ask(model, x)) or answers[-1] in answers[:-1])
    assert all(answer["X"] == [x] for answer in answers)
    return answers[-1]


@pytest.mark.parametrize("same_files", [True, False])
def test_replicas_share_answers_only_if_their_files_are_the_same(store, traffic, tmp_path, same_files):
    x = traffic.fresh()
    first = {model: cached_answer(traffic, model, x) for model in ("cached", "chain")}
    with replica(store, tmp_path, RECORDER if same_files else RECORDER.replace("0.005", "0.006")) as second:
        for model, answer in first.items():
            assert (second.ask(model, x)["started"] <= answer["started"]) == same_files


def test_a_dead_redis_costs_hits_and_no_request_until_it_is_back(store, traffic):
    cached_answer(traffic, "cached", x := traffic.fresh())
    store.stop()
    try:
        assert len({traffic.ask("cached", x)["started"] for _ in range(20)}) == 20
        assert "the Redis cache is not answering" in traffic.server.log
    finally:
        store.start()
    cached_answer(traffic, "cached", x)


def test_a_frozen_redis_costs_no_request(store, traffic):
    answer = cached_answer(traffic, "cached", x := traffic.fresh())
    store.process.send_signal(signal.SIGSTOP)
    try:
        assert all(traffic.ask("cached", x)["started"] > answer["started"] for _ in range(20))
    finally:
        store.process.send_signal(signal.SIGCONT)
    cached_answer(traffic, "cached", traffic.fresh())


def test_a_full_redis_still_gives_what_it_holds(store, traffic):
    cached_answer(traffic, "cached", x := traffic.fresh())
    store.client.config_set("maxmemory", 1)
    try:
        answer = traffic.ask("cached", x)
        traffic.ask("cached", traffic.fresh())
        traffic.server.wait_for_log("the Redis cache refuses SET")
        assert traffic.ask("cached", x) == answer
    finally:
        store.client.config_set("maxmemory", 0)


def test_a_damaged_entry_is_a_miss_and_is_replaced(store, traffic):
    answer = cached_answer(traffic, "cached", x := traffic.fresh())
    for key in store.client.scan_iter("despina:1:*"):
        store.client.set(key, store.client.get(key)[:-9])
    assert cached_answer(traffic, "cached", x)["started"] > answer["started"]


def test_a_wrong_password_is_logged_without_it_and_requests_go_on(store, tmp_path):
    with replica(store, tmp_path, password="mistaken") as traffic:
        assert traffic.ask("cached", 1)["X"] == [1]
        traffic.server.wait_for_log("invalid username-password pair")
        assert "mistaken" not in traffic.server.log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["locl,size=1"], "did you mean 'local'"),
        (["local,size=1GB"], "size is '1GB' but must be a whole number"),
        (["redis,port=1"], "needs a host"),
        (["redis,host=127.0.0.1", "redis,port=70000"], "from 1 to 65535"),
        (["redis,hots=127.0.0.1"], "did you mean 'host'"),
        (["local,size=1", "redis,host=127.0.0.1"], "choose one"),
    ],
)
def test_a_wrong_setting_is_explained(settings, message):
    async def start():
        Server("models", cache_config=settings).start()

    with pytest.raises(InvalidArgument, match=message):
        asyncio.run(start())
