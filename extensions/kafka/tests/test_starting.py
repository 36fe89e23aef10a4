"""The flags and the properties file, with a server in this process."""

import json
import logging

import pytest
from support.kafka import PROPERTIES, first_value, v2, write_same
from support.triton import wait_until

import despina
from despina.cli import main

SECRET = "hunter2-0f9c"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_same(tmp_path_factory.mktemp("models"))


@pytest.fixture
def server(broker, repository, tmp_path):
    def server(properties="", **options):
        (file := tmp_path / "kafka.properties").write_text(f"bootstrap.servers={broker.address}\n{properties}")
        return despina.Server(repository, **{"kafka_config": file, **options})

    return server


@pytest.mark.parametrize(
    ("properties", "options", "words"),
    [
        ("", {"kafka_topic_input": "^.*"}, "is no Kafka topic"),
        ("", {"kafka_topic_input": "a", "kafka_topic_output": "a"}, "must all differ"),
        ("", {"kafka_model": "sane"}, "which no repository has; did you mean 'same'"),
        ("", {"kafka_config": "absent.properties"}, "cannot read absent.properties"),
        ("bootstrap.servers=\n", {}, "has no bootstrap.servers"),
        (f"sasl.password\n{SECRET}\n", {}, "kafka.properties:2: expected"),
        ("# A comment.\nacks=1\n", {}, "kafka.properties:3: remove 'acks'"),
        ("colour=red\n", {}, 'No such configuration property: "colour"'),
        (f"sasl.password={SECRET}\nsecurity.protocol={SECRET}\n", {}, r'Invalid value "\[hidden\]"'),
        ("security.protocol=SSL\nssl.ca.location=absent.pem\n", {}, "ssl.ca.location failed"),
    ],
)
def test_a_mistake_stops_the_start_and_shows_no_secret(server, properties, options, words):
    with pytest.raises(despina.Error, match=words) as raised:
        server(properties, **options).start()
    assert SECRET not in str(raised.value)


def test_a_failing_login_is_logged_without_its_password(server, caplog):
    caplog.set_level(logging.DEBUG, "despina.kafka")
    login = f"security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.username=me-7\nsasl.password={SECRET}\n"
    with server(login + "debug=all\n"):
        wait_until(lambda: "SASL Handshake not supported by broker" in caplog.text)
    assert SECRET not in caplog.text


def test_answers_keep_a_keys_partition_and_the_order_of_messages_that_have_none(server, broker):
    for topic in ("first", "second", "answers"):
        broker.create(topic, 4)
    options = {"kafka_model": "same", "kafka_format": "v2", "kafka_group": "own", "kafka_topic_output": "answers"}
    broker.send("first", [{"key": f"key {n}", "value": v2("", n)["value"]} for n in range(40)])
    broker.send("second", [{"value": v2("", n)["value"], "partition": 3} for n in range(40, 80)])
    with server(PROPERTIES, kafka_topic_input=["first", "second"], **options):
        wait_until(lambda: sum(broker.ends("answers")) == 80)
    assert broker.committed("own", "second") == [0, 0, 0, 40]
    answers = broker.read("answers")
    keyed = {(answer.key(), answer.partition()) for answer in answers if first_value(answer) < 40}
    assert keyed == {(message.key(), message.partition()) for message in broker.read("first")}
    unkeyed = [(first_value(answer), answer.partition()) for answer in answers if first_value(answer) >= 40]
    assert unkeyed == [(n, 3) for n in range(40, 80)]


def test_check_takes_the_flags_and_starts_no_consumer(broker, repository, capsys, monkeypatch):
    sessions = []
    monkeypatch.setattr("despina_kafka.service.Session", lambda *parts: sessions.append(parts))
    assert main(["check", str(repository), "--json", f"--kafka-servers={broker.address}"]) == 0
    assert json.loads(capsys.readouterr().out)["version"] == 1
    assert sessions == []
