"""A loaded forest, and its predictions and Shapley values on the CPU."""

import copy
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from despina.backend import Array
from despina_fil import kernels
from despina_fil.compiler import compile_kernel
from despina_fil.layout import Trees, pack
from despina_fil.source import Source

Predictor = Callable[[Array], Array]


class Forest:
    """Holds nothing that a call changes, so instances share it."""

    def __init__(self, source: Source) -> None:
        header = source.model.get_header_accessor().get_field
        counts = header("num_class").tolist()
        if len(set(counts)) != 1 or counts[0] < 1:
            raise ValueError(f"its targets have {counts} classes, but must all have the same number")
        self.features: int = source.model.num_feature
        self.targets: int = len(counts)
        self.classes: int = counts[0]
        """Scores for each target: 1 for a regressor, and for most binary classifiers."""
        if self.targets * self.classes != len(header("base_scores")):
            raise ValueError("it does not have a base score for each output")
        self._link = _link(header("postprocessor"), float(header("sigmoid_alpha")[0]), float(header("ratio_c")[0]))
        self._prepare = source.prepare
        self.traits = source.traits
        self.trees, self._cover = pack(source.model, self.targets, self.classes)

    def variant(self, source: Source, *, new_thresholds: bool) -> "Forest":
        """The same trees for another `prepare`, sharing all the memory that they can."""
        other = copy.copy(self)
        other._prepare = source.prepare
        if new_thresholds:
            other.trees = self.trees._replace(nodes=pack(source.model, self.targets, self.classes)[0].nodes)
        return other

    @property
    def explainable(self) -> bool:
        return self._cover is not None

    def prepare(self, rows: Array) -> Array:
        """The batch as predictors and explainers take it."""
        rows = np.ascontiguousarray(rows) if self._prepare is None else np.ascontiguousarray(self._prepare(rows))
        # The kernels are compiled for one type of array, and a writeable one is another.
        rows = rows.view()
        rows.flags.writeable = False
        return rows

    def predictor(self, cache: Path, logger: logging.Logger) -> Predictor:
        """A function from prepared rows to scores of shape [rows, targets, classes]."""
        trees, link, shape = self.trees, self._link, (self.targets, self.classes)
        kernel = compile_kernel(kernels.add_margins, (trees, self._example(), np.zeros((2, 2))), cache, logger)

        def predict(rows: Array) -> Array:
            margins = np.empty((len(rows), len(trees.base)))
            kernel(trees, rows, margins)
            return link(margins.reshape(len(rows), *shape))

        return predict

    def explainer(self, cache: Path, logger: logging.Logger) -> Predictor:
        """A function from prepared rows to the margins' Shapley values: [rows, outputs, features + 1], bias last."""
        assert self._cover is not None
        trees = self.trees
        shares, bias = _shares_and_bias(trees, self._cover)
        arguments = (trees, shares, self._example(), np.zeros((2, 2, 2)))
        kernel = compile_kernel(kernels.add_contributions, arguments, cache, logger)

        def explain(rows: Array) -> Array:
            contributions = np.zeros((len(rows), len(bias), self.features + 1))
            contributions[:, :, -1] = bias
            kernel(trees, shares, rows, contributions)
            return contributions

        return explain

    def _example(self) -> Array:
        return self.prepare(np.zeros((2, self.features), np.float32))


def _shares_and_bias(trees: Trees, cover: Array) -> tuple[Array, Array]:
    """The part of its parent's data that reached each node, and the mean margin over that data."""
    shares, reach = np.ones(len(cover)), np.ones(len(cover))
    left = trees.nodes[:, 2]
    level = trees.roots.astype(np.int64)
    while len(parents := level[left[level] != level]):
        pairs = left[parents, None] + np.arange(2)
        total = cover[pairs].sum(axis=1, keepdims=True)
        shares[pairs] = np.divide(cover[pairs], total, out=np.full(pairs.shape, 0.5), where=total > 0)
        reach[pairs] = reach[parents, None] * shares[pairs]
        level = pairs.ravel()
    bias = trees.base.copy()
    np.add.at(bias, trees.outputs, np.add.reduceat(trees.values * reach[:, None], trees.roots.astype(np.int64)))
    return shares, bias


def _link(name: str, alpha: float, ratio: float) -> Predictor:
    """Treelite's postprocessor of that name."""

    def sigmoid(margins: Array) -> Array:
        # In this form no margin overflows.
        scores: Array = np.exp(-np.logaddexp(0, -alpha * margins))
        return scores

    def softmax(margins: Array) -> Array:
        weights: Array = np.exp(margins - margins.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        return weights

    links: dict[str, Predictor] = {
        "identity": lambda margins: margins,
        "identity_multiclass": lambda margins: margins,
        "signed_square": lambda margins: margins * np.abs(margins),
        "hinge": lambda margins: (margins > 0).astype(np.float64),
        "sigmoid": sigmoid,
        "multiclass_ova": sigmoid,
        "softmax": softmax,
        "exponential": np.exp,
        "exponential_standard_ratio": lambda margins: np.exp2(-margins / ratio),
        "logarithm_one_plus_exp": lambda margins: np.logaddexp(0, margins),
    }
    if name not in links:
        raise ValueError(f"its postprocessor, {name!r}, is not supported")
    return links[name]
