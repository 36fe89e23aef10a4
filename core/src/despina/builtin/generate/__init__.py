"""Triton's generate and generate_stream routes, which take flat JSON."""
