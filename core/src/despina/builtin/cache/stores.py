"""Where cached responses are kept: in this process, or in Redis."""

import asyncio
import collections
import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from despina.plugins.engine import CacheStore, Sample
from despina.plugins.errors import InvalidArgument, Unavailable, quote
from despina.plugins.settings import refuse_unknown
from despina.plugins.tasks import Tasks

log = logging.getLogger("despina")

Found = Callable[[bytes | None], None]

FLAG = "--cache-config"
_OVERHEAD = 200  # Bytes that Python spends on an entry, besides its value.
_RETRY = 1.0  # Seconds without Redis after it has failed.
_MAX_UNWRITTEN = 64 << 20  # Bytes on their way to Redis. Past it, answers are not stored.
_TIMEOUTS = ("connect_timeout", "socket_timeout", "wait_timeout")
_DEFAULT_TIMEOUT = 250  # Milliseconds.


class LocalStore(CacheStore):
    """Keeps entries in this process, within a size in bytes, and evicts the least recently used."""

    def __init__(self, options: Mapping[str, str]) -> None:
        refuse_unknown(f"{FLAG}=local", options, ["size"])
        self._budget = _number("local", options, "size", None)
        self._entries: collections.OrderedDict[bytes, bytes] = collections.OrderedDict()
        self._used = self._hits = self._misses = self._evictions = self._lookup_time = self._insertion_time = 0
        self._call_soon = asyncio.get_running_loop().call_soon

    def get(self, key: bytes, found: Found) -> None:
        started = time.monotonic_ns()
        if (value := self._entries.get(key)) is None:
            self._misses += 1
        else:
            self._hits += 1
            self._entries.move_to_end(key)
        self._lookup_time += time.monotonic_ns() - started
        self._call_soon(found, value)

    def put(self, key: bytes, value: bytes) -> None:
        if key in self._entries or len(value) + _OVERHEAD > self._budget:
            return
        started = time.monotonic_ns()
        self._entries[key] = value
        self._used += len(value) + _OVERHEAD
        while self._used > self._budget:
            self._used -= len(self._entries.popitem(last=False)[1]) + _OVERHEAD
            self._evictions += 1
        self._insertion_time += time.monotonic_ns() - started

    def metrics(self) -> list[Sample]:
        gauges = (
            ("util", "Share of the response cache that is in use, from 0 to 1", self._used / max(self._budget, 1)),
            ("num_entries", "Responses in the cache", len(self._entries)),
            ("num_hits", "Cache lookups that found a response", self._hits),
            ("num_misses", "Cache lookups that found none", self._misses),
            ("num_lookups", "Cache lookups", self._hits + self._misses),
            ("num_evictions", "Responses evicted from the cache", self._evictions),
            ("lookup_duration", "Microseconds spent on cache lookups", self._lookup_time // 1000),
            ("insertion_duration", "Microseconds spent on cache insertions", self._insertion_time // 1000),
        )
        return [Sample(f"nv_cache_{name}", "gauge", help, value) for name, help, value in gauges]


class RedisStore(CacheStore):
    """Keeps entries in Redis. One that is down or slow costs hits, and a timeout a second, but never a request."""

    shared = True

    def __init__(self, options: Mapping[str, str]) -> None:
        refuse_unknown(f"{FLAG}=redis", options, ("host", "port", "user", "password", "db", "pool_size", *_TIMEOUTS))
        try:
            import redis.asyncio as redis
        except ImportError:
            raise Unavailable("the Redis cache needs the 'redis' extra: pip install './core[redis]'") from None
        if "host" not in options:
            raise InvalidArgument(f"{FLAG}=redis needs a host: add {FLAG}=redis,host=HOST")
        # Triton times each stage apart, and by default waits for ever. Here one limit covers a whole command.
        self._timeout = (sum(_number("redis", options, key, 0) for key in _TIMEOUTS) or _DEFAULT_TIMEOUT) / 1000
        if not 0 < (port := _number("redis", options, "port", 6379)) < 65536:
            raise InvalidArgument(f"{FLAG}=redis,port is {port} but must be from 1 to 65535")
        pool = redis.BlockingConnectionPool(
            host=options["host"],
            port=port,
            db=_number("redis", options, "db", 0),
            username=options.get("user") or os.environ.get("TRITONCACHE_REDIS_USERNAME"),
            password=options.get("password") or os.environ.get("TRITONCACHE_REDIS_PASSWORD"),
            max_connections=max(1, _number("redis", options, "pool_size", 16)),
        )
        self._redis = redis.Redis.from_pool(pool)
        self._tasks = Tasks()
        self._refusal = redis.ResponseError
        self._refused = False
        self._unwritten = 0
        self._down_until = 0.0

    def get(self, key: bytes, found: Found) -> None:
        async def lookup() -> None:
            found(await self._attempt("GET", key))

        self._tasks.spawn(lookup())

    def put(self, key: bytes, value: bytes) -> None:
        async def insert() -> None:
            await self._attempt("SET", key, value)
            self._unwritten -= size

        size = len(value) + 10 * _OVERHEAD  # A task outweighs a small value.
        if self._unwritten < _MAX_UNWRITTEN:
            self._unwritten += size
            self._tasks.spawn(insert())

    async def _attempt(self, *command: str | bytes) -> Any:
        if time.monotonic() < self._down_until:
            return None
        if self._down_until:
            self._down_until = time.monotonic() + _RETRY  # Only one request finds out whether it is back.
        try:
            async with asyncio.timeout(self._timeout):
                result = await self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
        except self._refusal as error:
            # A Redis that is full or read-only still answers for what it holds.
            if not self._refused:
                log.warning("the Redis cache refuses %s: %s", command[0], error)
            self._refused, result = True, None
        except Exception as error:
            if not self._down_until:
                log.warning("the Redis cache is not answering, so requests run uncached: %s", str(error) or "timed out")
            self._down_until = time.monotonic() + _RETRY
            return None
        if self._down_until:
            log.info("the Redis cache is answering again")
            self._down_until = 0.0
        return result

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)
        await self._redis.aclose()


def _number(cache: str, options: Mapping[str, str], key: str, default: int | None) -> int:
    text = options.get(key, "" if default is None else str(default))
    if not text.isdecimal() or len(text) > 18:
        raise InvalidArgument(f"{FLAG}={cache},{key} is {quote(text)} but must be a whole number")
    return int(text)
