"""Traces as OpenTelemetry spans, named as Triton names them, and sent over OTLP by the SDK's own thread."""

import os
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from despina.builtin.tracing.settings import TraceOptions
from despina.builtin.tracing.trace import Stamp, Trace
from despina.plugins.errors import Unavailable

try:
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON
    from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise Unavailable("the opentelemetry trace mode needs the 'otel' extra: pip install './core[otel]'") from None

_EVENTS = 60  # Kept from each end of a long stream. The SDK would drop the first ones.
_CLOSING = 5  # Seconds to wait at shutdown for a collector that may be down.


class _OpenSpans(NamedTuple):
    """The spans of a trace that has not finished: the frontend's, if it came through one, and the model's."""

    outer: Span | None
    model: Span
    epoch: int
    """Add it to a monotonic time to get the time of day."""


class Spans:
    """The `Sink` of the `opentelemetry` trace mode. It owns a tracer provider and its exporter."""

    def __init__(self, options: TraceOptions) -> None:
        resource = Resource.create(options.resource)
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "triton-inference-server"}))
        # Not the global provider, which belongs to the program that embeds the server.
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        processor = BatchSpanProcessor(
            OTLPSpanExporter(options.url or None),
            max_queue_size=options.batching["bsp_max_queue_size"],
            schedule_delay_millis=options.batching["bsp_schedule_delay"],
            max_export_batch_size=options.batching["bsp_max_export_batch_size"],
        )
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("despina")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, trace: Trace, traceparent: str) -> str:
        epoch = time.time_ns() - time.monotonic_ns() if trace.parent is None else trace.parent.state.epoch
        context = self._propagator.extract({"traceparent": traceparent}, Context())
        outer = None
        if trace.outer:
            outer = self._tracer.start_span(
                "InferRequest", context, SpanKind.SERVER, start_time=epoch + trace.outer[0][1]
            )
            context = set_span_in_context(outer, context)
        attributes: dict[str, str | int] = {
            "triton.model_name": trace.model,
            "triton.model_version": int(trace.version),
            "triton.trace_id": trace.id,
            "triton.trace_parent_id": 0 if trace.parent is None else trace.parent.id,
            **({"triton.request_id": trace.request_id} if trace.request_id else {}),
        }
        model = self._tracer.start_span(
            trace.model, context, attributes=attributes, start_time=epoch + trace.stamps[0][1]
        )
        trace.state = _OpenSpans(outer, model, epoch)
        ids = model.get_span_context()
        # With OTEL_SDK_DISABLED a span has no ids of its own, and each open trace needs a different answer.
        return f"00-{ids.trace_id:032x}-{ids.span_id if model.is_recording() else trace.id:016x}-01"

    def finish(self, trace: Trace) -> None:
        outer, model, epoch = trace.state
        if trace.compute:
            compute = self._tracer.start_span(
                "compute",
                set_span_in_context(model, Context()),
                attributes={"despina.batch_size": trace.batch_size},
                start_time=epoch + trace.compute[0][1],
            )
            _end(compute, trace.compute, epoch, "")
        _end(model, trace.stamps, epoch, trace.error)
        if outer is not None:
            _end(outer, trace.outer, epoch, trace.error, trace.stamps[-1][1])

    def rotate(self) -> None:
        pass

    def close(self, rotate: bool) -> None:
        closing = threading.Thread(target=self._provider.shutdown, name="despina-trace", daemon=True)
        closing.start()
        closing.join(_CLOSING)


def _end(span: Span, stamps: Sequence[Stamp], epoch: int, error: str, earliest: int = 0) -> None:
    kept = stamps if len(stamps) <= 2 * _EVENTS else [*stamps[:_EVENTS], *stamps[-_EVENTS:]]
    for name, moment in kept:
        span.add_event(name, timestamp=epoch + moment)
    if error:
        span.set_status(StatusCode.ERROR, error.encode(errors="replace").decode())
    span.end(epoch + max(stamps[-1][1], earliest))


def shown_url(url: str) -> str:
    """Where spans go, without the parts of a URL that can hold a secret."""
    base = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT", "http://localhost:4318").rstrip("/")
    parts = urlsplit(url or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or f"{base}/v1/traces")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
