"""Lets a forest take FP64 rows, though its trees are walked on FP32 values."""

import dataclasses

import numpy as np

from despina.backend import Array
from despina_fil.source import Source

_NUMERIC = 1  # Treelite's type of node.


def for_fp64(source: Source) -> Source:
    """A source whose `prepare` turns FP64 rows into FP32 rows that take the same paths. It changes the model."""
    own = source.prepare or (lambda rows: rows)
    if not source.double:
        return dataclasses.replace(source, prepare=lambda rows: own(_rounded(rows)))
    thresholds = _rank_thresholds(source)

    def prepare(rows: Array) -> Array:
        rows = own(rows)
        # What is left as it is holds categories, whose fractions do not count.
        ranks = _rounded(np.floor(rows))
        for column, known in thresholds.items():
            ranks[:, column] = _rank(known, rows[:, column])
        ranks[np.isnan(rows)] = np.nan
        return ranks

    return dataclasses.replace(source, prepare=prepare)


def _rounded(rows: Array) -> Array:
    with np.errstate(over="ignore"):
        return rows.astype(np.float32)


def _rank(thresholds: Array, values: Array) -> Array:
    """Small whole numbers that compare as the values do: odd on a threshold, and even between two."""
    ranks: Array = np.searchsorted(thresholds, values, "left") + np.searchsorted(thresholds, values, "right")
    return ranks


def _rank_thresholds(source: Source) -> dict[int, Array]:
    """Replace each threshold by its rank among those of its feature. Returns the old ones, by column and in order."""
    trees = [source.model.get_tree_accessor(index) for index in range(source.model.num_tree)]
    kinds, columns, values = (
        np.concatenate([tree.get_field(name) for tree in trees]) for name in ("node_type", "split_index", "threshold")
    )
    thresholds = {}
    for column in np.unique(columns[kinds == _NUMERIC]).tolist():
        splits = (columns == column) & (kinds == _NUMERIC)
        if np.any((columns == column) & (kinds > _NUMERIC)):
            raise ValueError(f"feature {column} is split both as a number and as a category, which needs TYPE_FP32")
        thresholds[column] = np.unique(values[splits])
        values[splits] = _rank(thresholds[column], values[splits])
    start = 0
    for tree in trees:
        end = start + len(tree.get_field("threshold"))
        tree.set_field("threshold", values[start:end])
        start = end
    return thresholds
