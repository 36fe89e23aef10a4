"""Triton's `checksum` repository agent."""
