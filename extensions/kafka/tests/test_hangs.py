"""A message that hangs its model is given up, and one that only waits in a long queue is not."""

from support.kafka import Topics, first_value, v2
from support.watched import write_echo

from despina.plugins.gateway import Request
from despina_kafka.watchdog import Watchdog


def test_a_message_that_hangs_its_model_becomes_a_dead_letter(broker, tmp_path):
    write_echo(tmp_path / "models")
    topics = Topics(broker, "hanging", tmp_path)
    flags = "--kafka-timeout-secs=2", "--hang-timeout-secs=0.5"
    with topics.server(tmp_path / "models", *flags):
        topics.send([v2("echo", n, **({"gate": str(tmp_path / "shut")} if n == 2 else {})) for n in range(6)])
        answers, dead = topics.finish()
    assert ([first_value(answer) for answer in answers], [letter.key() for letter in dead]) == ([0, 1, 3, 4, 5], [b"2"])


def test_only_a_request_that_never_ends_runs_out_of_time():
    watchdog, queue, hung = Watchdog(10), [Request("slow", "", {}) for _ in range(20)], Request("other", "", {})
    for step in range(20):
        assert watchdog.overdue(queue[step:], 9 * step) == []
    # The model's other instance goes on answering.
    late = [hung in watchdog.overdue([hung, Request("other", "", {})], now) for now in (200, 201, 210, 211)]
    assert late == [False, False, False, True]
