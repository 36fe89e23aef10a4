"""Which shapes get a CUDA graph, which replays a whole run with one launch. `optimization.cuda` says so."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from despina.backend.context import Context
from despina.base.errors import ConfigError, suggest
from despina.base.shapes import Shape, model_shape

Shapes = Mapping[str, Shape]

_FIELD = "optimization.cuda.graph_spec"
_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class GraphSpec:
    """The inputs that one graph is captured with."""

    shapes: Shapes
    rows: range
    """The batch sizes that it serves; a short batch leaves the last rows unused. Empty without batching."""

    def serves(self, shapes: Shapes) -> bool:
        if not self.rows or shapes.keys() != self.shapes.keys():
            return shapes == self.shapes
        return all(shapes[name][0] in self.rows and shapes[name][1:] == own[1:] for name, own in self.shapes.items())


def wants_graphs(context: Context) -> bool:
    """Whether the config asks for graphs, and the instance is on a GPU."""
    section = context.config.get("optimization", {}).get("cuda", {})
    return bool(section.get("graphs")) and context.device.kind == "GPU"


def in_own_process(config: dict[str, Any]) -> dict[str, Any]:
    """For `describe`: the config, asking for the hosting `process` unless it names one."""
    return config | {"parameters": {"despina.hosting": {"string_value": "process"}, **config["parameters"]}}


def graph_specs(
    context: Context,
    *,
    declared: Shapes | None = None,
    usual: Shapes | None = None,
    fits: Callable[[Shapes], bool] = lambda shapes: True,
) -> list[GraphSpec]:
    """The graphs to capture, smallest batch first. If the config asks for some that cannot be had, it logs why.

    `declared` has every input's shape, with -1 where it varies, if the config does not say it all. Without a
    `graph_spec`, the graphs have the `usual` shapes, at each of the common batch sizes that `fits`.
    """
    if not wants_graphs(context):
        if context.config.get("optimization", {}).get("cuda", {}).get("graph_spec"):
            context.logger.warning("optimization.cuda.graph_spec has no effect without graphs: true")
        return []
    config, limit = context.config, context.config["max_batch_size"]
    if objection := _objection(config, declared is None):
        context.logger.warning("no CUDA graph is captured for a model with %s", objection)
        return []
    declared = declared or {entry["name"]: model_shape(entry, limit > 0) for entry in config["input"]}
    usual = usual or declared
    if written := config["optimization"]["cuda"]["graph_spec"]:
        specs = [_written(entry, declared, context) for entry in written]
    elif any(-1 in shape[bool(limit) :] for shape in usual.values()):
        context.logger.warning("no CUDA graph is captured: the inputs' dims vary, and no graph_spec chooses among them")
        specs = []
    else:
        specs = _at_common_sizes(config, usual, fits) if limit else [GraphSpec(usual, range(0))]
    return sorted(specs, key=lambda spec: spec.rows.stop)


def _objection(config: Mapping[str, Any], only_config_inputs: bool) -> str:
    if config.get("batch_input") or any(entry.get("allow_ragged_batch") for entry in config["input"]):
        return "ragged batches"
    if any(entry["data_type"] == "TYPE_STRING" for entry in (*config["input"], *config["output"])):
        return "string tensors"
    return "sequences" if only_config_inputs and "sequence_batching" in config else ""


def _at_common_sizes(config: Mapping[str, Any], usual: Shapes, fits: Callable[[Shapes], bool]) -> list[GraphSpec]:
    limit = config["max_batch_size"]
    scheduler = config.get("dynamic_batching") or config.get("sequence_batching", {}).get("oldest", {})
    # Unused rows still hold an earlier batch, which only a model whose rows are independent ignores.
    pads = "dynamic_batching" in config or "sequence_batching" in config
    specs: list[GraphSpec] = []
    for rows in sorted({*_BATCH_SIZES, *scheduler.get("preferred_batch_size", ()), limit}):
        shapes = {name: (rows, *shape[1:]) for name, shape in usual.items()}
        if rows <= limit and fits(shapes):
            specs.append(GraphSpec(shapes, range(specs[-1].rows.stop if specs and pads else rows, rows + 1)))
    return specs


def _written(entry: Mapping[str, Any], declared: Shapes, context: Context) -> GraphSpec:
    rows, limit = entry["batch_size"], context.config["max_batch_size"]
    bound = entry.get("graph_lower_bound", entry)
    if not min(limit, 1) <= bound["batch_size"] <= rows <= limit:
        wanted = f"from 1 to {limit}, and no lower than its graph_lower_bound" if limit else "0 without batching"
        raise ConfigError(f"a graph_spec has batch_size {rows}, which must be {wanted}", _FIELD)
    for name in entry["input"]:
        if name not in declared:
            raise ConfigError(f"a graph_spec names '{name}', which is no input{suggest(name, declared)}", _FIELD)
    shapes = {}
    for name, shape in declared.items():
        dims = entry["input"][name]["dim"] if name in entry["input"] else shape[bool(limit) :]
        if -1 in dims:
            raise ConfigError(f"a graph_spec must give the dimensions of input '{name}'", _FIELD)
        shapes[name] = (rows, *dims) if limit else tuple(dims)
    if bound["input"] and bound["input"] != entry["input"]:
        context.logger.warning(
            "graph_lower_bound applies only to batch_size; requests with smaller dims run without a graph"
        )
    return GraphSpec(shapes, range(bound["batch_size"], rows + 1) if limit else range(0))
