"""Decides which of a request's tensors in CUDA regions stay on the GPU: those that its model takes or makes there."""

from despina.builtin.shared_memory.regions import Transfer
from despina.plugins.engine import ModelRegistry, ModelVersion
from despina.plugins.errors import Error


def keep_on_gpu(models: ModelRegistry, transfer: Transfer) -> frozenset[str]:
    """Returns the inputs that are to stay there, and has the request ask for outputs there if all of them can be."""
    request = transfer.request
    inputs = [name for name, (_, _, place) in transfer.inputs.items() if place.region.cuda]
    outputs = {name for name, place in transfer.outputs.items() if place.region.cuda}
    if not (inputs or outputs) or (model := _find(models, request.model, request.version)) is None:
        return frozenset()
    request.keep_on_device = bool(outputs) and outputs.issuperset(request.outputs)
    return frozenset(name for name in inputs if _takes_on_gpu(models, model, name))


def _find(models: ModelRegistry, name: str, version: str) -> ModelVersion | None:
    """None too for a model with a response cache, which would copy its tensors to the host on the event loop."""
    try:
        model = models.find(name, version)
    except Error:
        return None
    return None if model.config.get("response_cache", {}).get("enable") else model


def _takes_on_gpu(models: ModelRegistry, model: ModelVersion | None, name: str) -> bool:
    if model is None or not model.takes_device_tensors:
        return False
    if "ensemble_scheduling" not in model.config:
        return not any(entry["name"] == name and entry["is_shape_tensor"] for entry in model.config["input"])
    return all(
        _takes_on_gpu(models, _find(models, step["model_name"], _version(step["model_version"])), own_name)
        for step in model.config["ensemble_scheduling"]["step"]
        for own_name, source in step["input_map"].items()
        if source == name
    )


def _version(number: int) -> str:
    return str(number) if number > 0 else ""
