"""The response cache. A key covers all that can change an answer, so a hit is what the model would have said."""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from time import monotonic_ns

import msgspec

from despina.plugins import hookimpl
from despina.plugins.engine import CacheStore, ModelRegistry, ModelVersion, Sample
from despina.plugins.errors import Cancelled, Error
from despina.plugins.gateway import Callback, Request, Response
from despina.plugins.repository import fingerprint
from despina.plugins.tensors import BY_NAME, NAME_OF, from_raw, on_host, to_raw

log = logging.getLogger("despina")

# The version of the keys and values. Another version's entries are never found.
_PREFIX = b"despina:1:"


Enqueue = Callable[[Request], None]


class _CachedResponse(msgspec.Struct, array_like=True):
    outputs: dict[str, tuple[str, list[int], bytes]]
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
        if request.sequence_id or (content := _content(request)) is None:
            enqueue(request)
            return
        lineage = self._lineage(model, set())
        model.keep_in_order(request)  # A hit must not overtake an earlier miss.

        def found(value: bytes | None) -> None:
            now, statistics = monotonic_ns(), model.statistics
            if request.cancelled:
                model.fail(request, Cancelled("the request was cancelled"))
            elif value is not None and (response := _decode(value)) is not None:
                statistics.looked_up(True, now - request.arrived)
                model.respond(request, response, now)
            elif request.owner is not None:
                statistics.looked_up(False, now - request.arrived)
                request.callback = functools.partial(self._store_answer, model, lineage, content, request.callback)
                try:
                    enqueue(request)
                except Error as error:
                    model.fail(request, error, "OTHER")

        self._store.get(_key(lineage, content), found)

    def _store_answer(
        self, model: ModelVersion, lineage: bytes, content: bytes, callback: Callback, response: Response
    ) -> None:
        # If a callee was reloaded meanwhile, it is not known which copy answered.
        if response.error is None and not response.empty and lineage == self._lineage(model, set()):
            # Text that is not Unicode cannot be stored, and that must not cost the caller its answer.
            with contextlib.suppress(UnicodeError):
                self._store.put(_key(lineage, content), _encode(response))
        callback(response)


def _key(lineage: bytes, content: bytes) -> bytes:
    return _PREFIX + hashlib.sha256(content + lineage).hexdigest().encode()


def _content(request: Request) -> bytes | None:
    """A digest of the request, or None if it has a parameter that JSON cannot hold."""
    tensors = sorted((name, on_host(tensor)) for name, tensor in request.inputs.items())
    shapes = [(name, NAME_OF[tensor.dtype], tensor.shape) for name, tensor in tensors]
    try:
        head = json.dumps([shapes, request.outputs, dict(request.parameters)], sort_keys=True)
    except (TypeError, ValueError):
        return None
    digest = hashlib.sha256(head.encode())
    for _, tensor in tensors:
        digest.update(to_raw(tensor))
    return digest.digest()


def _encode(response: Response) -> bytes:
    outputs = {
        name: (NAME_OF[t.dtype], list(t.shape), bytes(to_raw(on_host(t)))) for name, t in response.outputs.items()
    }
    return msgspec.msgpack.encode(_CachedResponse(outputs, dict(response.parameters)))


def _decode(value: bytes) -> Response | None:
    try:
        entry = msgspec.msgpack.decode(value, type=_CachedResponse)
        outputs = {
            name: from_raw(bytearray(raw), BY_NAME[kind].dtype, shape)
            for name, (kind, shape, raw) in entry.outputs.items()
        }
    except (Error, KeyError, ValueError, msgspec.DecodeError) as error:
        log.warning("ignoring a damaged entry of the response cache: %s", error)
        return None
    return Response(outputs, entry.parameters)


def _digest(model: ModelVersion) -> bytes:
    """The same on every replica that serves the same config and files."""
    digest = hashlib.sha256(json.dumps([model.version, model.config], sort_keys=True).encode())
    for name, *_ in fingerprint(model.source, int(model.version)):
        if os.path.isfile(path := Path(model.source.folder, name)):
            with path.open("rb") as file:
                digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest().encode()
