"""Keeps auto-complete from joining requests unless the model's rows are shown to be independent."""

import asyncio
import copy
from typing import Any

from despina.backend.rows import RowFinding
from despina.base.errors import Error
from despina.engine.execution.instance import Instance

Config = dict[str, Any]

_PROBE_SECONDS = 60.0


def joins_unasked(written: Config, completed: Config) -> bool:
    return "dynamic_batching" in completed and "dynamic_batching" not in written and completed["max_batch_size"] > 1


async def probe_rows(instance: Instance) -> RowFinding | None:
    """Ask an idle instance. None if its backend gets each request apart, so that the server joins nothing."""
    try:
        return await asyncio.wait_for(instance.host.probe_rows(), _PROBE_SECONDS)
    except TimeoutError:
        return RowFinding("unknown", f"it did not answer made-up inputs in {_PROBE_SECONDS:g} s")
    except Error as error:
        return RowFinding("unknown", f"it fails on made-up inputs: {error.message}")


def kept_apart(written: Config, completed: Config, finding: RowFinding) -> Config:
    """The config with each request run alone. Requests and responses have the same shapes as with batching."""
    config = copy.deepcopy(completed)
    del config["dynamic_batching"]
    written_for_batches = (
        any(written[name] for name in ("max_batch_size", "model_warmup", "batch_input", "batch_output"))
        or any(entry["allow_ragged_batch"] or entry["is_shape_tensor"] for entry in config["input"])
        or any(entry["is_shape_tensor"] for entry in config["output"])
    )
    if not finding.batch_axis and not written_for_batches:
        config["max_batch_size"] = 0
        for entry in (*config["input"], *config["output"]):
            entry["dims"].insert(0, -1)
            if "reshape" in entry:
                entry["reshape"]["shape"].insert(0, -1)
    return config
