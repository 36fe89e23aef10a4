"""Runs batches on a model object, as a host would, for tests of a `GpuPipeline`."""

from despina.base.errors import error_for
from despina.base.records import Request


def execute(model, *inputs, keep_on_device=False):
    """The outputs for each of these requests, which run as one batch."""
    config, requests = model.context.config, []
    for tensors in inputs:
        requests.append(request := Request("m", "1", tensors))
        request.outputs = tuple(entry["name"] for entry in config["output"])
        request.rows = next(iter(tensors.values())).shape[0] if config["max_batch_size"] else 1
        request.keep_on_device = keep_on_device
    responses = model.execute(requests)
    for response in responses:
        if response.error:
            raise error_for(response.error.code, response.error.message)
    return [response.outputs for response in responses]
