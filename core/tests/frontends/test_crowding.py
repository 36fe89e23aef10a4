"""Which connection makes room at the limit."""

import pytest

from despina.frontends.net.crowding import Evictor, connections_within
from despina.frontends.net.port import Activity, Connections, PortConnection


class Client(PortConnection):
    """It is its own transport."""

    def __init__(self, connections, address, activity):
        super().__init__(connections)
        self.address, self.doing = address, activity
        self.connection_made(self)

    def get_extra_info(self, name):
        return self.address, 1

    def activity(self):
        return self.doing

    def abort(self):
        self.connection_lost(None)


def first_to_go(*described):
    """The position of the one that is evicted, among pairs of an address and an activity."""
    connections = Connections()
    clients = [Client(connections, *each) for each in described]
    Evictor(connections).evict("no room")
    return next((index for index, client in enumerate(clients) if client not in connections), None)


def test_the_longest_idle_connection_of_the_client_with_the_most_goes():
    assert first_to_go(("light", Activity(0)), *(("heavy", Activity(since)) for since in (3, 1, 2))) == 2


def test_a_crowd_that_has_sent_nothing_goes_before_a_connection_in_use_from_the_same_address():
    assert first_to_go(("a", Activity(0)), *(("a", Activity(since, is_unused=True)) for since in (1, 2, 3))) == 1


def test_a_model_that_keeps_most_connections_busy_loses_its_newest():
    busy = [("a", Activity(since, "slow")) for since in range(20)]
    assert first_to_go(*busy, ("a", Activity(-1)), ("a", Activity(30, "light"))) == 19
    assert first_to_go(*busy[:3]) is None


@pytest.mark.parametrize(("files", "connections"), [(256, 128), (1024, 512), (20_000, 17_952)])
def test_descriptors_are_kept_for_other_uses(files, connections):
    assert connections_within(files) == connections
