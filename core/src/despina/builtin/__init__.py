"""Despina's optional features. Each is a plugin, in `NAME/plugin.py`, that uses only public names."""
