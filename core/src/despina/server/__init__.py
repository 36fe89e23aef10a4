"""Puts a server together: its plugins, its options, its log, an engine, and the frontends before it."""
