"""The ledger of requests and bytes, and who gives way when room is short."""

import asyncio
import random

import numpy as np
import pytest

from despina.base.control import ModelConfig
from despina.base.errors import Unavailable
from despina.base.gateway import LocalGateway
from despina.base.memory import Trimmer
from despina.base.records import Request, Response
from despina.frontends.net.access import Access
from despina.frontends.net.admission import AdmissionController
from despina.frontends.net.fairness import PAUSE_SECS, SLOW_SECS
from despina.frontends.net.shares import Claim, Holder
from despina.frontends.pace import Pace
from despina.frontends.settings import LimitSettings
from despina.protocol.plan import PLAIN

MIB = 1 << 20


class Configs(LocalGateway):
    """`fixed` answers with 1 MiB a row. The config of any other model does not say."""

    def __init__(self):
        super().__init__()
        self.handle(ModelConfig, self._config)

    def _config(self, call):
        dims = [512, 512] if call.model == "fixed" else [-1]
        return {"max_batch_size": 8, "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": dims}]}

    def submit(self, request, callback):
        raise NotImplementedError


class User(Holder):
    def __init__(self, admission, model="", connection=None, address="a", progress=None, pauses_model=False):
        self.admission, self.dropped = admission, ""
        self.facts = Claim("http", connection or self, address, model, progress, pauses_model)

    def claim(self):
        return self.facts

    def drop(self, message):
        self.dropped = message
        self.admission.release(self)


@pytest.fixture
def turn():
    """Gives the test a running loop. Calling it lets the loop take a turn, in which holders are dropped."""
    loop = asyncio.new_event_loop()

    def take_turn():
        asyncio._set_running_loop(None)
        loop.run_until_complete(asyncio.sleep(0))
        asyncio._set_running_loop(loop)

    take_turn()
    yield take_turn
    asyncio._set_running_loop(None)
    loop.close()


def ledger(requests=64, size=64 * MIB):
    limits = LimitSettings(max_pending_requests=requests, max_pending_bytes=size)
    return AdmissionController(Configs(), Access(), limits, log_access=False)


def flood(admission, count, size=0, **facts):
    """The users that get in."""
    users = (User(admission, **facts) for _ in range(count))
    return [user for user in users if not admission.admit("http", user, size)]


def ask(admission, model, size=100, rows=1):
    """The holder of a decoded request, or None if it is refused."""
    user = User(admission, model)
    request = Request(model, "", {"x": np.zeros((rows, 1))})
    if admission.admit("http", user, size) or admission.expect("http", user, request):
        admission.release(user)
        return None
    return user


def answer(admission, model, size, request_size=100):
    user = ask(admission, model, request_size)
    admission.answered(user, model, Response({"y": np.empty(size, np.uint8)}), request_size)
    admission.release(user)


def dropped(users):
    return [index for index, user in enumerate(users) if user.dropped]


def test_a_holder_larger_than_the_limit_fits_beside_light_ones_and_they_beside_it(turn):
    admission = ledger()
    flood(admission, 1, MIB, model="light")
    [huge] = flood(admission, 2, 100 * MIB, model="huge")
    assert len(flood(admission, 3, MIB, model="light")) == 3
    turn()
    assert not huge.dropped


def test_past_the_limit_a_holder_may_shrink_and_an_answer_still_counts():
    admission = ledger(size=100)
    assert admission.hold("a", 120)
    assert admission.hold("answer", 200, force=True)
    assert not admission.hold("a", 121)
    assert admission.hold("a", 10)
    assert admission.hold("answer", 0)
    assert (admission.held, admission.bytes) == ({"a": 10}, 10)


def test_releasing_twice_frees_one_request():
    admission = ledger(requests=2)
    assert admission.admit("http", "a", 1) == admission.admit("http", "b", 2) == ""
    admission.release("a")
    admission.release("a")
    assert admission.admit("http", "c", 4) == ""
    assert "--max-pending-requests" in admission.admit("http", "d", 0)
    assert (admission.bytes, admission.refused) == (6, {("http", "overload"): 1})


@pytest.mark.parametrize(("requests", "size", "flag"), [(64, 0, "pending-requests"), (1000, MIB, "pending-bytes")])
def test_one_model_gets_seven_eighths_and_then_gives_its_newest_to_another(turn, requests, size, flag):
    admission = ledger(requests)
    first = flood(admission, 100, size, model="first")
    assert len(first) == 56
    second = flood(admission, 100, size, model="second")
    turn()
    # The second stops short of half of what the first has left.
    assert (len(second), dropped(first)) == (21, list(range(43, 56)))
    assert flag in first[-1].dropped
    assert flood(admission, 1, size, model="third")


def test_one_connection_shuts_out_neither_its_model_nor_its_other_calls(turn):
    admission = ledger()
    flood(admission, 100, model="busy", connection="hog")
    assert flood(admission, 1, model="busy")
    assert flood(admission, 1, model="other", connection="hog")
    assert not flood(admission, 1, model="busy", connection="hog")


def test_a_connection_gains_nothing_by_calling_many_models(turn):
    admission = ledger()
    assert sum(len(flood(admission, 1, model=f"m{number}", connection="hog")) for number in range(100)) == 56
    assert flood(admission, 1, model="m0")


def test_stalled_clients_are_dropped_and_those_that_read_are_not(turn):
    admission = ledger()
    users = [User(admission, progress=0) for _ in range(6)]
    for user in users:
        admission.hold(user, 12 * MIB, force=True)
    for now in (0, SLOW_SECS):
        for user in users[:3]:
            user.facts = user.facts._replace(progress=user.facts.progress + MIB)
        admission.sweep(now)
    turn()
    assert len(dropped(users[3:])) == 2 and not dropped(users[:3])


def test_a_client_s_many_small_slow_uploads_give_way_to_a_large_request(turn):
    admission = ledger()
    uploads = [User(admission, f"m{number}", progress=0) for number in range(896)]
    assert all(admission.hold(upload, MIB // 16) for upload in uploads)
    for now in (0, SLOW_SECS):
        for upload in uploads:
            upload.facts = upload.facts._replace(progress=upload.facts.progress + MIB)
        admission.sweep(now)
    assert flood(admission, 1, 10 * MIB, model="other")
    turn()
    assert admission.bytes == 64 * MIB


def test_only_a_stalled_stream_that_keeps_its_model_waiting_is_dropped_while_there_is_room(turn):
    admission = ledger()
    users = [User(admission, progress=0, pauses_model=pauses) for pauses in (True, True, False)]
    for user in users:
        admission.hold(user, admission.stream_share(), force=True)
    for now in (0, PAUSE_SECS):
        users[0].facts = users[0].facts._replace(progress=int(now * MIB))
        admission.sweep(now)
    turn()
    assert dropped(users) == [1]


def test_a_stream_that_was_paused_in_a_shortage_is_still_dropped_after_it(turn):
    admission = ledger(size=256 * MIB)
    upload, stream = User(admission), User(admission, progress=0, pauses_model=True)
    admission.hold(upload, 140 * MIB)
    admission.hold(stream, admission.stream_share(), force=True)
    admission.release(upload)
    for now in (0, PAUSE_SECS):
        admission.sweep(now)
    turn()
    assert "had stopped reading" in stream.dropped


def test_a_dropped_request_that_its_model_still_holds_costs_only_that_model(turn):
    admission = ledger()
    huge = User(admission, "slow")
    huge.drop = lambda message: setattr(huge, "dropped", message)
    assert not admission.admit("http", huge, 80 * MIB)
    for user in flood(admission, 9, MIB, model="other"):
        admission.release(user)
    turn()
    assert huge.dropped
    assert flood(admission, 1, MIB, model="other") and not flood(admission, 1, MIB, model="slow")


def test_strings_that_are_decoded_on_the_loop_are_charged_as_objects(turn):
    def decode():
        return Request("m", "", {"x": np.full(100_000, b"ab", object)}), PLAIN

    admission = ledger(size=16 * MIB)
    first, second, third = flood(admission, 3, MIB // 2, model="m")
    assert all(Pace("http").decode(admission, user, decode) for user in (first, second))
    assert admission.held[first] > 4 * MIB
    with pytest.raises(Unavailable, match="max-pending-bytes"):
        Pace("http").decode(admission, third, decode)


def test_a_reader_with_a_large_window_gets_the_time_to_read_it(turn):
    admission = ledger()
    user = User(admission, progress=0, pauses_model=True)
    user.facts = user.facts._replace(window=10 * MIB)
    admission.hold(user, admission.stream_share(), force=True)
    for now in (0, PAUSE_SECS + 19, PAUSE_SECS + 20):
        assert not user.dropped
        admission.sweep(now)
        turn()
    assert "had stopped reading" in user.dropped


def test_an_answer_in_json_counts_four_times():
    admission = ledger()
    assert admission.admit("http", "a", 100) == ""
    assert admission.expect("http", "a", Request("fixed", "", {}), as_text=True) == ""
    assert admission.bytes == 100 + 4 * MIB


def test_the_config_s_fixed_sizes_count_for_each_row_from_the_first_request():
    admission = ledger()
    assert admission.held[ask(admission, "fixed", rows=4)] == 100 + 4 * MIB


def test_the_first_answer_charges_the_requests_that_came_before_it_and_drops_the_newest(turn):
    admission = ledger()
    burst = [ask(admission, "unknown") for _ in range(20)]
    admission.answered(burst[0], "unknown", Response({"y": np.empty(8 * MIB, np.uint8)}), 100)
    turn()
    assert (dropped(burst), admission.bytes) == (list(range(6, 20)), 48 * MIB)
    assert ask(admission, "unknown") is None


def test_one_odd_answer_and_the_answers_to_large_requests_do_not_burden_small_requests():
    admission = ledger()
    answer(admission, "odd", 10)
    assert "odd" in admission.routine
    answer(admission, "odd", 50 * MIB)
    small = ask(admission, "odd")
    assert admission.held[small] == 100
    admission.release(small)
    answer(admission, "odd", 50 * MIB)
    assert admission.held[ask(admission, "odd")] == 100 + 50 * MIB
    admission = ledger()
    answer(admission, "echo", 10 * MIB, 10 * MIB)
    assert admission.held[ask(admission, "echo")] == 100


@pytest.mark.parametrize("seed", range(5))
def test_in_any_traffic_the_limits_hold_a_light_user_gets_in_and_the_books_come_to_nothing(turn, seed):
    admission, generator = ledger(), random.Random(seed)
    for step in range(1500):
        holders = list(admission.held)
        if (action := generator.random()) < 0.7:
            facts = {"model": f"m{generator.randrange(3)}", "connection": generator.choice([None, "x", "y"])}
            flood(admission, 1, generator.randrange(3 * MIB), **facts)
        elif action < 0.85 and holders:
            admission.release(generator.choice(holders))
        elif action < 0.95 and holders:
            admission.hold(generator.choice(holders), generator.randrange(4 * MIB))
        else:
            admission.sweep(step)
        [light] = flood(admission, 1, 100, model="light")
        admission.release(light)
        turn()
        assert len(admission.admitted) <= 64 and admission.bytes == sum(admission.held.values()) <= 64 * MIB
    for holder in list(admission.held):
        admission.release(holder)
    assert len(flood(admission, 100, MIB, model="alone")) == 56


def test_memory_is_trimmed_once_after_a_burst_and_never_under_steady_traffic():
    trimmer = Trimmer()
    assert not any(trimmer.burst_has_ended(held) for held in [100 * MIB, 0, 60 * MIB] * 10)
    assert sum(trimmer.burst_has_ended(MIB) for _ in range(100)) == 1
