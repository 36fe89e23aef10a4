"""Finds the installed plugins, and calls their hooks."""
