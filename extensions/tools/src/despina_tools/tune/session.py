"""A whole tuning run: the current config, the search, and a second measurement of the best few."""

import dataclasses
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
    """Try each variant, then at most `limit` candidates on the best, and end by `deadline`.

    The current config and one other setting are always measured.
    """
    seconds = deadline - time.monotonic()
    # The current config must not use up the time of the one that it is compared with.
    trials = [bench.trial(CURRENT, 8, deadline - seconds * 3 / 4, required=True)]
    on_trial(trials[0])

    def attempt(point: Point) -> bool:
        """False if there is no time for it. Up to half of the run is kept for measuring two settings again."""
        needed = bench.repeat_seconds(CURRENT) + bench.repeat_seconds(point)
        until, required = deadline - min(max(seconds * _CONFIRMING_SHARE, needed), seconds / 2), len(trials) == 1
        if not required and time.monotonic() + bench.repeat_seconds(point) > until:
            return False
        trial = bench.trial(point, starting_clients(trials), until, required=required)
        if trial.probes or trial.error:
            trials.append(trial)
            on_trial(trial)
        return trials[-1] is trial

    in_time = all(attempt(Point(variant=label)) for label in bench.loader.variants if label)
    if candidates and in_time:
        variant, search, scores = _choose(trials[0], trials[1:]).point.variant, Search(candidates), dict[Point, float]()
        while len(scores) < limit and (point := search.next(scores)):
            if not (in_time := attempt(dataclasses.replace(point, variant=variant))):
                break
            scores[point] = trials[-1].score
    leaders = sorted(trials[1:], key=lambda each: each.rank, reverse=True)[:_FINALISTS]
    # The two that decide the matter come first, in case the time runs out.
    confirm(bench, [*leaders[:1], trials[0], *leaders[1:]], deadline)
    return Outcome(trials, _choose(trials[0], leaders), not in_time)


def _choose(current: Trial, rivals: Sequence[Trial]) -> Trial:
    # Against a rival that was measured again, a single measurement would win by luck.
    best = max(rivals, key=lambda each: (each.within_budget, each.confirmed is not None, each.rank), default=current)
    return best if best.rank > (current.within_budget, current.rank[1] * WORTHWHILE) else current


def starting_clients(trials: Sequence[Trial]) -> int:
    best = max(trials, key=lambda each: each.rank).best
    return best.clients if best else 1


def confirm(bench: Bench, trials: Sequence[Trial], deadline: float = math.inf) -> None:
    """Measure them again in turns, so that neither luck nor the machine's drift picks the winner."""
    entries = [(trial, best.clients, list[Probe]()) for trial in trials if (best := trial.best)]
    for _ in range(_ROUNDS):
        for index, (trial, clients, probes) in enumerate(entries):
            if trial.error or time.monotonic() + bench.repeat_seconds(trial.point) > deadline:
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
