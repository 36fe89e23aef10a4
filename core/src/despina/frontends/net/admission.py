"""The limits on what a process holds for its clients: requests, and their bytes."""

import asyncio
import collections
import functools
import logging
import time
from collections.abc import Container
from time import monotonic_ns
from typing import Any

from despina.base.control import ModelConfig
from despina.base.errors import Cancelled, Unavailable
from despina.base.gateway import Gateway, Reply
from despina.base.offload import Charge
from despina.base.records import Request, Response
from despina.frontends.net.access import Access
from despina.frontends.net.answers import SMALL_ANSWER, TEXT_FACTOR, AnswerSizes, answer_size, shared_input_size
from despina.frontends.net.fairness import Arbiter, SlowClients, reserve_of
from despina.frontends.net.shares import Holder
from despina.frontends.settings import LimitSettings

access_log = logging.getLogger("despina.access")

OVERLOADED = "the server is overloaded: it is at its limit of --max-{}; try again later"
_STALLED = "the stream was dropped: its client had stopped reading, and the model was waiting for it"
_LEAST_STREAM_SHARE = 1 << 20
_CONFIG_SECS = 60.0  # After this long a model's config is read again, since the model may have been reloaded.
_RECHARGE_SECS = 20e-6  # For each open request: ten times what it takes to look at it.
# Past this many holders the arbiter's books are opened early, since opening them for more would stall the loop.
_MANY = 4096
_SEEN_AT_ONCE = 1024
_MOST_MODELS = 16384  # Those whose answers are remembered.


class AdmissionController:
    """Counts what the ports of one process hold against --max-pending-requests and --max-pending-bytes.

    Every byte belongs to a holder, which is any hashable object that its port has anyway: a connection, a call or a
    buffer. `held` has each holder's bytes, so no caller keeps a count of its own. While there is room, that is all.
    When it gets short, an `Arbiter` decides who is refused or dropped; `fairness.py` has the rules.

    It also carries what else the ports share: the gateway and the access checks.
    """

    def __init__(self, gateway: Gateway, access: Access, limits: LimitSettings, *, log_access: bool) -> None:
        """`limits` are this process's share."""
        self.gateway = gateway
        self.access = access
        self.limits = limits
        self.log_access = log_access
        self.admitted: dict[object, None] = {}
        """The holders that are requests, oldest first."""
        self.held: dict[object, int] = {}
        self.bytes = 0
        """The sum of `held`."""
        self.peak = 0
        """The most that `hold` has brought `bytes` to, since this was last reset."""
        self.refused: collections.Counter[tuple[str, str]] = collections.Counter()
        """By protocol and reason, since they were last reported."""
        self._max_requests, self._max_bytes = limits.max_pending_requests, limits.max_pending_bytes
        self._answers: dict[str, AnswerSizes] = {}
        self._small_answers: set[str] = set()
        self._small_answers_until = 0.0
        self._clients = SlowClients()
        self._unseen: list[object] = []
        self._leaving: dict[object, int] = {}
        """Holders that have been dropped and not yet released, with their bytes then."""
        self._leaving_bytes = 0
        self._leaving_models: set[str] = set()
        """Those that have had a request dropped since `_leaving_bytes` was last 0."""
        self._arbiter: Arbiter | None = None
        self.routine: Container[str] = ()
        """Models whose requests may skip `expect`, and whose small answers may skip `answered`."""
        self._relax()

    # The ledger.

    def admit(self, protocol: str, holder: object, size: int) -> str:
        """Count in a whole request, whose holder has nothing yet. Returns why not, or else `release` must follow."""
        if len(self.admitted) >= self._easy_requests or self.bytes + size > self._easy_bytes:
            arbiter = self._arbitrate()
            if len(self.admitted) >= 2 * self._max_requests or not arbiter.grant_request(holder):
                return self.overloaded(protocol, "pending-requests")
            if not self._grant_bytes(holder, size):
                return self.overloaded(protocol)
            arbiter.record(holder, size, True)
        self.admitted[holder] = None
        self.held[holder] = size
        self.bytes += size
        return ""

    def hold(self, holder: object, size: int, force: bool = False) -> bool:
        """Set a holder's bytes to `size`. False means that there is no room for it, and that nothing has changed.

        `force` is for an answer that waits for its client: it exists already, so it cannot be refused.
        """
        total = self.bytes - self.held.get(holder, 0) + size
        if total > self._easy_bytes:
            arbiter = self._arbitrate()
            if total > self.bytes and not force and not self._grant_bytes(holder, size):
                return False
            if holder not in self._leaving and (size or holder in self.admitted):
                arbiter.record(holder, size, holder in self.admitted)
        if not size and holder not in self.admitted:
            self.release(holder)
            return True
        self.held[holder] = size
        self.bytes = total
        if total > self.peak:
            self.peak = total
        return True

    def charge(self, protocol: str, holder: object) -> Charge:
        """The `charge` for `offload`, which adds what a job builds to the bytes of a request that has been admitted."""

        def charge(size: int) -> None:
            if holder not in self.admitted:
                raise Cancelled("the request has ended")
            if not self.hold(holder, self.held[holder] + size):
                raise Unavailable(self.overloaded(protocol))

        return charge

    def could_hold(self, holder: object, size: int) -> bool:
        """Whether bytes that have only been announced are likely to find room."""
        return self.bytes + size <= self._easy_bytes or self._arbitrate().grant_bytes(holder, size, trial=True)

    def release(self, holder: object) -> None:
        """Forget a holder, if it is known."""
        self.admitted.pop(holder, None)
        self.bytes -= self.held.pop(holder, 0)
        if self._watchful:
            self._clients.forget(holder)
            self._leaving_bytes -= self._leaving.pop(holder, 0)
            if self._arbiter is not None:
                self._arbiter.remove(holder)

    def stream_share(self) -> int:
        """The bytes that a stream may leave unread before its model is told to wait."""
        share = self._max_bytes // 16
        return share if self.bytes < self._max_bytes // 2 else min(share, _LEAST_STREAM_SHARE)

    # Answers that are yet to be made.

    def expect(self, protocol: str, holder: object, request: Request, *, as_text: bool = False) -> str:
        """Add a decoded request's answer, and its inputs in shared memory, to its bytes. Returns why not, if not."""
        if self._arbiter is not None and not self._arbiter.grant_request(holder):
            return self.overloaded(protocol, "pending-requests")
        size = self.held.get(holder, 0) + shared_input_size(request)
        answer = self._with_config(request).expected(request, size)
        if answer > SMALL_ANSWER:
            size += answer * TEXT_FACTOR if as_text else answer
        return "" if self.hold(holder, size) else self.overloaded(protocol)

    def answered(
        self, holder: object, model: str, response: Response, request_size: int, *, as_text: bool = False
    ) -> None:
        """Count a model's whole answer to a request of that many bytes, and expect the next to be like it."""
        size, charged = answer_size(response), self.held.get(holder, 0)
        factor = TEXT_FACTOR if as_text else 1
        if holder in self.admitted and size * factor > charged:
            self.hold(holder, size * factor, force=True)
        answers = self._answers_of(model)
        if model in self._small_answers and self._arbiter is None:
            answers.note_unseen()
        answers.note(size, request_size)
        self._classify(model, answers)
        if answers.expected(None, request_size) > max(2 * charged // factor, SMALL_ANSWER):
            self._recharge(model, answers, holder, factor)

    def _answers_of(self, model: str) -> AnswerSizes:
        if (answers := self._answers.get(model)) is None:
            if len(self._answers) >= _MOST_MODELS:
                self._small_answers.discard(oldest := next(iter(self._answers)))
                del self._answers[oldest]
            answers = self._answers[model] = AnswerSizes()
        return answers

    def _with_config(self, request: Request) -> AnswerSizes:
        answers, now = self._answers_of(request.model), time.monotonic()
        if answers.config_asked_at is None or now - answers.config_asked_at > _CONFIG_SECS:
            answers.config_asked_at = now
            reply = self.gateway.call(ModelConfig(request.model, request.version))
            if reply.done():
                self._read_config(request.model, answers, reply)
            else:
                read = functools.partial(self._read_late_config, request.model, answers, reply)
                loop = asyncio.get_running_loop()
                reply.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(read))
        return answers

    def _read_config(self, model: str, answers: AnswerSizes, reply: Reply[dict[str, Any]]) -> None:
        if (error := reply.exception()) is None:
            answers.read_config(reply.result())
            self._classify(model, answers)
            return
        # Its frames refer to the reply and to the request, whose tensors that cycle would keep.
        error.__traceback__ = None
        if self._answers.get(model) is answers:
            # Anyone can send names, so only those of real models are kept.
            del self._answers[model]
            self._small_answers.discard(model)

    def _read_late_config(self, model: str, answers: AnswerSizes, reply: Reply[dict[str, Any]]) -> None:
        """The engine is in another process, and has been sent requests meanwhile."""
        self._read_config(model, answers, reply)
        if answers.expected(None, 0) > SMALL_ANSWER:
            self._recharge(model, answers)

    def _classify(self, model: str, answers: AnswerSizes) -> None:
        if answers.are_small and answers.config_asked_at is not None and model in self._answers:
            self._small_answers.add(model)
        else:
            self._small_answers.discard(model)

    def _recharge(self, model: str, answers: AnswerSizes, answered: object = None, factor: int = 1) -> None:
        """The answers have turned out larger than was thought: charge the open requests, and drop the newest."""
        if (now := time.monotonic()) < answers.recharge_after:
            return
        answers.recharge_after = now + len(self.admitted) * _RECHARGE_SECS
        fits = True
        for holder in list(self.admitted):
            if holder is answered or holder in self._leaving or not isinstance(holder, Holder):
                continue
            held = self.held[holder]
            if holder.claim().model == model and (size := answers.expected(None, held) * factor) > max(
                held, SMALL_ANSWER
            ):
                fits = fits and self.hold(holder, size)
                if not fits:
                    self._drop(holder, "pending-bytes")

    # When room is short.

    def _arbitrate(self) -> Arbiter:
        if self._arbiter is None:
            self._arbiter = Arbiter(self._max_requests, self._max_bytes, self._clients, self._drop)
            self._easy_requests = self._easy_bytes = -1
            self._watchful, self.routine = True, ()
            for holder, size in self.held.items():
                if holder not in self._leaving:
                    self._arbiter.record(holder, size, holder in self.admitted)
            self._arbiter.review_clients()
        return self._arbiter

    def _relax(self) -> None:
        self._arbiter = None
        self._easy_requests = min(self._max_requests - reserve_of(self._max_requests), _MANY)
        self._easy_bytes = self._max_bytes - reserve_of(self._max_bytes)
        self._watchful = bool(self._leaving)
        """Whether a holder may be known to anything but the ledger."""
        self.routine = self._small_answers

    def _grant_bytes(self, holder: object, size: int) -> bool:
        # A model may be slow to let go of dropped requests. While it has so much of their memory, it gets little more.
        is_much = self._leaving_bytes > self._max_bytes and size > SMALL_ANSWER
        if is_much and (not isinstance(holder, Holder) or holder.claim().model in self._leaving_models):
            return False
        return holder not in self._leaving and self._arbitrate().grant_bytes(holder, size)

    def _drop(self, holder: Holder, limit: str, message: str = "") -> None:
        self._leaving[holder] = self.held[holder]
        if not self._leaving_bytes:
            self._leaving_models.clear()
        self._leaving_bytes += self.held[holder]
        self._leaving_models.add(holder.claim().model)
        if self._arbiter is not None:
            self._arbiter.remove(holder)

        def tell() -> None:
            if holder in self._leaving:
                overload = self.overloaded(holder.claim().protocol, limit)
                holder.drop(message or overload)

        # Not at once: the caller may be in the middle of this very holder's work.
        asyncio.get_running_loop().call_soon(tell)

    def sweep(self, now: float) -> None:
        """Called a few times a second, with `time.monotonic()`. It finds stalled clients, and ends a shortage."""
        if now > self._small_answers_until:
            self._small_answers_until = now + _CONFIG_SECS
            self._small_answers.clear()
        if len(self.held) > _MANY:
            self._arbitrate()
        elif self.bytes <= self._max_bytes // 2 and len(self.held) <= min(self._max_requests, _MANY) // 2:
            self._relax()
        # A stream that was paused in a shortage holds little, and may still keep its model waiting afterwards.
        if self._arbiter is None and self.bytes <= min(self._max_bytes // 32, _LEAST_STREAM_SHARE // 8):
            self._clients.clear()
            self._unseen = []
            return
        self._watchful = True
        seen = self._look_at_clients(now)
        if self._arbiter is not None:
            self._arbiter.review_clients(seen)
            self._arbiter.drop_stalled()

    def _look_at_clients(self, now: float) -> list[object]:
        """Look at the next few of the holders that are not requests, and return them."""
        self._unseen = self._unseen or list(self.held.keys() - self.admitted.keys())
        seen, self._unseen = self._unseen[:_SEEN_AT_ONCE], self._unseen[_SEEN_AT_ONCE:]
        for holder in seen:
            waits = holder in self.held and holder not in self.admitted and holder not in self._leaving
            if waits and isinstance(holder, Holder) and self._clients.look_at(holder, now):
                self._drop(holder, "pending-bytes", _STALLED)
        return seen

    # Reporting.

    def overloaded(self, protocol: str, limit: str = "pending-bytes") -> str:
        """Count a refusal for the flag `--max-LIMIT`, and return its message."""
        self.refused[protocol, "connections" if limit == "connections" else "overload"] += 1
        return OVERLOADED.format(limit)

    def record(self, started: int, request_id: str, **fields: Any) -> None:
        """One line of the access log."""
        fields["duration_ms"] = round((monotonic_ns() - started) / 1e6, 3) if started else 0
        access_log.info("request", extra={"request_id": request_id, "fields": fields})
