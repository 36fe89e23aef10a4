"""The response cache. A key covers all that can change an answer, so a hit is what the model would have said."""

import asyncio
import functools
import hashlib
import json
import logging
import math
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from time import monotonic_ns
from typing import Any, TypeVar

import msgspec
import numpy as np

from despina.plugins import hookimpl
from despina.plugins.engine import CacheStore, ModelRegistry, ModelVersion, Sample
from despina.plugins.errors import Cancelled, Error
from despina.plugins.gateway import Callback, Request, Response
from despina.plugins.repository import fingerprint
from despina.plugins.tasks import offload
from despina.plugins.tensors import BY_NAME, NAME_OF, from_raw, on_host, packing_work, to_raw

log = logging.getLogger("despina")

# The version of the keys and values. Another version's entries are never found.
_PREFIX = b"despina:1:"
_QUICK = 2 << 20  # Bytes that are hashed or copied in a few milliseconds. More than that is done in a thread.
_UNPACKING = 8

T = TypeVar("T")

Enqueue = Callable[[Request], None]


class _CachedResponse(msgspec.Struct, array_like=True):
    outputs: dict[str, tuple[str, list[int], memoryview]]
    parameters: dict[str, bool | int | float | str]


class ResponseCache:
    """Stands before the queue of each model that enables it: it answers a hit itself, and stores a miss's answer."""

    def __init__(self, store: CacheStore, registry: ModelRegistry) -> None:
        self._store = store
        self._registry = registry
        self._identities: weakref.WeakKeyDictionary[ModelVersion, bytes] = weakref.WeakKeyDictionary()

    @hookimpl
    async def despina_model_loaded(self, model: ModelVersion) -> None:
        """Every model gets an identity, since a cached one may call it."""
        shared = self._store.shared
        self._identities[model] = await asyncio.to_thread(_digest, model) if shared else b"%d" % model.serial

    # Last, so that tracing and mirroring see the hits too.
    @hookimpl(trylast=True)
    def despina_intercept(self, model: ModelVersion, next: Enqueue) -> Enqueue | None:
        enabled = model.config.get("response_cache", {}).get("enable")
        return functools.partial(self._look_up, model, next) if enabled else None

    @hookimpl
    def despina_metrics(self) -> Iterable[Sample]:
        return self._store.metrics()

    @hookimpl
    async def despina_close(self) -> None:
        await self._store.close()

    def _lineage(self, model: ModelVersion, seen: set[ModelVersion]) -> bytes:
        """The part of a key that says who answers: the identities of a model and of all that it calls, as of now."""
        seen.add(model)
        parts = [self._identities.get(model, b"")]
        for callee in sorted(model.callees):
            try:
                found = self._registry.find(*callee)
            except Error:
                parts.append(b"missing")
            else:
                if self._registry.varies(*callee):
                    # Skip the cache while a canary takes part of the traffic: a random key is never found or stored.
                    parts.append(os.urandom(16))
                parts.append(b"again" if found in seen else self._lineage(found, seen))
        return b"(%b)" % b",".join(parts)

    def _look_up(self, model: ModelVersion, enqueue: Enqueue, request: Request) -> None:
        if request.sequence_id or (head := _head(request)) is None:
            enqueue(request)
            return
        lineage = self._lineage(model, set())
        model.keep_in_order(request)  # A hit must not overtake an earlier miss.

        def hashed(content: bytes | None) -> None:
            def found(value: bytes | None) -> None:
                if value is None:
                    answer(content, None)
                else:
                    # Its BYTES elements cost far more than its size shows.
                    _compute(model, len(value) * _UNPACKING, functools.partial(answer, content), _decode, value)

            if content is None:
                answer(None, None)
            else:
                self._store.get(_key(lineage, content), found)

        def answer(content: bytes | None, response: Response | None) -> None:
            now, statistics = monotonic_ns(), model.statistics
            if request.cancelled:
                model.fail(request, Cancelled("the request was cancelled"))
            elif response is not None:
                statistics.looked_up(True, now - request.arrived)
                model.respond(request, response, now)
            elif request.owner is not None:
                statistics.looked_up(False, now - request.arrived)
                if content is not None:
                    request.callback = functools.partial(
                        self._store_answer, model, request, lineage, content, request.callback
                    )
                try:
                    enqueue(request)
                except Error as error:
                    model.fail(request, error, "OTHER")

        _compute(model, _size(request.inputs), hashed, _content, head, request.inputs)

    def _store_answer(
        self,
        model: ModelVersion,
        request: Request,
        lineage: bytes,
        content: bytes,
        callback: Callback,
        response: Response,
    ) -> None:
        def encoded(value: bytes | None) -> None:
            if value is not None:
                self._store.put(_key(lineage, content), value)
            callback(response)

        is_whole = response.error is None and not response.empty and not request.call_failed
        # If a callee was reloaded meanwhile, it is not known which copy answered.
        if is_whole and lineage == self._lineage(model, set()):
            _compute(model, _size(response.outputs), encoded, _encode, response)
        else:
            callback(response)


def _compute(
    model: ModelVersion, size: int, then: Callable[[T | None], None], function: Callable[..., T | None], *arguments: Any
) -> None:
    """Pass on a function's result, from a thread if `size` is large. A job that fails costs only the caching."""

    def finish(job: asyncio.Future[T | None]) -> None:
        if (error := job.exception()) is not None and not isinstance(error, Cancelled):
            log.error("the response cache was skipped", exc_info=error)
        then(None if error else job.result())

    if size > _QUICK:
        offload(size, function, *arguments, owner=model.name).add_done_callback(finish)
    else:
        then(function(*arguments))


def _size(tensors: Mapping[str, Any]) -> int:
    """Their bytes, as far as that matters to `_compute`."""
    size = 0
    for tensor in tensors.values():
        size += math.prod(tensor.shape) * tensor.dtype.itemsize
        if tensor.dtype.hasobject and (work := packing_work(tensor)):
            size += _QUICK + work
    return size


def _key(lineage: bytes, content: bytes) -> bytes:
    return _PREFIX + hashlib.sha256(content + lineage).hexdigest().encode()


def _head(request: Request) -> bytes | None:
    """All of a request but its values, or None if it has a parameter that JSON cannot hold."""
    shapes = sorted((name, NAME_OF[tensor.dtype], tensor.shape) for name, tensor in request.inputs.items())
    try:
        return json.dumps([shapes, request.outputs, dict(request.parameters)], sort_keys=True).encode()
    except (TypeError, ValueError):
        return None


def _content(head: bytes, inputs: Mapping[str, Any]) -> bytes:
    """A digest of the request."""
    digest = hashlib.sha256(head)
    for name in sorted(inputs):
        digest.update(to_raw(on_host(inputs[name])))
    return digest.digest()


def _encode(response: Response) -> bytes | None:
    outputs = {
        name: (NAME_OF[t.dtype], list(t.shape), memoryview(to_raw(on_host(t)))) for name, t in response.outputs.items()
    }
    try:
        return msgspec.msgpack.encode(_CachedResponse(outputs, dict(response.parameters)))
    except UnicodeError:
        return None  # Text that is not Unicode cannot be stored, and that must not cost the caller its answer.


def _decode(value: bytes) -> Response | None:
    try:
        entry = msgspec.msgpack.decode(value, type=_CachedResponse)
        outputs = {
            name: from_raw(np.array(raw).data, BY_NAME[kind].dtype, shape)
            for name, (kind, shape, raw) in entry.outputs.items()
        }
    except (Error, KeyError, ValueError, msgspec.DecodeError) as error:
        log.warning("ignoring a damaged entry of the response cache: %s", error)
        return None
    return Response(outputs, entry.parameters)


def _digest(model: ModelVersion) -> bytes:
    """The same on every replica that serves the same config and files."""
    digest = hashlib.sha256(json.dumps([model.version, model.config], sort_keys=True).encode())
    for name, _, value in fingerprint(model.source, int(model.version)):
        if name.endswith("/"):
            digest.update(os.fsencode(f"{name}\0{value}\0"))
        elif os.path.isfile(path := Path(model.source.folder, name)):
            with path.open("rb") as file:
                digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest().encode()
