"""A model in treelite's form, with what that form cannot say."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from despina.backend import Array


@dataclass(frozen=True)
class Traits:
    """What the object that saved a model knew besides its trees."""

    feature_names: Sequence[str] = ()
    categories: Mapping[int, Sequence[Any]] = field(default_factory=dict)
    """By column, the values whose codes the trees take."""
    classes: Sequence[Sequence[Any]] = ()
    """For each target, the values that a classifier was trained on."""
    predicts_class: bool = False
    """Whether its prediction is a class, though its trees give probabilities."""
    threshold: float = 0.5
    """The score above which the class is 1."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Source:
    model: Any
    """A `treelite.Model`."""
    prepare: Callable[[Array], Array] | None = None
    """Returns a copy of a batch, changed as the model's own framework changes it before it walks the trees."""
    double: bool = False
    """Whether that framework compares FP64 values as they are, where others round them to FP32 first."""
    traits: Traits = field(default_factory=Traits)
