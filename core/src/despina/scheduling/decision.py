"""The dynamic batcher's rule for where to cut a queue."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar


class Candidate(Protocol):
    """Something that waits for a place in a batch, such as a request."""

    rows: int
    key: Hashable
    arrived: int


C = TypeVar("C", bound=Candidate)


class BatchRule(NamedTuple):
    max_rows: int
    preferred: Collection[int]
    """The numbers of rows that are worth running at once."""
    delay: int
    """How many nanoseconds a candidate may wait for its batch to grow."""

    @classmethod
    def from_config(cls, batching: Mapping[str, Any], max_batch_size: int) -> "BatchRule":
        """`batching` is a config's `dynamic_batching`, or a block with the same fields."""
        max_rows = max(1, max_batch_size)
        preferred = frozenset(batching.get("preferred_batch_size") or [max_rows])
        return cls(max_rows, preferred, batching.get("max_queue_delay_microseconds", 0) * 1000)


def cut_batch(queue: Iterable[C], now: int, rule: BatchRule, *, more: bool = False) -> tuple[list[C], str, int | None]:
    """Cut a batch from the front of `queue`. `more` says that other requests wait which cannot join these.

    Returns the batch and why it was cut there; or nothing, and the time at which the delay will cut it.
    """
    max_rows, preferred, delay = rule
    top = max(preferred) if preferred else 0
    batch: list[C] = []
    rows = 0
    cut = cut_rows = 0  # The candidates and rows up to the largest preferred size, or just short of passing it.
    blocked = "shape" if more else ""  # Why the batch cannot grow, if it cannot.
    key = None
    for candidate in queue:
        total = rows + candidate.rows
        if not batch:
            key = candidate.key
        else:
            if not cut and total > top:
                cut, cut_rows = len(batch), rows
            if total > max_rows or candidate.key != key:
                blocked = "shape" if candidate.key != key else "full"
                break
        batch.append(candidate)
        rows = total
        if rows in preferred:
            cut, cut_rows = len(batch), rows
    if not batch:
        return [], "", None
    due = min([candidate.arrived for candidate in batch]) + delay if delay else None
    late = due is not None and now >= due
    if cut and not late:
        if cut_rows == max_rows:
            return batch[:cut], "full", None
        if blocked and cut == len(batch) and cut_rows not in preferred:
            return batch, blocked, None
        return batch[:cut], "preferred", None
    if rows >= max_rows:
        return batch, "full", None
    if blocked:
        return batch, blocked, None
    if late:
        return batch, "delay", None
    if rows >= top:
        return batch, "preferred", None
    if not delay:
        return batch, "idle", None
    return [], "", due
