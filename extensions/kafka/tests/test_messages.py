"""One server on librdkafka's own broker: what it answers, what it gives up on, and what it waits for."""

import json

import pytest
from support.kafka import Topics, first_value, header, metric, plain, v2, write_same
from support.triton import wait_until
from support.watched import infer, post, scrape, value

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture(scope="module")
def shared_topics(broker, tmp_path_factory):
    return Topics(broker, "requests", tmp_path_factory.mktemp("kafka"), "message.max.bytes=200000\n")


@pytest.fixture(scope="module")
def server(shared_topics, repository):
    # Sent before the group exists.
    shared_topics.send([v2("same", 7)])
    loaded = [f"--load-model={name}" for name in ("same", "changing", "wide", "echo", "narrow", "sum", "touchy")]
    flags = "--model-control-mode=explicit", "--id=shop", "--kafka-model=same", "--http-max-input-size=500000"
    with shared_topics.server(repository, *loaded, *flags) as server:
        assert [first_value(answer) for answer in shared_topics.finish()[0]] == [7]
        yield server
        assert server.stop() == 0
    assert "Traceback" not in server.log


@pytest.fixture
def topics(shared_topics, server):
    shared_topics.mark()
    return shared_topics


def test_mlservers_messages_get_mlservers_answers(topics):
    named = v2("same", 2, key=False)
    named["value"] = json.dumps({"id": "own", **json.loads(named["value"])})
    versioned = v2("same", 3, binary_data_output=True)
    versioned["headers"] |= {"mlserver-version": "1", "mlserver-method": "infer", "traceparent": TRACE}
    topics.send([v2("same", 1), named, versioned, {**v2("same", 4), "key": b"\xff"}, v2("same", 5, key=False)])
    answers, dead = topics.finish()
    origin = header(answers[0], "despina-origin")
    assert dict(answers[0].headers()) == {
        **dict.fromkeys(("Ce-Id", "Ce-Requestid"), b"1"),
        **dict.fromkeys(("Ce-Modelid", "Ce-Endpoint"), b"same"),
        "Ce-Specversion": b"0.3",
        "Ce-Type": b"io.seldon.serving.inference.response",
        "Ce-Source": b"io.seldon.serving.deployment.shop",
        "Ce-Inferenceservicename": b"shop",
        "despina-origin": origin.encode(),
    }
    output = {"name": "y", "datatype": "FP32", "shape": [1, 2], "data": [1, 0.5]}
    assert json.loads(answers[0].value()) == {
        "id": "1",
        "model_name": "same",
        "model_version": "1",
        "outputs": [output],
    }
    last = f"requests/0/{int(origin.rpartition('/')[2]) + 4}"
    assert [answer.key() for answer in answers] == [b"1", b"own", b"3", b"\xff", last.encode()]
    assert [first_value(answer) for answer in answers] == [1, 2, 3, 4, 5]
    assert header(answers[2], "traceparent") == TRACE
    assert dead == []


def test_plain_records_are_answered_as_predict_answers_them(topics, server):
    bodies = [
        ("same", {"x": [1, 2]}),
        ("same", [{"x": [3, 4]}]),
        ("same", [{"x": [row, 0]} for row in range(200)]),
        ("wide", {"x": [0.25] * 20_000}),
    ]
    unnamed = {"key": "flag", "value": '{"x": [1, 2]}', "partition": 0}
    form = plain("same", b"x=[1,2]", **{"content-type": "application/x-www-form-urlencoded"})
    topics.send([*(plain(model, body, "k") for model, body in bodies), unnamed, form])
    answers, dead = topics.finish()
    expected = [post(server, f"/v2/models/{model}/predict", body).content for model, body in bodies]
    assert [answer.value() for answer in answers] == [*expected, expected[0], expected[0]]
    assert [answer.key() for answer in answers] == [b"k"] * 4 + [b"flag", None]
    assert (header(answers[3], "despina-model"), header(answers[3], "despina-version"), dead) == ("wide", "1", [])


def test_a_plain_record_follows_a_model_whose_inputs_have_changed(topics, server, repository):
    for width, rows in ((2, [[1, 2]]), (3, [[1, 2, 3]]), (-1, [[4, 5, 6], [7]])):
        write_same(repository, "changing", width)
        post(server, "/v2/repository/models/changing/load").raise_for_status()
        topics.mark()
        topics.send([plain("changing", {"x": row}) for row in rows])
        assert [json.loads(answer.value())["y"] for answer in topics.finish()[0]] == rows


def test_a_backlog_runs_in_batches_and_each_partition_keeps_its_order(topics, server):
    def batches():
        return value(scrape(server), "nv_inference_exec_count", model="same")

    before = batches()
    # A slow model's messages are overtaken in the engine.
    models = ["echo" if number % 99 == 0 else "same" for number in range(6000)]
    topics.send(v2(model, n, partition=n % 4, sleep_ms=2) for n, model in enumerate(models))
    numbers = [first_value(answer) for answer in topics.finish()[0]]
    for partition in range(4):
        assert [n for n in numbers if n % 4 == partition] == list(range(partition, 6000, 4))
    assert batches() - before < 3000
    wait_until(lambda: metric(server, "lag") == 0)


def test_a_message_that_cannot_succeed_is_a_dead_letter_and_blocks_nothing(topics, server):
    region = {"shared_memory_region": "r", "shared_memory_byte_size": 8}
    placed = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "parameters": region}]})
    good, model = v2("same", 0), {"mlserver-model": "same"}
    bad = [
        ({**good, "value": b"{"}, "INVALID_ARG", "failed to parse"),
        ({**good, "value": None}, "INVALID_ARG", "has no value"),
        ({**good, "value": placed}, "INVALID_ARG", "cannot use shared memory"),
        ({**good, "value": good["value"].replace('"x"', '"z"')}, "INVALID_ARG", "'z'"),
        ({**good, "headers": {**model, "mlserver-method": "explain"}}, "INVALID_ARG", "only 'infer'"),
        ({**good, "headers": {**model, "mlserver-version": "9"}}, "NOT_FOUND", "version 9 is not found"),
        ({**good, "headers": {"mlserver-model": b"\xff"}}, "INVALID_ARG", "not the name of a model"),
        (v2("sane", 0), "NOT_FOUND", "did you mean 'same'"),
        (plain("nothing", {"x": [1, 2]}), "NOT_FOUND", "unknown model: 'nothing'"),
        (plain("same", {"x": [1, 2, 3]}), "INVALID_ARG", "'x'"),
        (plain("same", []), "INVALID_ARG", "no rows"),
        (v2("echo", 0, fail="no such customer"), "INTERNAL", "no such customer"),
        (plain("wide", b'{"x":[%b1]}' % (b"1," * 60_000)), "INVALID_ARG", "its answer cannot be written"),
    ]
    counted = metric(server, "dead_letters_total")
    topics.send(message for n, (each, _, _) in enumerate(bad) for message in (each, v2("same", n)))
    answers, dead = topics.finish()
    assert [first_value(answer) for answer in answers] == list(range(len(bad)))
    for letter, (message, code, words) in zip(dead, bad, strict=True):
        assert header(letter, "despina-error-code") == code
        assert words in header(letter, "despina-error")
        sent = message["value"]
        assert letter.value() == (sent.encode() if isinstance(sent, str) else sent)
        assert dict(letter.headers()).keys() > message["headers"].keys()
    assert metric(server, "dead_letters_total") == counted + len(bad)


def test_a_header_that_cannot_be_read_and_a_message_too_large_to_pass_on(topics):
    topics.broker.send_header(topics.input, b"\xff")
    topics.send([plain("wide", b" " * 500_001), v2("same", 2)])
    answers, (first, second) = topics.finish()
    assert [first_value(answer) for answer in answers] == [2]
    assert "not UTF-8" in header(first, "despina-error") and first.value() == b"1"
    assert "--http-max-input-size" in header(second, "despina-error") and "left out" in header(second, "despina-error")
    assert (second.key().decode(), second.value()) == (header(second, "despina-origin"), None)


def test_only_the_message_that_kills_its_worker_is_given_up(topics):
    topics.send([v2("narrow", n, **({"exit": True} if n == 2 else {})) for n in range(6)])
    answers, dead = topics.finish()
    assert [first_value(answer) for answer in answers] == [0, 1, 3, 4, 5]
    assert [(letter.key(), header(letter, "despina-error-code")) for letter in dead] == [(b"2", "INTERNAL")]


def test_a_message_that_has_failed_still_runs_alone_after_a_refusal(topics):
    topics.send([v2("touchy", n) for n in range(3)])
    answers, dead = topics.finish()
    assert ([first_value(answer) for answer in answers], dead) == ([0, 1, 2], [])


def test_an_overloaded_model_loses_nothing(topics, server):
    def overloads():
        topics.mark()
        retries = metric(server, "retries_total")
        topics.send([v2("narrow", n, timeout=1) for n in range(200)])
        answers, dead = topics.finish()
        assert ([first_value(answer) for answer in answers], dead) == (list(range(200)), [])
        return metric(server, "retries_total") > retries

    wait_until(overloads, 120)  # An earlier overload may have lowered the model's limit.


def test_the_steps_of_a_sequence_run_in_order(topics):
    topics.send(v2("sum", n, sequence_id=5, sequence_start=n == 0, sequence_end=n == 49) for n in range(50))
    assert [first_value(answer) for answer in topics.finish()[0]] == [sum(range(n + 1)) for n in range(50)]


def test_a_model_that_is_not_loaded_yet_pauses_only_its_partition(topics, server):
    before = topics.committed()
    topics.send([v2("late", 0, partition=1), v2("same", 1, partition=1), v2("same", 2, partition=2)])
    wait_until(lambda: metric(server, "paused", partition="1") == 1)
    topics.send([v2("same", 3, partition=1), v2("same", 4, partition=2)])
    wait_until(lambda: topics.count() == 2 and metric(server, "lag", partition="1") == 3)
    server.wait_for_log("holds up its partition: Request for unknown model: 'late'")
    assert topics.committed()[1] == before[1]
    post(server, "/v2/repository/models/late/load").raise_for_status()
    answers, dead = topics.finish()
    assert ([first_value(answer) for answer in answers], dead) == ([2, 4, 0, 1, 3], [])
    wait_until(lambda: metric(server, "paused") == 0)


def test_a_model_that_falls_behind_pauses_only_its_partition(topics, server, tmp_path):
    gate = tmp_path / "gate"
    try:
        # More than the model may hold, and than the server fetches ahead.
        topics.send([v2("echo", n, gate=str(gate)) for n in range(200)] + [v2("same", n) for n in range(200, 5000)])
        wait_until(lambda: metric(server, "paused", partition="0") == 1)
        topics.send([v2("same", -1, partition=1)])
        wait_until(lambda: topics.count() == 1)
    finally:
        gate.touch()
    assert [first_value(answer) for answer in topics.finish()[0]] == list(range(-1, 5000))


def test_a_message_that_is_tried_again_holds_up_only_its_own_model(topics, server, tmp_path):
    told, first, second = tmp_path / "told", tmp_path / "first", tmp_path / "second"
    try:
        # The first fails, and then cannot run alone while the second hangs.
        retries = metric(server, "retries_total")
        topics.send([v2("echo", 0, tell=str(told), gate=str(first), fail="oh")])
        wait_until(told.exists)
        topics.send([v2("echo", 1, gate=str(second))])
        wait_until(lambda: value(scrape(server), "nv_inference_pending_request_count", model="echo") == 1)
        first.touch()
        wait_until(lambda: metric(server, "retries_total") > retries)
        topics.send([v2("same", 2, partition=1)])
        wait_until(lambda: topics.count() == 1)
    finally:
        first.touch()
        second.touch()
    answers, dead = topics.finish()
    assert ([first_value(answer) for answer in answers], [letter.key() for letter in dead]) == ([2, 1], [b"0"])


def test_an_outage_loses_nothing_and_the_ports_go_on(topics, server, broker, tmp_path):
    told, gate = tmp_path / "told", tmp_path / "gate"
    topics.send([v2("echo", 0, tell=str(told), gate=str(gate)), *(v2("same", n) for n in range(1, 100))])
    wait_until(told.exists)
    answered, succeeded = metric(server, "answers_total"), "nv_inference_request_success"
    echoes = value(scrape(server), succeeded, model="echo")
    broker.set_up(False)
    try:
        gate.touch()
        wait_until(lambda: value(scrape(server), succeeded, model="echo") > echoes)
        server.wait_for_log("brokers are down")
        infer(server, "same")
        assert metric(server, "answers_total") == answered
    finally:
        broker.set_up(True)
    assert [first_value(answer) for answer in topics.finish()[0]] == list(range(100))
