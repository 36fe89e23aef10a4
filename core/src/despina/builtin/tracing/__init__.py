"""Samples requests and records what happened to them, in Triton's trace file or as OpenTelemetry spans."""
