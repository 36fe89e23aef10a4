"""Answers a repeated request from memory or from Redis."""
