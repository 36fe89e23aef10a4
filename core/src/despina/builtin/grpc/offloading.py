"""Decodes and encodes in a thread those inference messages that would stall the loop."""

import asyncio
from collections.abc import Callable

from despina.builtin.grpc.codec import decode, identify, is_heavy
from despina.builtin.grpc.interface import Message
from despina.plugins.gateway import Response
from despina.plugins.inference import LIGHT, Buffer, Decoded, Pace, ResponsePlan
from despina.plugins.ports import AdmissionController
from despina.plugins.tasks import offload
from despina.plugins.tensors import packing_work

TINY = 1 << 10
"""A message of up to this many bytes is simply decoded."""

_pace = Pace("grpc")


def decode_if_quick(message: Buffer, admission: AdmissionController, holder: object) -> Decoded | None:
    if len(message) > LIGHT and is_heavy(message):
        return None
    return _pace.decode(admission, holder, decode, message)


def decode_in_thread(message: Buffer, admission: AdmissionController, holder: object) -> asyncio.Future[Decoded]:
    """What it builds is added to the bytes of `holder`, which has been admitted."""
    return offload(len(message), decode, message, charge=admission.charge("grpc", holder), owner=identify(message)[0])


def encode_in_thread(
    encode: Callable[[Response, ResponsePlan, bool], Message], response: Response, plan: ResponsePlan
) -> asyncio.Future[Message]:
    """For a response that `encode` has refused with `TakesLong`."""
    size = sum(map(packing_work, response.outputs.values()))
    return offload(size, encode, response, plan, True, owner=response.model)
