"""PyTorch's activations, in numpy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from despina.backend import Array

Activation = Callable[[Array], Array]


def identity(values: Array) -> Array:
    return values


def sigmoid(values: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -values))
    return result


def softmax(values: Array) -> Array:
    powers = np.exp(values - values.max(-1, keepdims=True))
    result: Array = powers / powers.sum(-1, keepdims=True)
    return result


def normalize(values: Array) -> Array:
    result: Array = values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-12)
    return result


_BY_CLASS: dict[str, Activation] = {
    "Identity": identity,
    "ReLU": lambda values: np.maximum(values, 0),
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}


def named(path: str) -> Activation | None:
    """The function of a class such as `torch.nn.modules.activation.Tanh`, if it is one of those here."""
    return _BY_CLASS.get(path.rpartition(".")[2]) if path.startswith("torch.nn.") else None


def of_classifier(config: dict[str, Any], labels: int) -> Activation:
    """What the classification pipelines of Transformers apply to a model's logits."""
    if config.get("problem_type") == "regression":
        return identity
    return sigmoid if config.get("problem_type") == "multi_label_classification" or labels == 1 else softmax
