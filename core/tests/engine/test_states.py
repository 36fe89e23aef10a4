import itertools

import pytest

from despina.engine.models.selection import VersionSelection
from despina.engine.models.states import TRANSITIONS, Event, IllegalTransitionError, ModelRecord, State

# The diagram in states.py, written out again so that a change to the table must be made twice.
LEGAL = {
    "LOADING BUILT": "WARM",
    "LOADING ABANDON": "CLOSED",
    "WARM PUBLISH": "SERVING",
    "WARM ABANDON": "CLOSED",
    "SERVING RETIRE": "DRAINING",
    "DRAINING DRAINED": "CLOSING",
    "CLOSING RELEASED": "CLOSED",
}


def warm(record, number):
    version = record.begin_loading(number)
    version.model = object()
    record.apply(version, Event.BUILT)
    return version


def publish(record, *versions):
    numbers = [version.number for version in versions]
    return record.publish(versions, VersionSelection(numbers, max(numbers)), "replaced")


def close(record, version):
    record.apply(version, Event.DRAINED)
    record.apply(version, Event.RELEASED)


def rows(record):
    return {number: (health.state.name, health.reason) for number, health in record.not_serving().items()}


@pytest.mark.parametrize(("state", "event"), list(itertools.product(State, Event)), ids=lambda each: each.name)
def test_every_event_in_every_state(state, event):
    record = ModelRecord("m", "m")
    version = record.begin_loading(3)
    version.state = state
    if (expected := LEGAL.get(f"{state.name} {event.name}")) is None:
        assert (state, event) not in TRANSITIONS
        with pytest.raises(IllegalTransitionError, match=f"'m' version 3: {event.name} in {state.name}"):
            record.apply(version, event)
        assert (version.state, record.versions) == (state, [version])
    else:
        record.apply(version, event)
        assert version.state.name == expected
        assert record.versions == ([] if expected == "CLOSED" else [version])


def test_publishing_keeps_what_is_listed_and_retires_the_rest():
    record = ModelRecord("m", "m")
    kept, dropped, replaced = warm(record, 1), warm(record, 2), warm(record, 3)
    assert publish(record, kept, dropped, replaced) == []
    new = warm(record, 3)
    assert publish(record, kept, new) == [dropped, replaced]
    assert (record.serving, record.live) == ({1: kept.model, 3: new.model}, 3)
    assert rows(record) == {2: ("UNLOADING", "")}
    close(record, dropped)
    close(record, replaced)
    assert rows(record) == {2: ("UNAVAILABLE", "replaced")}


def test_an_abandoned_version_has_a_row_only_if_nothing_serves():
    record = ModelRecord("m", "m")
    version = record.begin_loading(1)
    assert record.begin_loading(1) is version
    assert rows(record) == {1: ("LOADING", "")}
    record.abandon([version], "no weights")
    assert rows(record) == {1: ("UNAVAILABLE", "no weights")}
    publish(record, warm(record, 1))
    record.abandon([warm(record, 2)], "no weights")
    assert rows(record) == {}


def test_a_record_remembers_only_the_last_hundred_closed_versions():
    record = ModelRecord("m", "m")
    for number in range(151):
        for retired in publish(record, warm(record, number)):
            close(record, retired)
    assert sorted(rows(record)) == list(range(50, 150))
