"""Predictions on a GPU, through nvforest."""

import importlib.util

import numpy as np

from despina.backend import Array, Unavailable, Unsupported
from despina_fil.forest import Forest, Predictor
from despina_fil.layout import Trees
from despina_fil.options import Options
from despina_fil.source import Source


def installed() -> bool:
    return importlib.util.find_spec("nvforest") is not None


def require(forest: Forest, source: Source) -> None:
    """Raise unless nvforest is there and can run this forest."""
    advice = "give the model's instance_group 'kind: KIND_CPU'"
    if forest.targets > 1:
        raise Unsupported(f"nvforest cannot run a forest with several targets; {advice}")
    counts = (source.model.get_tree_accessor(tree).get_field("num_nodes")[0] for tree in range(source.model.num_tree))
    if sum(map(int, counts)) != len(forest.trees.nodes):
        raise Unsupported(f"nvforest crashes on trees that still hold the nodes that pruning removed; {advice}")
    if not installed():
        raise Unavailable(
            "backend 'fil' needs nvforest to run on a GPU: install nvforest-cu12 or nvforest-cu13, to match your "
            f"driver, or {advice}"
        )


def predictor(forest: Forest, source: Source, options: Options, index: int) -> Predictor:
    """A function like `Forest.predictor`'s."""
    require(forest, source)
    import cupy
    import nvforest

    with cupy.cuda.Device(index):
        model = nvforest.load_from_treelite_model(
            source.model,
            device="gpu",
            device_id=index,
            layout=options.layout,
            default_chunk_size=options.chunk_size or None,
            # The model's own precision: FP32 would move LightGBM's and scikit-learn's thresholds.
            precision=None,
        )
    # A classifier's `predict` gives classes, where the scores are wanted.
    score = getattr(model, "predict_proba", model.predict)

    def predict(rows: Array) -> Array:
        with cupy.cuda.Device(index):
            scores: Array = cupy.asnumpy(score(with_safe_categories(forest.trees, rows)))
        return scores.reshape(len(rows), 1, -1)

    return predict


def with_safe_categories(trees: Trees, rows: Array) -> Array:
    """nvforest takes a negative or huge category for a real one. Put in its place one that no split names."""
    columns = trees.columns[trees.numeric_slots :]
    if len(columns):
        unnamed = np.float32(trees.categories.max(initial=0) + 1)
        rows = rows.copy()
        values = rows[:, columns]
        rows[:, columns] = np.where((values < 0) | (values > unnamed), unnamed, values)
    return rows
