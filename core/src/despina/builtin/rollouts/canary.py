"""Gives a staged version a share of the live version's requests, or copies of them."""

import functools
import random
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from despina.builtin.rollouts.rollout import Rollout
from despina.plugins.engine import NO_VERSION, ModelVersion, renaming
from despina.plugins.errors import Error, InvalidArgument
from despina.plugins.gateway import Callback, Request, Response, cancel
from despina.plugins.tensors import client_shape, compatible, on_host

# A staged version that falls behind must not hold ever more copies, nor slow the live one.
_MOST_OPEN = 64


class Canary:
    """A staged version beside the live one. The registry calls `choose`, and the live version `mirroring`'s result."""

    def __init__(self, live: ModelVersion, staged: ModelVersion) -> None:
        self.live = live
        self.staged = staged
        self.share = self.mirror = 0.0
        self._random = random.Random().random
        self._open = 0
        self.mirrored = {"sent": 0, "failed": 0, "skipped": 0}

    def choose(self, request: Request) -> ModelVersion:
        # All steps of a sequence must agree, on every replica too.
        lot = zlib.crc32(repr(request.sequence_id).encode()) / 2**32 if request.sequence_id else self._random()
        return self.staged if lot < self.share else self.live

    def mirroring(self, enqueue: Callable[[Request], None]) -> Callable[[Request], None]:
        """An interceptor for the live version, which sends copies of its requests to the staged one."""

        def mirror(request: Request) -> None:
            # A copy of a sequence's step could reach a model that both versions call, and change its state.
            if request.version not in NO_VERSION or request.sequence_id or self._random() >= self.mirror:
                enqueue(request)
            elif self._open >= _MOST_OPEN:
                self.mirrored["skipped"] += 1
                enqueue(request)
            else:
                copy = self._copy(request)
                request.callback = functools.partial(_pass_on, request, copy, request.callback)
                enqueue(request)
                self._send(copy)

        return mirror

    def _send(self, copy: Request) -> None:
        self.mirrored["sent"] += 1
        try:
            self.staged.submit(copy, lambda response: self._answered(copy, response))
        except Error:
            self.mirrored["failed"] += 1
        else:
            self._open += 1

    def _copy(self, request: Request) -> Request:
        # The caller may reuse its buffers as soon as the live version has answered.
        inputs = {name: np.array(on_host(tensor)) for name, tensor in self.live.validator.as_sent(request).items()}
        copy = Request(request.model, self.staged.version, inputs)
        copy.id, copy.outputs, copy.parameters = request.id, request.outputs, request.parameters
        copy.priority, copy.timeout_us, copy.streaming = request.priority, request.timeout_us, request.streaming
        return copy

    def _answered(self, copy: Request, response: Response) -> None:
        if response.final:
            self._open -= 1
            if copy.failed and not copy.cancelled:
                self.mirrored["failed"] += 1


def _pass_on(request: Request, copy: Request, callback: Callback, response: Response) -> None:
    """A stream may have no other end than its cancellation, and its copy would run for ever."""
    if response.final and request.cancelled:
        cancel(copy)
    callback(response)


def check_canary(rollout: Rollout, live: ModelVersion, staged: ModelVersion) -> None:
    """A client that names no version must not be able to tell which one it got."""
    if rollout.mirror and "sequence_batching" in live.config:
        raise InvalidArgument("the steps of a sequence cannot be mirrored; give the staged version a share instead")
    if (rollout.share or rollout.mirror) and (difference := _difference(live, staged)):
        raise InvalidArgument(
            f"version {staged.version} cannot take requests meant for version {live.version}: {difference}; "
            "stage it with no share or mirror"
        )


def _difference(live: ModelVersion, staged: ModelVersion) -> str:
    if live.decoupled != staged.decoupled:
        return "only one of them is decoupled"
    for side in ("input", "output"):
        theirs = {entry["name"]: entry for entry in staged.config[side]}
        for entry in live.config[side]:
            other = theirs.pop(entry["name"], None)
            if other is None:
                return f"it has no {side} '{entry['name']}'"
            if entry["data_type"] != other["data_type"] or not compatible(_shape(live, entry), _shape(staged, other)):
                return f"its {side} '{entry['name']}' has another type or shape"
        for name, other in theirs.items():
            if side == "input" and not other["optional"]:
                return f"it also needs input '{name}'"
    return renaming(live, staged)


def _shape(model: ModelVersion, entry: Mapping[str, Any]) -> tuple[int, ...]:
    return client_shape(entry, model.config["max_batch_size"] > 0)
