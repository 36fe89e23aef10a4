"""Makes an ensemble from its config and the loaded models of its steps."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend.names import Feature, Names
from despina.base.errors import ConfigError, Error, quote
from despina.engine.execution.ensemble import Ensemble
from despina.engine.execution.model_version import ModelLookup, ModelVersion, VersionDescription
from despina.scheduling.wiring import Wiring, step_version


def compose(description: VersionDescription, keys: Sequence[str], models: ModelLookup) -> Ensemble:
    """`keys` has the registry's key for the model of each step."""
    config, members = description.config, []
    scheduling = config["ensemble_scheduling"]
    steps = [{**step, "model_name": key} for step, key in zip(scheduling["step"], keys, strict=True)]
    for index, step in enumerate(steps):
        try:
            members.append(models.find(step["model_name"], step_version(step)))
        except Error as error:
            hint = "; write 'model_version: -1' for the latest" if step["model_version"] == 0 else ""
            message = f"step {index + 1} cannot be served: {error.message}{hint}"
            raise ConfigError(message, f"ensemble_scheduling.step[{index}].model_name") from None
    wiring = Wiring(
        {**config, "ensemble_scheduling": {**scheduling, "step": steps}}, [member.config for member in members]
    )
    if wiring.decoupled:
        if config.get("response_cache", {}).get("enable"):
            raise ConfigError("an ensemble with a decoupled step cannot be cached", "response_cache")
        config["model_transaction_policy"] = {"decoupled": True}
    elif "model_transaction_policy" in config:
        config["model_transaction_policy"] = {"decoupled": False}
    # Inputs have the features of the steps that take them, and unlabelled outputs the labels of those that make them.
    inputs, outputs = ({entry["name"] for entry in config[side]} for side in ("input", "output"))
    features = {tensor: columns for tensor, columns in _features(steps, members).items() if tensor in inputs}
    own, labels = dict(description.names.labels), dict(description.labels)
    for step, member in zip(steps, members, strict=True):
        for name, tensor in step["output_map"].items():
            if tensor in outputs and tensor not in labels and name in member.labels:
                labels[tensor] = member.labels[name]
                if name in member.names.labels:
                    own[tensor] = member.names.labels[name]
    description = dataclasses.replace(description, names=Names(features=features, labels=own), labels=labels)
    ensemble = Ensemble(description, wiring, models)
    plain = {f"{side}s": _plain(config, side, members) for side in ("input", "output")}
    if any(plain.values()):
        ensemble.properties = {"plain": plain}
    return ensemble


def _plain(config: Mapping[str, Any], side: str, members: Sequence[ModelVersion]) -> dict[str, dict[str, Any]]:
    """Each `input` or `output` as `properties.plain` shows it, from the steps that take it or make it."""
    entries: dict[str, list[dict[str, Any]]] = {entry["name"]: [] for entry in config[side]}
    for step, member in zip(config["ensemble_scheduling"]["step"], members, strict=True):
        described = member.properties.get("plain", {}).get(f"{side}s", {})
        same_rows = (member.config["max_batch_size"] > 0) == (config["max_batch_size"] > 0)
        for name, tensor in step[f"{side}_map"].items():
            if tensor in entries:
                entry = dict(described.get(name, {}))
                if not same_rows:  # These two describe a row, which here has another shape.
                    entry.pop("schema", None)
                    entry.pop("example", None)
                entries[tensor].append(entry)
    return {tensor: agreed for tensor, listed in entries.items() if (agreed := _agreed(listed))}


def _agreed(entries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What all the steps say of a tensor. A step that names no encoding takes the bytes in any."""
    if not entries:
        return {}
    agreed = {key: value for key, value in entries[0].items() if all(each.get(key) == value for each in entries)}
    encodings = {each["encoding"] for each in entries if "encoding" in each}
    if len(encodings) == 1:
        agreed["encoding"] = encodings.pop()
    return agreed


def _features(steps: Sequence[Mapping[str, Any]], members: Sequence[ModelVersion]) -> dict[str, Sequence[Feature]]:
    """The columns of each tensor that steps take. Steps that share a tensor must agree, or one of them is misled."""
    features: dict[str, Sequence[Feature]] = {}
    for index, (step, member) in enumerate(zip(steps, members, strict=True)):
        for name, tensor in step["input_map"].items():
            if not (columns := member.names.features.get(name)):
                continue
            merged = []
            for place, (earlier, column) in enumerate(zip(features.get(tensor, columns), columns, strict=False)):
                if conflict := _conflict(earlier, column):
                    raise ConfigError(
                        f"step {index + 1} ('{member.name}') takes column {place} of '{tensor}' {conflict}; give each "
                        "step a tensor of its own, or train the models on the same columns",
                        f"ensemble_scheduling.step[{index}].input_map",
                    )
                # Only the categories that every step knows can be sent.
                known = [each.categories for each in (earlier, column) if each.categories]
                merged.append(Feature(earlier.name or column.name, min(known, key=len, default=())))
            features[tensor] = merged
    return features


def _conflict(earlier: Feature, column: Feature) -> str:
    if earlier.name and column.name and earlier.name.casefold() != column.name.casefold():
        return f"as {quote(column.name)}, but an earlier step takes it as {quote(earlier.name)}"
    for code, (theirs, ours) in enumerate(zip(earlier.categories, column.categories, strict=False)):
        if theirs != ours:
            return f"with code {code} for {quote(ours)}, but an earlier step has that code for {quote(theirs)}"
    return ""
