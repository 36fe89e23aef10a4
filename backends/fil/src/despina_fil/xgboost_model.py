"""Reads XGBoost's formats, with what treelite passes over or refuses: early stopping, names and categories."""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import treelite

from despina.backend import Array
from despina_fil.options import Options
from despina_fil.source import Source, Traits
from despina_fil.xgboost_fields import find_field


def read_xgboost(content: str | bytes, options: Options) -> Source:
    """Text is JSON, and bytes are UBJSON."""

    def value(key: str, default: Any) -> Any:
        found = find_field(content, key, type(default))
        return default if found is None else found.value

    # Treelite refuses a model that lists its categories, though its trees take their codes as any others do.
    cats = find_field(content, "cats", dict)
    if isinstance(content, str):
        text = content if cats is None else content[: cats.start] + "{}" + content[cats.end :]
        # Given a string, treelite takes its length in characters for its length in bytes.
        model = treelite.frontend.from_xgboost_json(text.encode(), allow_unknown_field=options.allow_unknown_field)
    else:
        data = content if cats is None else content[: cats.start] + b"{}" + content[cats.end :]
        model = treelite.frontend.from_xgboost_ubjson(data, allow_unknown_field=options.allow_unknown_field)

    attributes = value("attributes", {})
    if rounds := _rounds_to_keep(attributes, options):
        # Before release 2, the file does not say where each round's trees begin.
        starts = value("iteration_indptr", [])
        if rounds < len(starts):
            _keep_trees(model, starts[rounds])
        elif not starts:
            _keep_trees(model, rounds * int(value("num_parallel_tree", "1")) * _outputs(model))

    names = value("feature_names", [])
    if names == [f"f{column}" for column in range(len(names))]:
        names = []
    categories, warnings = _categories(cats.value.get("enc", []) if cats else [], names)
    objective = value("objective", {}).get("name", "")
    return _source(model, attributes, objective, Traits(names, categories, warnings=warnings))


def read_old_binary(file: Path, content: bytes, options: Options) -> Source:
    model = treelite.frontend.load_xgboost_model_legacy_binary(file)
    # The attributes follow the trees, as keys and values that each come after their length.
    attributes = {}
    for key in ("best_iteration", "best_ntree_limit", "scikit_learn"):
        _, found, rest = content.rpartition(len(key).to_bytes(8, "little") + key.encode())
        if found:
            attributes[key] = rest[8 : 8 + int.from_bytes(rest[:8], "little")].decode()
    if rounds := _rounds_to_keep(attributes, options):
        parallel = json.loads(attributes.get("scikit_learn", "{}")).get("num_parallel_tree") or 1
        _keep_trees(model, int(attributes.get("best_ntree_limit", rounds * parallel)) * _outputs(model))
    objective = "multi:softmax" if b"multi:softmax" in content[:256] else ""
    return _source(model, attributes, objective, Traits())


def _source(model: Any, attributes: Mapping[str, str], objective: str, traits: Traits) -> Source:
    # Before release 2, the scikit-learn wrapper saved its own settings here.
    wrapper = json.loads(attributes.get("scikit_learn", "{}"))
    missing = wrapper.get("missing")

    def prepare(rows: Array) -> Array:
        return np.where(rows == np.float32(missing), np.float32("nan"), rows)

    traits = dataclasses.replace(
        traits,
        classes=[wrapper["classes_"]] if "classes_" in wrapper else (),
        predicts_class=objective == "multi:softmax" and "scikit_learn" not in attributes,
    )
    return Source(model, None if missing is None or math.isnan(missing) else prepare, traits=traits)


def _rounds_to_keep(attributes: Mapping[str, str], options: Options) -> int:
    """After early stopping, the scikit-learn wrapper predicts with the best rounds, and a Booster with all: 0."""
    best_only = "scikit_learn" in attributes if options.best_iteration is None else options.best_iteration
    if best_only and "best_iteration" in attributes:
        return int(attributes["best_iteration"]) + 1
    return 0


def _outputs(model: Any) -> int:
    return int(model.get_header_accessor().get_field("num_class").sum())


def _keep_trees(model: Any, count: int) -> None:
    """Treelite cannot remove a tree, so those after the first `count` are made to add nothing."""
    for index in range(count, model.num_tree):
        tree = model.get_tree_accessor(index)
        for name in ("leaf_value", "leaf_vector"):
            if len(values := tree.get_field(name)):
                tree.set_field(name, np.zeros_like(values))


def _categories(columns: Sequence[Mapping[str, Any]], names: Sequence[str]) -> tuple[dict[int, list[Any]], list[str]]:
    """The categories by column, and warnings about those that cannot be read."""
    categories, warnings = {}, []
    for column, entry in enumerate(columns):
        values = entry["values"]
        if "offsets" not in entry:
            categories[column] = values
        elif all(0 <= byte < 128 for byte in values):
            text = bytes(values).decode()
            categories[column] = [text[start:end] for start, end in itertools.pairwise(entry["offsets"])]
        else:
            # XGBoost measures such strings in characters and cuts them in bytes.
            warnings.append(
                f"XGBoost does not save categories that are not ASCII whole, so those of feature "
                f"{repr(names[column]) if names else column} are not in the metadata; send their codes"
            )
    return categories, warnings
