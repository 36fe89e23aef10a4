"""Despina's backend for Transformers and Sentence Transformers models."""
