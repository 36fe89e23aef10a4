"""Checks on sample texts that a faster way to run a model gives the library's own results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from despina.backend import Array
from despina_huggingface.batching import Item
from despina_huggingface.tasks.base import Task, text_column

TOLERANCE = 1e-3
"""Of the largest value, or of 1 for logits. Rounding in another order makes about a hundredth of that."""

TEXTS = (
    "The quick brown fox jumps over the lazy dog.",
    "Yes",
    "  Où est la Gare du Nord?\nIt's 3.5 km from 東京駅, said Dr. Müller 🙂 ",
    " ".join(f"Room {number} is on the left, past the old library." for number in range(50)),
)
PAIRS = tuple(zip(("Who jumps?", "Is it so?", TEXTS[0], "Where is room 7?"), TEXTS, strict=True))


def difference(results: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest difference, on the scale of `TOLERANCE`."""
    worst = 0.0
    for result, wanted in zip(map(np.ravel, results), map(np.ravel, expected), strict=True):
        if result.shape != wanted.shape or not np.isfinite(result).all():
            return np.inf
        scale = max(np.abs(wanted).max(), 1.0 if wanted.size < 8 else 1e-6)
        worst = max(worst, float(np.abs(result - wanted).max() / scale))
    return worst


def sample_items(task: Task, name: str) -> list[Item]:
    """The items of a request with rows of several lengths."""
    texts, questions = text_column(TEXTS), text_column([query for query, _ in PAIRS])
    inputs: dict[str, Any] = {
        "rerank": {"query": questions, "document": texts},
        "question-answering": {"question": text_column(["Who?"] * len(TEXTS)), "context": texts},
        "zero-shot-classification": {"text": texts, "labels": text_column(["sport"] * len(TEXTS))},
    }.get(name, {"text": texts})
    parameters = {"truncate": True} if name == "text-classification" else {}
    return task.split(inputs, parameters).items[: len(TEXTS)]


def run_alone(task: Task, items: Sequence[Item]) -> list[Array]:
    return [task.run([item])[0] for item in items]


def can_batch(task: Task, name: str) -> bool:
    """Whether rows give the same results in a padded batch as alone. With a convolution, for one, they do not."""
    items = sample_items(task, name)[:3]
    alone = run_alone(task, items)
    try:
        return difference(task.run(items), alone) <= TOLERANCE
    except Exception:  # A classifier on a decoder refuses any batch if it has no padding token.
        return False


def library_results(model: Any, name: str) -> list[Array]:
    """What Sentence Transformers gives for the rows of `sample_items`, before an activation or `truncate_dim`."""
    if name == "rerank":
        return [model.predict([pair], activation_fn=lambda logits: logits, show_progress_bar=False) for pair in PAIRS]
    return [model.encode(text, truncate_dim=2**31, show_progress_bar=False) for text in TEXTS]
