"""Divides a repository into units, each of which Ray places and scales on its own."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from despina.plugins.errors import Error, InvalidArgument, quote, suggest
from despina.plugins.settings import refuse_unknown, scoped_pairs
from despina_ray.survey import ModelNeeds

_FLAG = "--placement"


@dataclass(frozen=True)
class Placement:
    """One replica's resources, and how many replicas there are."""

    cpus: float = 1.0
    gpus: float = 0.0
    memory_mb: int = 0
    accelerator: str = ""
    min_replicas: int = 1
    max_replicas: int = 8
    target_requests: float = 16.0
    upscale_delay_secs: float = 10.0
    downscale_delay_secs: float = 300.0
    drain_secs: float = 600.0


_TYPES: dict[str, Any] = {field.name: type(field.default) for field in dataclasses.fields(Placement)}
KEYS = (*_TYPES, "with")


@dataclass(frozen=True)
class Unit:
    """The models that share replicas: one that no other calls, which comes first, and all that it calls."""

    name: str
    models: tuple[str, ...]
    placement: Placement


@dataclass(frozen=True)
class ClusterPlan:
    units: list[Unit]
    faults: dict[str, Error]
    """The models that cannot be placed."""


def make_plan(needs: Mapping[str, ModelNeeds], wanted: Sequence[str], flags: Iterable[str]) -> ClusterPlan:
    """`flags` are the values of `--placement`."""
    scopes = {scope: _read(pairs) for scope, pairs in scoped_pairs(_FLAG, flags, "[MODEL,]KEY=VALUE").items()}
    common = scopes.pop("", {})
    if "with" in common:
        raise InvalidArgument(f"{_FLAG} needs a model before 'with', as in ranker,with=tokenizer")
    companions = {name: values.pop("with", []) for name, values in scopes.items()}
    _check_names(_FLAG, [*scopes, *(name for names in companions.values() for name in names)], needs)
    _check_names("--load-model", wanted, needs)

    calls = {name: (*each.calls, *companions.get(name, ())) for name, each in needs.items()}
    reach = {name: _reachable(name, calls) for name in wanted}
    units: list[Unit] = []
    faults = {}
    placed: set[str] = set()
    # A caller reaches more models than its callees do, so it comes first and takes them in. Among models that call
    # each other, one that has flags comes first.
    for name in sorted(reach, key=lambda name: (-len(reach[name]), not scopes.get(name), name)):
        if name in placed:
            continue
        models = reach[name]
        if (fault := next((needs[each].fault for each in models if needs[each].fault), None)) is not None:
            faults[name] = fault
            continue
        placed.update(models)
        sizes = {"cpus": sum(needs[each].cpus for each in models), "gpus": max(needs[each].gpus for each in models)}
        units.append(Unit(name, models, _placement(name, sizes | common | scopes.get(name, {}))))
    units.sort(key=lambda unit: unit.name)
    for unit in units:
        for name in unit.models[1:]:
            if scopes.get(name):
                raise InvalidArgument(
                    f"{_FLAG} names '{name}', which runs inside the replicas of '{unit.name}'; set it on that"
                )
    return ClusterPlan(units, faults)


def _check_names(flag: str, names: Iterable[str], known: Mapping[str, ModelNeeds]) -> None:
    for name in names:
        if name not in known:
            raise InvalidArgument(f"{flag} names model {quote(name)}, which no repository has{suggest(name, known)}")


def _reachable(name: str, calls: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """The model, and then all that it calls, directly or through others."""
    found = [name]
    for each in found:
        found += [callee for callee in dict.fromkeys(calls[each]) if callee not in found]
    return tuple(found)


def _read(pairs: Mapping[str, str]) -> dict[str, Any]:
    refuse_unknown(_FLAG, pairs, KEYS)
    return {key: _value(key, text.strip()) for key, text in pairs.items()}


def _value(key: str, text: str) -> Any:
    if key == "with":
        return [name.strip() for name in text.split(",")]
    kind = _TYPES[key]
    if kind is str:
        return text
    try:
        value = kind(text)
    except ValueError:
        value = math.nan
    positive = key in ("max_replicas", "target_requests")
    if not 0 <= value <= 1e9 or (positive and not value):
        number = "a whole number" if kind is int else "a number"
        bound = "above 0" if positive else "from 0"
        raise InvalidArgument(f"{_FLAG} has {key}={quote(text)} but takes {number} {bound}")
    if key in ("cpus", "gpus") and (0 < value < 0.001 or (value > 1 and value % 1)):
        raise InvalidArgument(f"{_FLAG} has {key}={text}, but Ray allots a share of one, from 0.001, or whole ones")
    return value


def _placement(name: str, values: dict[str, Any]) -> Placement:
    values.setdefault("max_replicas", max(Placement.max_replicas, values.get("min_replicas", 0)))
    placement = Placement(**values)
    if placement.min_replicas > placement.max_replicas:
        raise InvalidArgument(
            f"{_FLAG} gives '{name}' min_replicas={placement.min_replicas}, above max_replicas={placement.max_replicas}"
        )
    return placement
