"""Which versions share a worker process, and whose fault it was when one dies.

Sharing has a price: a load or a restart in the process makes the others wait. So each version has a worker to itself
while there are few, and only further ones move in with others.
"""

import collections
import itertools
from typing import Protocol

from despina.base.cgroups import usable_memory
from despina.base.tasks import Signal, Tasks
from despina.base.timers import Timer
from despina.hosting.child import SharedChild

_MOST_WORKERS, _MOST_FOR_A_GPU = 8, 4
_MEMORY_FOR_A_WORKER = 1 << 30
_LONGEST_TRIALS = 30.0  # Seconds that the other instances wait for suspects to run alone.


class Member(Protocol):
    """What a `SharedWorker` knows of an instance's host. `SharedHost` describes each."""

    tenant: "Tenant"
    lost: str
    was_busy: bool
    was_killer: bool
    abandoned: bool

    @property
    def attached(self) -> bool: ...

    def recover(self, reason: str, *, fail: bool) -> None: ...


class SharedWorker:
    """Owns a process in which instances are threads, and the one that replaces it when it dies.

    The instance that was alone at work then, or that asked for the kill, is guilty: its batch fails, and its version
    gets a process of its own. The others start again and lose nothing. If several were at work, they are suspects. Each
    in turn repeats its work while all others wait, so that the guilty one is alone at the next crash.
    """

    def __init__(self, name: str, changes: Signal) -> None:
        self._name = name
        self._changes = changes
        self._child: SharedChild | None = None
        self._one_was_closing = False
        """Whether the process died while an instance was closing, which may have been the cause."""
        self._trials_end = Timer(self._end_trials)
        self.members: set[Member] = set()
        self.loading: set[Tenant] = set()
        """Versions whose load keeps the process alive between two instances."""
        self.suspects: collections.deque[Member] = collections.deque()
        self.takes_others = True
        self.last_used = 0.0
        """When a loaded version last gave it a batch, or 0."""

    @property
    def in_use(self) -> bool:
        return bool(self.members or self.loading)

    def holds_only(self, tenant: "Tenant") -> bool:
        return all(member.tenant is tenant for member in self.members) and self.loading <= {tenant}

    def may_work(self, member: Member) -> bool:
        if self._child is not None and self._child.ended.is_set() and any(each.attached for each in self.members):
            return False  # Its death has yet to be judged.
        return not any(each.lost for each in self.members) and (not self.suspects or self.suspects[0] is member)

    def child(self) -> SharedChild:
        """The running process, which is started if there is none."""
        if self._child is None or self._child.ended.is_set():
            self._child = SharedChild(self._name)
        return self._child

    def leave(self, member: Member) -> SharedChild | None:
        """Returns the process if that now ends."""
        self.members.discard(member)
        if self._child is not None and self._child.ended.is_set() and (member.attached or member.lost):
            self._one_was_closing = True
        self.acquit(member)
        return self.review()

    def review(self) -> SharedChild | None:
        """Act on a change in the members. Returns the process if that now ends."""
        self._changes.notify()
        if any(each.lost for each in self.members) and not any(each.attached for each in self.members):
            self._judge()
        if (child := self._child) is None:
            return None
        if not self.in_use:
            self._child, self._one_was_closing = None, False
            child.dismiss()
            return child
        if self.members and all(each.abandoned for each in self.members):
            child.kill()
            return child
        return None

    def _judge(self) -> None:
        lost = [each for each in self.members if each.lost]
        busy = [each for each in lost if each.was_busy]
        in_doubt, self._one_was_closing = self._one_was_closing, False
        guilty = [each for each in lost if each.was_killer] or (busy if len(busy) == 1 and not in_doubt else [])
        self._end_trials()
        for each in guilty:
            each.tenant.keep_apart(self)
        if not guilty and busy:
            self.suspects.extend(busy)
            self._trials_end.start(_LONGEST_TRIALS)
        # With nobody to blame it may well die again, so each instance's supervisor paces the restarts.
        dead = guilty if guilty or busy or in_doubt else lost
        reasons = {each: each.lost for each in lost}
        for each in lost:
            each.lost = ""
        for each in lost:
            each.recover(reasons[each], fail=each in dead)

    def acquit(self, member: Member) -> None:
        """It has done its work alone, and the process lives."""
        if member in self.suspects:
            self.suspects.remove(member)
            self._changes.notify()
        if not self.suspects:
            self._trials_end.cancel()

    def _end_trials(self) -> None:
        self.suspects.clear()
        self._trials_end.cancel()
        self._changes.notify()


class WorkerPool:
    """Owns an engine's shared workers: some for each backend's CPU models, and some for each GPU."""

    def __init__(self, limit: int) -> None:
        """`limit` is how many of each sort there may be, or 0 to go by the machine's memory."""
        self._limit = limit or max(2, min(_MOST_WORKERS, usable_memory() // _MEMORY_FOR_A_WORKER))
        self._gpu_limit = limit or min(self._limit, _MOST_FOR_A_GPU)
        self._workers: dict[str | int, list[SharedWorker]] = {}
        self.numbers = itertools.count()
        self.changes = Signal()
        """An instance that waits for its turn in a worker may have got it."""
        self.tasks = Tasks()

    def choose(self, sort: str | int, name: str) -> SharedWorker:
        """A worker for a version that is named `name`. `sort` is its backend's name, or the index of its GPU."""
        workers = [each for each in self._workers.get(sort, ()) if each.in_use and each.takes_others]
        self._workers[sort] = workers
        idlest = min(workers, key=lambda each: (each.last_used, len(each.members)), default=None)
        if isinstance(sort, int):
            # Kernels overlap only within a process, so models join one for as long as that makes nobody wait.
            joins = len(workers) >= self._gpu_limit or (idlest is not None and not idlest.last_used)
        else:
            joins = len(workers) >= self._limit
        if joins and idlest is not None:
            return idlest
        workers.append(SharedWorker(f"GPU {sort}" if isinstance(sort, int) else name, self.changes))
        return workers[-1]


class Tenant:
    """One load of a version, as the pool sees it. Its instances on one device always have the same worker."""

    def __init__(self, pool: WorkerPool, name: str, backend: str, *, on_gpu: bool, apart: bool) -> None:
        """Without `on_gpu`, every instance counts as on the CPU. With `apart`, it shares with no other version."""
        self.pool = pool
        self.number = next(pool.numbers)
        self.loading = True
        self._name = name
        self._backend = backend
        self._on_gpu = on_gpu
        self._apart = apart
        self._workers: dict[str | int, SharedWorker] = {}

    def worker_for(self, gpu: int | None) -> SharedWorker:
        sort = gpu if gpu is not None and self._on_gpu else self._backend
        worker = self._workers.get(sort)
        if worker is None or not worker.in_use:
            worker = SharedWorker(self._name, self.pool.changes) if self._apart else self.pool.choose(sort, self._name)
            self._workers[sort] = worker
            if self.loading:
                worker.loading.add(self)
        return worker

    def keep_apart(self, worker: SharedWorker) -> None:
        """It has ended this worker's process. From now on it shares with no other version."""
        self._apart = True
        if worker.holds_only(self):
            worker.takes_others = False
        else:
            worker.loading.discard(self)
            self._workers = {sort: each for sort, each in self._workers.items() if each is not worker}

    def loaded(self) -> None:
        """Its load has ended, well or badly."""
        self.loading = False
        for worker in self._workers.values():
            worker.loading.discard(self)
            worker.review()
