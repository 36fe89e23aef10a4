"""Samples requests and records what happened to them, in Triton's trace file or as OpenTelemetry spans."""

from despina.builtin.tracing.settings import TraceSettings
from despina.builtin.tracing.tracer import Tracer

__all__ = ["TraceSettings", "Tracer"]
