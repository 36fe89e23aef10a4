"""Decodes and encodes in a thread those inference messages that would stall the loop."""

import asyncio
from collections.abc import Callable
from time import monotonic_ns

from despina.builtin.grpc.codec import decode, is_heavy
from despina.builtin.grpc.interface import Message
from despina.plugins.gateway import Request, Response
from despina.plugins.inference import LIGHT, Buffer, ResponsePlan
from despina.plugins.ports import AdmissionController
from despina.plugins.tasks import offload
from despina.plugins.tensors import packing_work

TINY = 1 << 10
"""A message of up to this many bytes is simply decoded."""

Decoded = tuple[Request, ResponsePlan]

_SLOW = 200_000  # Nanoseconds.
_BURST = 40_000_000
_REST = 4  # Slow messages may take one part in this many of the loop's time.


class Pace:
    """No one light message stalls the loop, but a single read can bring thousands, the more so if they are compressed.

    So after several that were slow, the next go to a thread too.
    """

    def __init__(self) -> None:
        self._rest_until = 0

    def decode_if_quick(self, message: Buffer) -> Decoded | None:
        started = monotonic_ns()
        if started < self._rest_until or (len(message) > LIGHT and is_heavy(message)):
            return None
        try:
            return decode(message)
        finally:
            if (spent := monotonic_ns() - started) > _SLOW:
                self._rest_until = max(self._rest_until, started - _BURST) + _REST * spent


pace = Pace()


def decode_in_thread(message: Buffer, admission: AdmissionController, holder: object) -> asyncio.Future[Decoded]:
    """What it builds is added to the bytes of `holder`, which has been admitted."""
    return offload(len(message), decode, message, charge=admission.charge("grpc", holder))


def encode_in_thread(
    encode: Callable[[Response, ResponsePlan, bool], Message], response: Response, plan: ResponsePlan
) -> asyncio.Future[Message]:
    """For a response that `encode` has refused with `TakesLong`."""
    return offload(sum(map(packing_work, response.outputs.values())), encode, response, plan, True)
