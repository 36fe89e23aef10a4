"""Finds each contender's best setting for a task in a short trial, then measures those in alternating rounds."""

import collections
import math
import sys
from collections.abc import Mapping

from benchmarks.generator import Stuck
from benchmarks.method import alternate
from benchmarks.peers.contender import Setting, Settings
from benchmarks.peers.results import Cell, Row
from benchmarks.peers.tasks import Task

_PATIENCE_SECONDS = 20


class Race:
    def __init__(self, contenders: Mapping[str, Settings], rounds: int, seconds: float, trial: float) -> None:
        self.contenders, self.rounds, self.seconds, self.trial = contenders, rounds, seconds, trial
        self._rates: dict[Setting, float] = {}
        self._stuck = collections.Counter[str]()

    def row(self, task: Task) -> Row:
        cells = {name: Cell() for name, settings in self.contenders.items() if task.name in settings}
        best = {}
        for name, cell in cells.items():
            settings = {setting.label: setting for setting in self.contenders[name][task.name]}
            for label, setting in settings.items():
                if rate := self._attempt(name, task, setting, self.trial, cell):
                    cell.trial[label] = rate
            if cell.trial:
                cell.setting = max(cell.trial, key=cell.trial.__getitem__)
                best[name] = settings[cell.setting]

        def measure(name: str) -> float:
            return self._attempt(name, task, best[name], self.seconds, cells[name])

        for name, rates in alternate(best, measure, self.rounds).items():
            if all(rates):
                cells[name].rates = list(rates)
        return Row(task.name, task.about, task.connections, cells)

    def _attempt(self, name: str, task: Task, setting: Setting, seconds: float, cell: Cell) -> float:
        """The rate, or 0 for a failure, which costs no other contender anything."""
        if self._stuck[name] >= 2:
            cell.errors.append(f"{setting.label}: not tried, since {name} had stopped answering twice")
            return 0
        try:
            return self._measure(setting, task.connections, seconds)
        except Exception as error:
            self._stuck[name] += isinstance(error, Stuck | TimeoutError)
            cell.errors.append(f"{setting.label}: {error}")
            print(f"{name} failed on {task.name}, {cell.errors[-1]}", file=sys.stderr)
            return 0

    def _measure(self, setting: Setting, connections: int, seconds: float) -> float:
        """Runs that end too soon only warm the server up, and tell how many requests the next one needs."""
        limit = _PATIENCE_SECONDS + 3 * seconds
        if setting not in self._rates:
            self._rates[setting] = setting.run(2 * connections, limit)
        while True:
            requests = connections * math.ceil(self._rates[setting] * seconds / connections)
            rate = self._rates[setting] = setting.run(requests, limit)
            if requests / rate >= seconds * 0.6:
                return rate
