"""Lets a forest take FP64 rows, though its trees are walked on FP32 values."""

import dataclasses
import functools
import logging
from pathlib import Path

import numpy as np

from despina.backend import Array
from despina_fil import kernels
from despina_fil.compiler import Kernel, compile_kernel
from despina_fil.source import Source

_NUMERIC = 1  # Treelite's type of node.


def rounding(source: Source) -> Source:
    """A source whose `prepare` rounds FP64 rows to FP32."""
    own = source.prepare or (lambda rows: rows)

    def prepare(rows: Array) -> Array:
        with np.errstate(over="ignore"):
            return own(rows.astype(np.float32))

    return dataclasses.replace(source, prepare=prepare)


def ranking(source: Source, cache: Path, logger: logging.Logger) -> Source:
    """A source whose `prepare` turns FP64 rows into FP32 rows that take the same paths. It changes the model."""
    own = source.prepare or np.copy
    thresholds, starts = _rank_thresholds(source)

    @functools.cache
    def kernel() -> Kernel:
        example = (thresholds, starts, np.zeros((2, 2)), np.zeros((2, 2), np.float32))
        return compile_kernel(kernels.fill_ranks, example, cache, logger)

    def prepare(rows: Array) -> Array:
        ranks = np.empty(rows.shape, np.float32)
        kernel()(thresholds, starts, np.ascontiguousarray(own(rows), np.float64), ranks)
        return ranks

    return dataclasses.replace(source, prepare=prepare)


def _rank_thresholds(source: Source) -> tuple[Array, Array]:
    """Replace each threshold by its rank among those of its feature, as `kernels.fill_ranks` counts.

    Returns the old ones, by column and in order, and where each column's start.
    """
    trees = [source.model.get_tree_accessor(index) for index in range(source.model.num_tree)]
    kinds, columns, values = (
        np.concatenate([tree.get_field(name) for tree in trees]) for name in ("node_type", "split_index", "threshold")
    )
    numeric = kinds == _NUMERIC
    if len(mixed := np.intersect1d(columns[numeric], columns[kinds > _NUMERIC])):
        raise ValueError(f"feature {mixed[0]} is split both as a number and as a category, which needs TYPE_FP32")
    # Complex numbers sort by their real part first.
    splits = columns[numeric].astype(np.complex128)
    splits.imag = values[numeric]
    distinct, places = np.unique(splits, return_inverse=True)
    starts = np.searchsorted(distinct.real, np.arange(source.model.num_feature + 1))
    values[numeric] = 2 * (places - starts[columns[numeric]]) + 1
    start = 0
    for tree in trees:
        end = start + len(tree.get_field("threshold"))
        tree.set_field("threshold", values[start:end])
        start = end
    return distinct.imag.copy(), starts
