"""Where the dynamic batcher cuts its queue."""

import pytest
from support.fake_clock import MS, config, request

from despina.scheduling.dynamic import DynamicBatcher

NONE, RUNNING, EXPIRED = 0, 10 * MS, 1 * MS
NOW = 5 * MS


def batcher(preferred, delay):
    batching = {"preferred_batch_size": preferred, "max_queue_delay_microseconds": delay // 1000}
    return DynamicBatcher(config(max_batch_size=8, dynamic_batching=batching))


@pytest.mark.parametrize(
    ("preferred", "delay", "rows", "shapes", "sent", "reason"),
    [
        ([], NONE, [1, 1, 1], "AAA", 3, "idle"),
        ([], NONE, [1] * 9, "A" * 9, 8, "full"),
        ([], RUNNING, [1] * 8, "A" * 8, 8, "full"),
        ([], RUNNING, [5, 4], "AA", 1, "full"),
        ([], EXPIRED, [1, 1], "AA", 2, "delay"),
        ([4], NONE, [1] * 6, "A" * 6, 4, "preferred"),
        ([4], EXPIRED, [1] * 6, "A" * 6, 6, "delay"),
        ([2, 4], RUNNING, [1, 1, 1], "AAA", 2, "preferred"),
        ([4], RUNNING, [3, 3], "AA", 1, "preferred"),
        ([4], RUNNING, [6], "A", 1, "preferred"),
        ([4], RUNNING, [1, 1, 1], "AAA", 0, None),
        ([4], RUNNING, [1, 1, 1], "ABA", 1, "shape"),
        ([], RUNNING, [1, 8], "AB", 1, "shape"),
    ],
)
def test_the_decision_table(preferred, delay, rows, shapes, sent, reason):
    scheduler = batcher(preferred, delay)
    queue = [request(rows=count, key=shape) for count, shape in zip(rows, shapes, strict=True)]
    for each in queue:
        scheduler.append(each, 0)
    assert scheduler.next_batch(0, NOW) == queue[:sent]
    assert list(scheduler.cuts) == [reason] * bool(sent)
    assert len(scheduler) == len(queue) - sent


def test_the_delay_runs_from_the_oldest_arrival():
    scheduler = batcher([], RUNNING)
    for now in (0, 4 * MS, 9 * MS):
        scheduler.append(request(now), now)
        assert not scheduler.next_batch(0, now)
        assert scheduler.wake_at() == RUNNING
    assert not scheduler.next_batch(0, RUNNING - 1)
    assert len(scheduler.next_batch(0, RUNNING)) == 3
    assert scheduler.wake_at() is None


def test_a_model_that_is_going_away_stops_waiting():
    scheduler = batcher([], RUNNING)
    scheduler.append(request(), 0)
    scheduler.stop_delaying()
    assert len(scheduler.next_batch(0, 0)) == 1
