"""What the comparison needs of a server, and the bare runtime in the same form."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import bare, workloads
from benchmarks.peers.tasks import Task


@dataclass(frozen=True, eq=False)
class Setting:
    """One way in which a contender can run one task."""

    label: str
    run: Callable[[int, float], float]
    """Makes so many requests within so many seconds, checks their answers, and returns their rate."""


Settings = Mapping[str, Sequence[Setting]]
"""By the name of their task."""

Start = Callable[[Sequence[Task], Path, int], contextlib.AbstractContextManager[Settings]]
"""Starts a contender for these tasks, in this folder, on this core. It uses the core only while a setting runs."""


@contextlib.contextmanager
def bare_runtime(tasks: Sequence[Task], folder: Path, core: int) -> Iterator[Settings]:
    """ONNX Runtime called in a loop, on batches no larger than the task's clients could fill."""

    def run(session: Any, turns: list[list[bare.Batch]], size: int, rows: int, limit: float) -> float:
        chosen = itertools.islice(itertools.cycle(turns), rows // size)
        return bare.rate(session, [batch for turn in chosen for batch in turn], core)

    def setting(task: Task, session: Any, size: int) -> Setting:
        """At each turn, `size` requests are waiting, and those of one shape share a batch."""
        samples = itertools.cycle(task.samples)
        waiting = (itertools.islice(samples, size) for _ in range(len(task.samples) // size))
        turns = [[bare.join(group) for group in bare.by_shape(each)] for each in waiting]
        return Setting(f"batches of {size}", functools.partial(run, session, turns, size))

    def settings(task: Task, session: Any) -> list[Setting]:
        return [setting(task, session, size) for size in (1, task.connections // 2, task.connections)]

    yield {task.name: settings(task, workloads.session(task.model)) for task in tasks if task.model}
