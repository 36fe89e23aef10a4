"""The ledger of requests and bytes."""

from despina.frontends.net.access import Access
from despina.frontends.net.admission import AdmissionController
from despina.frontends.settings import LimitSettings


def ledger():
    limits = LimitSettings(max_pending_requests=2, max_pending_bytes=100)
    return AdmissionController(None, Access(), limits, log_access=False)


def test_a_holder_that_is_alone_always_fits():
    admission = ledger()
    assert admission.admit("http", "a", 150) == ""
    assert admission.hold("a", 500)
    assert not admission.hold("b", 1)
    assert "--max-pending-bytes" in admission.admit("grpc", "b", 1)
    assert (admission.held, admission.bytes) == ({"a": 500}, 500)


def test_past_the_limit_a_holder_may_shrink_and_an_answer_still_counts():
    admission = ledger()
    assert admission.hold("a", 60)
    assert admission.hold("answer", 200, force=True)
    assert not admission.hold("a", 61)
    assert admission.hold("a", 10)
    assert admission.hold("answer", 0)
    assert (admission.held, admission.bytes) == ({"a": 10}, 10)


def test_releasing_twice_frees_one_request():
    admission = ledger()
    assert admission.admit("http", "a", 1) == admission.admit("http", "b", 2) == ""
    admission.release("a")
    admission.release("a")
    assert admission.admit("http", "c", 4) == ""
    assert "--max-pending-requests" in admission.admit("http", "d", 0)
    assert (admission.bytes, admission.refused) == (6, {("http", "overload"): 1})
