"""A version's feature names and class labels: where they come from, and how two versions differ in them."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from despina.backend.names import Names
from despina.base.errors import ConfigError, Error, quote
from despina.base.tensors import show_shape
from despina.engine.execution.model_version import ModelVersion
from despina.repository import read_labels

log = logging.getLogger("despina")

Labels = Mapping[str, Sequence[bytes]]


def label_file(model_folder: Path, version_folder: Path, name: str) -> Path:
    """A version's own label file comes before the one that all versions share."""
    return version_folder / name if (version_folder / name).exists() else model_folder / name


def gather_names(
    config: Mapping[str, Any], from_file: Names, model_folder: Path, version_folder: Path
) -> tuple[Names, Labels]:
    """The names that are this version's own, and all its labels, those of shared label files included. It blocks."""
    own: dict[str, Sequence[str]] = {}
    everything = {}
    for index, entry in enumerate(config["output"]):
        labels = list(from_file.labels.get(entry["name"], ()))
        if labels == [str(number) for number in range(len(labels))] or not labels_fit(len(labels), entry["dims"]):
            labels = []
        is_own = bool(labels)
        if entry["label_filename"]:
            path = label_file(model_folder, version_folder, entry["label_filename"])
            try:
                labels = _choose(labels, read_output_labels(path, entry), path)
            except Error as error:
                raise ConfigError(error.message, f"output[{index}].label_filename") from None
            is_own = is_own or path != model_folder / entry["label_filename"]
        if is_own:
            own[entry["name"]] = labels
        if labels:
            everything[entry["name"]] = [label.encode(errors="replace") for label in labels]
    served = {entry["name"] for entry in config["input"]}
    features = {name: columns for name, columns in from_file.features.items() if columns and name in served}
    fp32 = {entry["name"] for entry in config["input"] if entry["data_type"] == "TYPE_FP32"}
    fp64_inputs = {name: use for name, use in from_file.fp64_inputs.items() if name in fp32}
    return Names(features=features, labels=own, fp64_inputs=fp64_inputs), everything


def read_output_labels(path: Path, output: Mapping[str, Any]) -> list[str]:
    """Raises unless there is a label for each class: one line too many or too few shifts all that follow it."""
    labels = [label.decode() for label in read_labels(path)]
    if not labels_fit(len(labels), output["dims"]):
        raise Error(
            f"{path} has {len(labels)} labels, which do not fit output '{output['name']}' with dims "
            f"{show_shape(output['dims'])}; write one line for each class, with no title, or remove label_filename"
        )
    return labels


def labels_fit(count: int, dims: Sequence[int]) -> bool:
    """Whether an output may hold that many classes: as all its values, or along its last dimension."""
    if not dims or dims[-1] in (-1, count):
        return True
    fixed = math.prod(size for size in dims if size != -1)
    return count == fixed or (-1 in dims and fixed == 1)


def _choose(from_model: list[str], from_label_file: list[str], path: Path) -> list[str]:
    """A label file may rename the classes, but only the model knows their order."""
    if from_model != from_label_file and sorted(from_model) == sorted(from_label_file):
        log.warning("%s lists the classes in another order than the model's file, whose order is used", path)
        return from_model
    return from_label_file


def with_labels(names: Names, labels: Labels) -> Names:
    """A version's own names, with the labels of shared files added."""
    decoded = {output: [label.decode() for label in listed] for output, listed in labels.items()}
    return Names(features=names.features, labels=decoded)


def renaming(old: ModelVersion, new: ModelVersion) -> str:
    """How a version's features or labels differ from those of the version that clients know, if they do."""
    return names_difference(with_labels(old.names, old.labels), with_labels(new.names, new.labels))


def names_difference(old: Names, new: Names) -> str:
    """How `new` would mislead a client that was written for `old`, or nothing. Gaining names misleads nobody."""
    for tensor, before in old.features.items():
        after = new.features.get(tensor, ())
        if change := _change([each.name for each in before], [each.name for each in after], "feature"):
            return f"in its input '{tensor}', {change}"
        for was, now in zip(before, after, strict=True):
            # Categories that are added at the end leave every code as it was.
            kept = now.categories[: len(was.categories)] if was.categories else now.categories
            if change := _change(was.categories, kept, "category"):
                return f"in feature {quote(was.name)} of its input '{tensor}', {change}"
    for tensor, labels in old.labels.items():
        if change := _change(labels, new.labels.get(tensor, ()), "label"):
            return f"in its output '{tensor}', {change}"
    return ""


def _change(before: Sequence[object], after: Sequence[object], kind: str) -> str:
    for index, (was, now) in enumerate(zip(before, after, strict=False)):
        if was != now:
            return f"{kind} {index} is {quote(now)}, not {quote(was)}"
    if len(before) > len(after):
        return f"there is no {kind} {quote(before[len(after)])}"
    if len(before) < len(after):
        return f"{kind} {quote(after[len(before)])} is new"
    return ""
