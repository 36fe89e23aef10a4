"""The usual mistakes in the config of a model that does load."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from despina.plugins.commands import usable_cores
from despina.plugins.engine import Engine
from despina.plugins.errors import ConfigError, Error
from despina.plugins.gateway import Request, Response, cancel
from despina.plugins.tensors import BY_CONFIG_NAME, blank_array

Config = Mapping[str, Any]

_THREADS = (
    *("intra_op_thread_count", "num_threads", "inference_num_threads", "cpu_threads_num", "cpu_nthread"),
    "tf_num_intra_threads",
)
_SCRIPTS = ("python", "function")  # The backends that run a user's own code.
_FAR = 10  # How many times a full batch's own time a delay may be.
_NOTICEABLE_US = 1000
_FREE_SIZE = 16
_PROBE_BYTES = 256 << 20
_PROBE_SECONDS = 20


async def advise(engine: Engine, name: str) -> list[ConfigError]:
    config = engine.registry.find(name).config
    if "ensemble_scheduling" in config:
        return []
    advice = list(_threads(config))
    streams = config.get("model_transaction_policy", {}).get("decoupled")
    if not config["model_warmup"] and not streams and config["backend"] not in _SCRIPTS:
        message = "there is no warm-up, so the first requests after each load will be slow; add model_warmup"
        advice.append(ConfigError(message, "model_warmup"))
    delay = config.get("dynamic_batching", {}).get("max_queue_delay_microseconds", 0)
    if delay > _NOTICEABLE_US and not streams and (own := await _time_full_batch(engine, name)) and delay > _FAR * own:
        took = float(f"{own / 1000:.2g}")  # Printed directly, 120 would be 1.2e+02.
        message = (
            f"a lone request waits {delay / 1000:g} ms for others, but a full batch takes only {took:g} ms; "
            "lower the delay or remove it: requests that arrive while the model is busy are batched all the same"
        )
        advice.append(ConfigError(message, "dynamic_batching.max_queue_delay_microseconds"))
    return advice


def _threads(config: Config) -> Iterator[ConfigError]:
    cores = usable_cores()
    instances = sum(g["count"] for g in config["instance_group"] if g["kind"] == "KIND_CPU" and not g["passive"])
    for key, entry in config["parameters"].items():
        text = entry["string_value"].strip()
        if instances and key.lower() in _THREADS and text.isdecimal() and len(text) < 10 and int(text) > 1:
            if instances * int(text) > cores:
                each = f" in each of {instances} instances" if instances > 1 else ""
                message = f"{int(text)} threads{each} compete for this machine's {cores} cores; use fewer"
                yield ConfigError(message, f"parameters[{key}]")
            return
    # A Python model may spend its time waiting.
    if instances > max(cores, 2) and config["backend"] not in _SCRIPTS:
        message = f"{instances} instances compete for this machine's {cores} cores; use fewer"
        yield ConfigError(message, "instance_group[0].count")


async def _time_full_batch(engine: Engine, name: str) -> float:
    """The least microseconds of three runs on zeros, or 0 if the model does not take those."""
    model = engine.registry.find(name)
    config, statistics, times = model.config, model.statistics, []
    rows, inputs = max(config["dynamic_batching"]["preferred_batch_size"], default=0), {}
    for entry in config["input"]:
        dims = tuple(_FREE_SIZE if size == -1 else size for size in entry["dims"])
        shape = (rows, *dims) if rows > 0 else dims
        if np.prod(shape, dtype=float) * 8 > _PROBE_BYTES:
            return 0
        if not entry["optional"]:
            inputs[entry["name"]] = blank_array(shape, BY_CONFIG_NAME[entry["data_type"]].dtype)
    for _ in range(3):
        before, request = sum(statistics.compute_times), Request(name, model.version, dict(inputs))
        answers: asyncio.Queue[Response] = asyncio.Queue()
        try:
            engine.submit(request, answers.put_nowait)
            if (await asyncio.wait_for(answers.get(), _PROBE_SECONDS)).error is not None:
                return 0
        except (Error, TimeoutError):
            cancel(request)
            return 0
        # The batch may be counted just after its answer is sent.
        await asyncio.sleep(0.01)
        times.append(sum(statistics.compute_times) - before)
    return min(filter(None, times), default=0) / 1000
