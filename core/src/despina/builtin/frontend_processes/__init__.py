"""Parses requests and encodes responses in several processes, with --frontends."""
