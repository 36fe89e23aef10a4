"""Servers that come and go, and a broker that refuses their answers."""

import signal

import pytest
from confluent_kafka import KafkaError
from support.kafka import Topics, first_value, header, metric, v2, write_same
from support.triton import wait_until
from support.watched import samples, scrape, write_echo

# The mock broker's rebalance takes a whole session timeout.
SHORT_SESSIONS = "session.timeout.ms=2000\nheartbeat.interval.ms=100\n"
NEW_PROTOCOL = "group.protocol=consumer\n"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_echo(write_same(tmp_path_factory.mktemp("models")))


def assigned(server):
    return len(samples(scrape(server), "despina_kafka_paused"))


def assert_in_order(numbers, count):
    for partition in range(4):
        assert [n for n in numbers if n % 4 == partition] == list(range(partition, count, 4))


def test_a_killed_replica_loses_nothing(broker, repository, tmp_path):
    topics, told, gate = Topics(broker, "kill", tmp_path, SHORT_SESSIONS), tmp_path / "told", tmp_path / "gate"
    held = {"tell": str(told), "gate": str(gate)}
    topics.send(v2("echo", n, **held) if n == 400 else v2("same", n, partition=n % 4) for n in range(1000))
    with topics.server(repository) as first:
        # The messages after the held one have run, and must not be committed.
        wait_until(lambda: told.exists() and topics.committed() == [100, 250, 250, 250])
        first.stop(signal.SIGKILL)
    gate.touch()
    with topics.server(repository):
        answers, dead = topics.finish()
    assert_in_order(list(dict.fromkeys(map(first_value, answers))), 1000)
    assert dead == []


def test_replicas_hand_partitions_over_and_sigterm_drains_so_that_nothing_repeats(broker, repository, tmp_path):
    topics, sent = Topics(broker, "pair", tmp_path, NEW_PROTOCOL), 0

    def keep_busy(condition):
        nonlocal sent
        if sent - topics.count() < 200:
            topics.send(v2("echo", n, partition=n % 4, sleep_ms=1) for n in range(sent, sent + 100))
            sent += 100
        return condition

    with topics.server(repository, "--kafka-max-inflight=16") as first:
        wait_until(lambda: keep_busy(assigned(first) == 4))
        with topics.server(repository, "--kafka-max-inflight=16") as second:
            wait_until(lambda: keep_busy(assigned(first) == assigned(second) == 2 and metric(second, "answers_total")))
            keep_busy(True)
            assert first.stop() == 0
            wait_until(lambda: keep_busy(assigned(second) == 4))
            answers, dead = topics.finish()
    assert_in_order(list(map(first_value, answers)), sent)
    assert dead == []


def test_an_answer_that_the_broker_refuses_is_not_committed_and_sigterm_commits_the_rest(broker, repository, tmp_path):
    told, gate = tmp_path / "told", tmp_path / "gate"
    topics = Topics(broker, "refused", tmp_path, NEW_PROTOCOL + "auto.commit.interval.ms=600000\n")

    def refuse(number, code):
        topics.send([v2("echo", number, tell=str(told), gate=str(gate))])
        wait_until(told.exists)
        broker.fail_writes(code, 1)
        gate.touch()

    with topics.server(repository, "--kafka-max-inflight=1") as server:
        refuse(0, KafkaError.TOPIC_AUTHORIZATION_FAILED)
        server.wait_for_log("cannot write to 'refused-out': Broker: Topic authorization failed")
        wait_until(lambda: topics.count() == 1)
        told.unlink()
        gate.unlink()
        refuse(1, KafkaError.MSG_SIZE_TOO_LARGE)
        wait_until(lambda: broker.ends(topics.dead) == [1])
        told.unlink()
        gate.unlink()
        topics.send([v2("echo", 2, tell=str(told), gate=str(gate)), v2("echo", 3)])
        wait_until(told.exists)
        server.process.terminate()
        server.wait_for_log("stopping on SIGTERM")
        gate.touch()
        assert server.process.wait(60) == 0
    assert [first_value(answer) for answer in topics.answers()] == [0, 2]
    assert "Message size too large" in header(broker.read(topics.dead)[0], "despina-error")
    assert topics.committed() == [3, 0, 0, 0]
