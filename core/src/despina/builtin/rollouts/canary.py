"""Gives a staged version a share of the live version's requests, or copies of them."""

import functools
import random
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from despina.base.errors import Error, InvalidArgument
from despina.base.records import Callback, Request, Response
from despina.base.shapes import client_shape, compatible
from despina.base.tensors import on_host
from despina.builtin.rollouts.rollout import Rollout
from despina.engine.execution.inner_calls import cancel
from despina.engine.execution.model_version import ModelVersion
from despina.engine.models.names import names_difference, with_labels

LATEST = ("", "-1")
"""What a request's version is when it names none."""

# A staged version that falls behind must not hold ever more copies, nor slow the live one.
_MOST_OPEN = 64


class Canary:
    def __init__(self, live: ModelVersion, staged: ModelVersion) -> None:
        self._live = live
        self.staged = staged
        self.share = self._mirror = 0.0
        self._random = random.Random().random
        self._open = 0
        self.mirrored = {"sent": 0, "failed": 0, "skipped": 0}

    @classmethod
    def follow(cls, old: "Canary | None", rollout: Rollout | None, serving: Mapping[int, ModelVersion]) -> "Canary | None":
        """The trial that a rollout asks for. The old one goes on, with its counts, if its models are the same."""
        if old is not None:
            vars(old._live).pop("submit", None)
        if rollout is None or rollout.staged is None or rollout.staged not in serving:
            return None
        pair = serving[rollout.live], serving[rollout.staged]
        trial = old if old is not None and (old._live, old.staged) == pair else cls(*pair)
        trial.share, trial._mirror = rollout.share, rollout.mirror
        if rollout.mirror:
            # Ensemble steps go straight to their model, so this is the one place that every request passes.
            vars(trial._live)["submit"] = trial._submit
        return trial

    def choose(self, request: Request) -> ModelVersion:
        # All steps of a sequence must agree, on every replica too.
        lot = zlib.crc32(repr(request.sequence_id).encode()) / 2**32 if request.sequence_id else self._random()
        return self.staged if lot < self.share else self._live

    def _submit(self, request: Request, callback: Callback) -> None:
        copy = None
        # A copy of a sequence's step could reach a model that both versions call, and change its state.
        if request.version in LATEST and not request.sequence_id and self._random() < self._mirror:
            if self._open < _MOST_OPEN:
                copy = self._copy(request)
                callback = functools.partial(_pass_on, request, copy, callback)
            else:
                self.mirrored["skipped"] += 1
        type(self._live).submit(self._live, request, callback)
        if copy is not None:
            self.mirrored["sent"] += 1
            try:
                self.staged.submit(copy, lambda response: self._answered(copy, response))
            except Error:
                self.mirrored["failed"] += 1
            else:
                self._open += 1

    def _copy(self, request: Request) -> Request:
        # The caller may reuse its buffers as soon as the live version has answered.
        inputs = {name: np.array(on_host(tensor)) for name, tensor in request.inputs.items()}
        copy = Request(request.model, self.staged.version, inputs)
        copy.id, copy.outputs, copy.parameters = request.id, request.outputs, request.parameters
        copy.priority, copy.timeout_us, copy.streaming = request.priority, request.timeout_us, request.streaming
        return copy

    def _answered(self, copy: Request, response: Response) -> None:
        if response.final:
            self._open -= 1
            self.mirrored["failed"] += copy.failed and not copy.cancelled


def _pass_on(request: Request, copy: Request, callback: Callback, response: Response) -> None:
    """A stream may have no other end than its cancellation, and its copy would run for ever."""
    if response.final and request.cancelled:
        cancel(copy)
    callback(response)


def check_trial(rollout: Rollout, live: ModelVersion, staged: ModelVersion) -> None:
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


def renaming(old: ModelVersion, new: ModelVersion) -> str:
    """How a version's features or labels differ from those of the version that clients know, if they do."""
    return names_difference(with_labels(old.names, old.labels), with_labels(new.names, new.labels))


def _shape(model: ModelVersion, entry: Mapping[str, Any]) -> tuple[int, ...]:
    return client_shape(entry, model.config["max_batch_size"] > 0)
