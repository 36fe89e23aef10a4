"""Prometheus metrics on a port of their own, under Triton's names where it has them."""
