"""Decides which requests are traced, by settings that hold for the server or for one model."""

import asyncio
import collections
import functools
import itertools
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from despina.builtin.tracing.recording import Recording
from despina.builtin.tracing.settings import DEFAULTS, TraceOptions, TraceSettings, read_options
from despina.builtin.tracing.trace import Sink, Trace
from despina.plugins import hookimpl
from despina.plugins.engine import Engine, ModelVersion
from despina.plugins.errors import InvalidArgument, Unsupported, quote
from despina.plugins.gateway import Request
from despina.plugins.settings import refuse_unknown

log = logging.getLogger("despina")

Enqueue = Callable[[Request], None]

_OFF = ("OFF",)
_SERVER = ""  # The scope that models inherit from.
# https://www.w3.org/TR/trace-context/#traceparent-header
_TRACEPARENT = re.compile(r"(?!ff|00.{53}-)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-([0-9a-f]{2})(-.*)?")


class Tracer:
    """Owns the trace settings and the sink. While no model is traced, requests do not pass through it."""

    def __init__(self, engine: Engine, settings: TraceSettings) -> None:
        self._engine = engine
        self._options = options = read_options(settings)
        for key in options.unused:
            log.warning("--trace-config=%s has no effect in the %s trace mode", key, options.mode)
        self._sink, self._fixed = _open_sink(options)
        self._scopes: dict[str, dict[str, Any]] = {_SERVER: dict(options.values)}
        self._seen: collections.Counter[str] = collections.Counter()
        self._collected: collections.Counter[str] = collections.Counter()
        self._unfinished: collections.Counter[str] = collections.Counter()
        self._ids = itertools.count(1)
        self._open: dict[str, Trace] = {}

    def settings(self, model: str = "", changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Make all of the changes or none, and return every setting. None or an empty list undoes a change."""
        if model:
            if not (records := self._engine.registry.named(model)):
                raise InvalidArgument(f"Request for unknown model : {quote(model, 260)}")
            model = records[0].name
        refuse_unknown("tracing", changes or (), dict.fromkeys([*DEFAULTS, "trace_file", *self._fixed]))
        scope = dict(self._scopes.get(model, {}))
        for key, value in (changes or {}).items():
            cleared = value is None or value == []
            if key not in DEFAULTS:
                if not cleared and value not in (fixed := self._fixed.get(key, ""), [fixed]):
                    what = "trace file location" if key == "trace_file" else key
                    raise Unsupported(f"{what} can not be updated through network protocol; use --trace-config")
            elif not cleared:
                scope[key] = self._options.checked(key, value)
            elif model:
                scope.pop(key, None)
            else:
                scope[key] = self._options.values[key]
        if changes:
            self._scopes[model] = scope
            self._engine.refresh_interceptors()
        values = self._scopes[_SERVER] | scope
        if self._options.mode != "triton":
            del values["log_frequency"]
        return {key: list(value) if key == "trace_level" else str(value) for key, value in values.items()} | self._fixed

    @hookimpl
    async def despina_close(self) -> None:
        sink, self._sink = self._sink, None
        if sink is not None:
            await asyncio.to_thread(sink.close, rotate=self._scopes[_SERVER]["log_frequency"] > 0)

    @hookimpl(tryfirst=True)
    def despina_intercept(self, model: ModelVersion, next: Enqueue) -> Enqueue | None:
        """A traced request's steps and calls are traced whatever their own settings, so all models get one or none."""
        if all(scope.get("trace_level", _OFF) == _OFF for scope in self._scopes.values()):
            return None
        return functools.partial(self._sample_request, model, next)

    def _owner(self, model: str, key: str) -> str:
        """The scope whose value holds for a model. Models that inherit a rate or a count also share it."""
        return model if key in self._scopes.get(model, ()) else _SERVER

    def _value(self, model: str, key: str) -> Any:
        return self._scopes[self._owner(model, key)][key]

    def _sample_request(self, model: ModelVersion, enqueue: Enqueue, request: Request) -> None:
        incoming, request.trace = request.trace, ""
        parent = self._open.get(incoming) if request.inner else None
        levels = self._value(model.name, "trace_level") if parent is None else parent.levels
        context = _TRACEPARENT.fullmatch(incoming) if incoming and self._options.mode != "triton" else None
        budget = None
        if self._sink is None or levels == _OFF:
            sampled = False
        elif parent is not None:
            sampled = True
        elif context is not None:
            sampled = bool(int(context[1], 16) & 1)
        else:
            budget = None if request.inner else self._sample(model.name)
            sampled = budget is not None
        if sampled:
            self._record(model, enqueue, request, parent, levels, incoming if context else "", budget)
        else:
            enqueue(request)

    def _sample(self, model: str) -> str | None:
        """If this request is the one in `trace_rate`, the scope whose `trace_count` it was taken from."""
        pace, budget = self._owner(model, "trace_rate"), self._owner(model, "trace_count")
        rate, left = self._scopes[pace]["trace_rate"], self._scopes[budget]["trace_count"]
        if not rate or not left:
            return None
        self._seen[pace] += 1
        if self._seen[pace] % rate:
            return None
        self._scopes[budget]["trace_count"] = max(left - 1, -1)
        self._unfinished[budget] += 1
        return budget

    def _record(
        self,
        model: ModelVersion,
        enqueue: Enqueue,
        request: Request,
        parent: Trace | None,
        levels: tuple[str, ...],
        traceparent: str,
        budget: str | None,
    ) -> None:
        assert self._sink is not None
        if self._options.mode != "triton":
            levels = ("TIMESTAMPS",)  # Spans hold no tensors.
        trace = Trace(next(self._ids), parent, levels, model.name, model.version, request.id, request.wire)

        def done() -> None:
            del self._open[context]
            if self._sink is not None:
                self._sink.finish(trace)
                if budget is not None and self._completes_set(model.name, budget):
                    self._sink.rotate()

        recording = Recording(trace, model, request, done)
        request.trace = context = self._sink.start(trace, traceparent)
        self._open[context] = trace
        recording.begin(enqueue)

    def _completes_set(self, model: str, budget: str) -> bool:
        owner = self._owner(model, "log_frequency")
        self._unfinished[budget] -= 1
        self._collected[owner] += 1
        spent = self._scopes[budget].get("trace_count") == 0 and not self._unfinished[budget]
        if spent or 0 < self._scopes[owner]["log_frequency"] <= self._collected[owner]:
            self._collected.clear()
            return True
        return False


def _open_sink(options: TraceOptions) -> tuple[Sink | None, dict[str, str]]:
    """Also returns the settings that only flags can set."""
    if options.mode == "opentelemetry":
        from despina.builtin.tracing.spans import Spans, shown_url

        batching = {key: str(value) for key, value in options.batching.items()}
        return Spans(options), {"trace_mode": options.mode, "url": shown_url(options.url), **batching}
    fixed = {"trace_file": options.file, "trace_mode": options.mode}
    if not options.file:
        return None, fixed
    from despina.builtin.tracing.file import TraceFile

    return TraceFile(options.file), fixed
