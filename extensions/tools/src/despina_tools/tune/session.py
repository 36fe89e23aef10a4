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
_CONFIRMING_SHARE = 0.25


@dataclass(frozen=True)
class Outcome:
    trials: list[Trial]
    """In the order that they ran. The first is the current config."""
    winner: Trial
    out_of_time: bool


def tune(
    bench: Bench, candidates: Sequence[Point], limit: int, deadline: float, on_trial: Callable[[Trial], object]
) -> Outcome:
    """Try at most `limit` candidates, and end by `deadline`. The current config and one other are always measured."""
    seconds, search = deadline - time.monotonic(), Search(candidates)

    def search_deadline() -> float:
        """It leaves time to measure two settings again, unless that would take over half of the run."""
        return deadline - min(max(seconds * _CONFIRMING_SHARE, 2 * bench.repeat_seconds), seconds / 2)

    # The current config must not use up the time of the one that it is compared with.
    trials = [bench.trial(CURRENT, 8, deadline - seconds * 3 / 4, required=True)]
    on_trial(trials[0])
    while len(trials) <= limit and (point := search.next({each.point: each.score for each in trials[1:]})):
        required = len(trials) == 1
        if not required and time.monotonic() + bench.repeat_seconds > search_deadline():
            break
        trial = bench.trial(point, starting_clients(trials), search_deadline(), required=required)
        if not trial.probes and not trial.error:
            break
        trials.append(trial)
        on_trial(trial)
    leaders = sorted(trials[1:], key=lambda each: each.rank, reverse=True)[:_FINALISTS]
    # The two that decide the matter come first, in case the time runs out.
    current = trials[0]
    confirm(bench, [*leaders[:1], current, *leaders[1:]], deadline)
    # Against a rival that was measured again, a single measurement would win by luck.
    winner = max(leaders, key=lambda each: (each.within_budget, each.confirmed is not None, each.rank), default=current)
    if winner.rank <= (current.within_budget, current.rank[1] * WORTHWHILE):
        winner = current
    return Outcome(trials, winner, len(trials) <= min(limit, len(candidates)))


def starting_clients(trials: Sequence[Trial]) -> int:
    best = max(trials, key=lambda each: each.rank).best
    return best.clients if best else 1


def confirm(bench: Bench, trials: Sequence[Trial], deadline: float = math.inf) -> None:
    """Measure them again in turns, so that neither luck nor the machine's drift picks the winner."""
    entries = [(trial, best.clients, list[Probe]()) for trial in trials if (best := trial.best)]
    for _ in range(_ROUNDS):
        for index, (trial, clients, probes) in enumerate(entries):
            if trial.error or time.monotonic() + bench.repeat_seconds > deadline:
                continue
            if probe := _repeat_within_budget(bench, trial, clients, deadline):
                probes = [*(each for each in probes if each.clients == probe.clients), probe]
                entries[index], trial.confirmed = (trial, probe.clients, probes), middle(probes)
        entries.reverse()


def _repeat_within_budget(bench: Bench, trial: Trial, clients: int, deadline: float) -> Probe | None:
    """A probe that passed by luck needs a little less load. It gets that at once, while the setting is loaded."""
    probe = bench.repeat(trial, clients, deadline)
    for _ in range(_ROUNDS):
        if probe is None or probe.p99_ms <= trial.budget_ms or clients == 1:
            break
        if not probe.stalled:
            clients = max(1, math.floor(clients * min(0.9, 0.95 * trial.budget_ms / probe.p99_ms)))
        if (lighter := bench.repeat(trial, clients, deadline)) is None:
            # There is no time for another, but an earlier probe may show what the setting can serve.
            earlier = [trial.confirmed] if trial.confirmed else [p for p in trial.probes if p.clients < probe.clients]
            passed = [each for each in earlier if each.p99_ms <= trial.budget_ms]
            return max(passed, key=lambda each: each.throughput, default=probe)
        probe = lighter
    return probe
