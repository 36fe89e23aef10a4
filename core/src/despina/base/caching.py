"""A way for a function under `functools.lru_cache` to decide, once it has a result, that it should not be stored."""

from typing import Any


class NotKept(Exception):
    """Raise it in place of returning `result`, which the caller then takes from here."""

    def __init__(self, result: Any) -> None:
        self.result = result
