"""Judges each call as it ends, and then holds the server's own counts against what the clients saw."""

import collections
import contextlib
import itertools
import math
import re
import time
from dataclasses import dataclass

import numpy as np

_EXAMPLES = 5


@dataclass
class Fault:
    kind: str
    target: str
    began: float
    ended: float = math.inf


class Ledger:
    def __init__(self):
        self.findings = collections.defaultdict(list)
        """Examples of each kind of thing that went wrong. Empty if nothing did."""
        self.outcomes = collections.Counter()
        self.answered = collections.Counter()
        self.responses = 0
        self.faults = []
        self._open_books()

    def _open_books(self):
        self._least, self._most = collections.Counter(), collections.Counter()
        self._ran = set()

    def find(self, kind, detail):
        if len(self.findings[kind]) < _EXAMPLES:
            self.findings[kind].append(detail)

    @contextlib.contextmanager
    def fault(self, kind, target=""):
        """While this is open, the fault explains the failures that it can cause."""
        self.faults.append(fault := Fault(kind, target, time.monotonic()))
        try:
            yield
        finally:
            fault.ended = time.monotonic()

    def _during(self, kind, since, target=""):
        return any(each.kind == kind and each.target == target and each.ended >= since for each in self.faults)

    def judge(self, call, expected, *, cancelled, connected_since, since=None, after_failure=False):
        """`expected` goes from editions to all of the call's outputs. `since` is when its sequence began."""
        name = f"request {call.id} to '{call.model.name}'"
        if call.ends > 1 or call.strays:
            self.find("doubled", f"{name} ended {call.ends} times; responses to no request: {call.strays}")
        if call.errors:
            outcome = self._explain(call, since or call.sent, after_failure)
        elif call.ends:
            outcome = "answered"
        elif call.broken:
            outcome = "frontend killed" if self._during("frontend killed", connected_since) else "unexplained"
        else:
            outcome = "cancelled" if cancelled else "lost"
        if outcome in ("unexplained", "lost"):
            self.find(outcome, f"{name}: {call.errors or call.broken or 'no end came'}")
        self._compare(name, call, expected, whole=outcome == "answered")
        self._count(call, outcome)
        return outcome

    def _explain(self, call, since, after_failure):
        message = call.errors[0]
        if "--max-pending-requests" in message and self._during("overload", call.sent):
            return "overloaded"
        if "Exceeds maximum queue size" in message and self._during("overload", call.sent):
            return "queue full"
        killed = re.search(r"the worker of instance '(([a-z]+)[_\d]+)' was killed by SIGKILL", message)
        involved = killed and killed[2] in [part.name for part in call.model.parts]
        if involved and self._during("worker killed", since, killed[1]):
            return "worker killed"
        return "sequence broken" if after_failure and "sequence" in message else "unexplained"

    def _compare(self, name, call, expected, whole):
        self.responses += len(call.answers)
        if strangers := {answer[:2] for answer in call.answers} - {(call.id, call.model.name)}:
            self.find("crossed", f"{name} got the responses of {strangers}")
        got = [y for _, _, y in call.answers]
        possible = [
            {number % len(part.editions) for number in range(loaded, part.written + 1)}
            for part, loaded in zip(call.model.parts, call.loaded, strict=True)
        ]
        for editions in itertools.product(*possible):
            wanted = expected(*editions)
            if len(got) > len(wanted) or (whole and len(got) < len(wanted)):
                kind = "doubled" if len(got) > len(wanted) else "lost"
                return self.find(kind, f"{name} got {len(got)} responses for {len(wanted)}")
            if all(map(np.array_equal, got, wanted)):
                return None
        return self.find("crossed", f"{name} got {got[:3]} for {wanted[:3]}, with editions {possible}")

    def _count(self, call, outcome):
        """Note the least and the most that the call may have added to each of the server's counters."""
        self.outcomes[outcome] += 1
        names = [part.name for part in call.model.parts]
        certain, possible = [], []
        if outcome == "answered":
            self.answered[names[0]] += 1
            self._ran.update((part.name, call.id) for part in call.model.parts if part.journals)
            certain = list(itertools.product(names, ("succeeded", "ended")))
        elif outcome == "overloaded":
            certain = [("server", "refused")]
            # One that was dropped for a lighter user's request had reached its model.
            possible = list(itertools.product(names, ("succeeded", "ended")))
        elif call.errors:
            certain = [(names[0], "ended")]
            possible = list(itertools.product(names[1:], ("succeeded", "ended")))
        else:
            possible = [*itertools.product(names, ("succeeded", "ended")), ("server", "refused")]
        self._least.update(certain)
        self._most.update(certain + possible)

    def expect_restart(self, model):
        self._least[model, "restarts"] += 1
        self._most[model, "restarts"] += 1

    def may_have_been_refused(self, count=1):
        self._most["server", "refused"] += count

    def disagreements(self, added, *, frontend_killed):
        """`added` is what each counter has gained. A frontend that is killed takes its latest refusals with it."""
        for key in sorted({*added, *self._most}):
            if key[0].startswith("bad_"):
                continue  # A bad neighbour does not count its requests.
            least = 0 if frontend_killed and key == ("server", "refused") else self._least[key]
            if not least <= added[key] <= self._most[key]:
                yield f"{' '.join(key)}: the server counted {added[key]}, and the clients {least} to {self._most[key]}"

    def close_books(self, added, journal, *, frontend_killed):
        for disagreement in self.disagreements(added, frontend_killed=frontend_killed):
            self.find("miscounted", disagreement)
        runs = collections.Counter(tuple(line.split()) for line in journal.splitlines())
        for (model, request), count in runs.items():
            if count > 1:
                self.find("doubled", f"'{model}' ran request {request} {count} times")
        for model, request in self._ran - runs.keys():
            self.find("crossed", f"request {request} was answered, but '{model}' never ran it")
        self._open_books()
