"""What the two outputs hold, given the forest, the parameters and the shapes in the config."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import Array, ConfigError, TensorSpec
from despina_fil.forest import Forest
from despina_fil.options import Options

INPUT, PREDICTION, SHAP = "input__0", "output__0", "treeshap_output"

Shape = tuple[int, ...]


class Outputs:
    def __init__(self, forest: Forest, options: Options, config: Mapping[str, Any]) -> None:
        targets, classes, terms = forest.targets, forest.classes, forest.features + 1
        lead = (targets,) if targets > 1 else ()
        classify = options.classify
        if classify is None and forest.traits.predicts_class:
            # Dims with room for every class still ask for probabilities.
            classify = _choose(config, PREDICTION, [(1,), (classes,)]) == (1,)
        self._classify = bool(classify) and not options.probabilities
        self._binary = classes == 1 or (classes == 2 and options.threshold is not None)
        self._threshold = np.float32(forest.traits.threshold if options.threshold is None else options.threshold)
        self.uses_threshold = self._classify and self._binary

        # The shapes that a config may choose from. The first is for one that does not say.
        predictions: list[Shape]
        if self._classify or (classes == 1 and not options.probabilities):
            predictions = [lead or (1,)]
        elif options.probabilities and classes <= 2:
            predictions = [(*lead, 2), lead or (1,)]
        else:
            predictions = [(*lead, classes)]
        if (1,) in predictions:
            predictions.append(())
        explanations = [(*lead, classes, terms)]
        if classes <= 2:
            explanations.insert(0, (*lead, terms))
        self._prediction = _choose(config, PREDICTION, predictions)
        self._explanation = _choose(config, SHAP, explanations)
        self._per_target = math.prod(self._prediction) // targets
        self._positive_class_only = classes == 2 and self._explanation == explanations[0]

        trained_on = forest.traits.classes
        self._class_values = _as_numbers(trained_on) if self._classify else None
        self.labels: list[str] = []
        """The class of each score, if the prediction has one for each."""
        if len(trained_on) == 1 and not self._classify and self._per_target == len(trained_on[0]):
            self.labels = list(map(str, trained_on[0]))

    def specs(self, explained: bool) -> list[TensorSpec]:
        shapes = {PREDICTION: self._prediction} | ({SHAP: self._explanation} if explained else {})
        return [TensorSpec(name, "FP32", (-1, *shape)) for name, shape in shapes.items()]

    def prediction(self, scores: Array) -> Array:
        """From scores of shape [rows, targets, classes]."""
        if self.uses_threshold:
            # In FP32, so that the class agrees with the probability that a client would see.
            scores = scores[..., -1].astype(np.float32) > self._threshold
        elif self._classify:
            scores = scores.argmax(axis=2)
        elif self._per_target < scores.shape[2]:
            scores = scores[..., 1]
        elif self._per_target > scores.shape[2]:
            scores = np.concatenate([1 - scores, scores], axis=2)
        if self._class_values is not None:
            scores = self._class_values[np.arange(scores.shape[1]), scores.astype(np.intp)]
        return scores.astype(np.float32).reshape(len(scores), *self._prediction)

    def explanation(self, contributions: Array) -> Array:
        """From contributions of shape [rows, targets * classes, features + 1]."""
        if self._positive_class_only:
            contributions = contributions[:, 1::2]
        return contributions.astype(np.float32).reshape(len(contributions), *self._explanation)


def _as_numbers(classes: Sequence[Sequence[Any]]) -> Array | None:
    """Each target's classes as the output can hold them, or None if it holds their indices, as for text."""
    values = [value for target in classes for value in target]
    if not values or any(isinstance(value, str) for value in values):
        return None
    for value in values:
        if float(np.float32(value)) != value:
            message = f"the class {value} does not fit an FP32 output; set parameter predict_proba, and use its labels"
            raise ConfigError(message, "parameters")
    return np.array(classes, np.float32)


def _choose(config: Mapping[str, Any], name: str, choices: list[Shape]) -> Shape:
    for entry in config["output"]:
        if entry["name"] == name and entry["dims"]:
            dims = entry["reshape"]["shape"] if "reshape" in entry else entry["dims"]
            # A config that lists no input may yet be given a batch dimension by auto-complete.
            has_rows = config["max_batch_size"] == 0 and (bool(config["input"]) or dims[:1] == [-1])
            if (shape := tuple(dims[has_rows:])) in choices:
                return shape
    return choices[0]
