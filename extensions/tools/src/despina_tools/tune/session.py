"""A whole tuning run: the current config, the search, and a second measurement of the best few."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from despina_tools.tune.search import Search
from despina_tools.tune.space import CURRENT, Point
from despina_tools.tune.trials import Bench, Probe, Trial, middle

WORTHWHILE = 1.05
"""A smaller gain over the current config is within the noise."""
_FINALISTS = 3
_ROUNDS = 3
_SEARCH_SHARE = 0.75


@dataclass(frozen=True)
class Outcome:
    trials: list[Trial]
    """In the order that they ran. The first is the current config."""
    winner: Trial
    out_of_time: bool


def tune(
    bench: Bench, candidates: Sequence[Point], limit: int, seconds: float, on_trial: Callable[[Trial], object]
) -> Outcome:
    """Try at most `limit` candidates."""
    start = time.monotonic()
    deadline, search = start + seconds * _SEARCH_SHARE, Search(candidates)
    trials = [bench.trial(CURRENT, 8, deadline)]
    on_trial(trials[0])
    while len(trials) <= limit and (point := search.next({each.point: each.score for each in trials[1:]})):
        now = time.monotonic()
        if len(trials) > 1 and now + (now - start) / len(trials) > deadline:
            break
        trials.append(bench.trial(point, starting_clients(trials), deadline))
        on_trial(trials[-1])
    finalists = [trials[0], *sorted(trials[1:], key=lambda each: each.rank, reverse=True)[:_FINALISTS]]
    confirm(bench, finalists, start + seconds)
    current, winner = trials[0], max(finalists, key=lambda each: each.rank)
    if current.rank[0] == winner.rank[0] and winner.rank[1] <= current.rank[1] * WORTHWHILE:
        winner = current
    return Outcome(trials, winner, len(trials) <= min(limit, len(candidates)))


def starting_clients(trials: Sequence[Trial]) -> int:
    best = max(trials, key=lambda each: each.rank).best
    return best.clients if best else 1


def confirm(bench: Bench, trials: Sequence[Trial], deadline: float = math.inf) -> None:
    """Measure them again in turns, so that neither luck nor the machine's drift picks the winner."""
    entries = [(trial, best.clients, list[Probe]()) for trial in trials if (best := trial.best)]
    for _ in range(_ROUNDS):
        if time.monotonic() > deadline:
            break
        for trial, clients, probes in entries:
            if probe := bench.repeat(trial, clients, 2 * bench.interval):
                probes.append(probe)
        entries.reverse()
    for trial, _, probes in entries:
        if probes:
            trial.confirmed = middle(probes)
        # A probe that passed by luck needs a little less load. Stopping here would rule out a setting that works.
        until = math.inf if any(probe.p99_ms <= trial.budget_ms for probe in trial.probes) else deadline
        for _ in range(_ROUNDS):
            best = trial.best
            if best is None or trial.within_budget or best.clients == 1 or time.monotonic() > until:
                break
            trial.probes.append(best)
            fewer = max(1, math.floor(best.clients * min(0.9, 0.95 * trial.budget_ms / best.p99_ms)))
            trial.confirmed = bench.repeat(trial, fewer, 2 * bench.interval)
