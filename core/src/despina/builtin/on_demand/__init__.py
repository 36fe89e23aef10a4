"""Loads a model at its first request, and unloads models that are idle or over the memory budget."""
