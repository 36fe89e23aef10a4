"""Chooses the next setting to try. It does no I/O, so it can be run against a simulation.

A Gaussian process is fitted to the scores so far, and the candidate with the highest optimistic estimate goes next.
Settings interact (a delay helps only large batches), which misleads a search that moves one of them at a time.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from despina.backend import Array
from despina_tools.tune.space import Point

# How far apart, as a share of each axis, two settings are before one says little about the other.
_REACH = np.array([0.5, 4, 2.5, 2.5])
_SPREAD = 0.25  # The expected variation of scores, as a share of the best.
_NOISE = 0.04
_OPTIMISM = 2.0
# A fairly large batch: with no delay in one instance that has every thread, then with one in many that have one each.
_OPENINGS = np.array([[0.7, 0, 0, 1], [0.7, 1, 1, 0]])


def default_trials(candidates: int) -> int:
    return min(candidates, max(candidates // 4, 6), 30)


class Search:
    """Holds the candidates as points in a unit cube. `tune` asks it for the `next` one after each trial."""

    def __init__(self, candidates: Sequence[Point]) -> None:
        self._candidates = list(candidates)
        axes = zip(*((p.batch, p.delay_us, p.instances, p.threads) for p in candidates), strict=True)
        self._places = np.array([_ranks(axis) for axis in axes]).T

    def next(self, scores: Mapping[Point, float]) -> Point | None:
        """`scores` are those of the candidates that were tried: higher is better, and 0 is a failure."""
        tried = np.array([point in scores for point in self._candidates])
        if tried.all():
            return None
        values = np.array([scores[point] for point in self._candidates if point in scores])
        if values.size and not values.any():
            # Until something works, the simplest setting is the likeliest to.
            promise = -self._places.sum(axis=1)
        elif values.size < len(_OPENINGS):
            promise = -np.abs(self._places - _OPENINGS[values.size]).sum(axis=1)
        else:
            mean, deviation = self._estimate(self._places[tried], values / values.max())
            promise = mean + _OPTIMISM * deviation
        return self._candidates[int(np.where(tried, -math.inf, promise).argmax())]

    def _estimate(self, known: Array, values: Array) -> tuple[Array, Array]:
        across = _kernel(self._places, known)
        weights = np.linalg.solve(_kernel(known, known) + _NOISE**2 * np.eye(len(known)), across.T).T
        variance = _SPREAD**2 - (weights * across).sum(axis=1)
        return values.mean() + weights @ (values - values.mean()), np.sqrt(variance.clip(0))


def _ranks(values: Sequence[int | None]) -> list[float]:
    order = sorted({value or 0 for value in values})
    return [order.index(value or 0) / max(len(order) - 1, 1) for value in values]


def _kernel(a: Array, b: Array) -> Array:
    """Matérn 3/2, which allows for a knee."""
    distance = math.sqrt(3) * np.linalg.norm((a[:, None] - b[None]) / _REACH, axis=2)
    return np.asarray(_SPREAD**2 * (1 + distance) * np.exp(-distance))
