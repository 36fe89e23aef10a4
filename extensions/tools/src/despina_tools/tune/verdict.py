"""A tuning run in words."""

from despina_tools.terminal import counted, number, plain
from despina_tools.tune.session import WORTHWHILE, Outcome
from despina_tools.tune.trials import Probe, Trial


def row_of(trial: Trial) -> str:
    if (best := trial.best) is None:
        return f"  {trial.point!s:<52}ruled out: {_error(trial)}"
    over = "" if trial.within_budget else "  over budget"
    return f"  {trial.point!s:<52}{number(best.throughput):>9} infer/s   p99 {number(best.p99_ms):>5} ms{over}"


def verdict_of(outcome: Outcome) -> str:
    current, winner = outcome.trials[0], outcome.winner
    assert winner.best is not None
    figures = _figures(winner.best)
    if not winner.within_budget:
        return (
            f"No setting keeps the p99 within {number(winner.budget_ms)} ms. The nearest is {winner.point}: {figures}."
        )
    passed_over = _passed_over(outcome)
    if winner is current:
        reason = passed_over or f"Nothing tried is more than {WORTHWHILE - 1:.0%} faster."
        return f"Keep the current config: {figures}. {reason}"
    against = "The current config misses the budget."
    if current.within_budget:
        against = f"That is {winner.score / current.score:.2f} times the current config's {number(current.score)}."
    clients = counted(winner.best.clients, "client")
    return f"Best: {winner.point}. It serves {figures}, to {clients}. {against} {passed_over}".rstrip()


def _passed_over(outcome: Outcome) -> str:
    """If another setting was shown with a clearly higher rate than the winner's, why it did not win."""
    shown = [
        (probe, trial)
        for trial in outcome.trials
        if trial is not outcome.winner
        for probe in (trial.confirmed, trial.first)
        if probe is not None and probe.throughput > outcome.winner.score * WORTHWHILE
    ]
    if not shown:
        return ""
    probe, trial = max(shown, key=lambda each: each[0].throughput)
    opening = f"With {trial.point}, it reached {number(probe.throughput)}/s"
    if trial.best is None:
        return f"{opening}, but then failed: {_error(trial)}"
    if probe.p99_ms > trial.budget_ms:
        return f"{opening}, but at a p99 of {number(probe.p99_ms)} ms, which is over the budget."
    if trial.confirmed is None:
        return f"{opening} in one short trial, which was not repeated."
    return f"{opening} at first, but {_figures(trial.confirmed)} when it was measured again."


def _figures(probe: Probe) -> str:
    return f"{number(probe.throughput)} inferences/s at a p99 of {number(probe.p99_ms)} ms"


def _error(trial: Trial) -> str:
    return plain(" ".join(trial.error.split()))[:300]
