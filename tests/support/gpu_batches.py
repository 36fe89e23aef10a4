"""Runs batches on a model object, as a host would, for tests of a `GpuPipeline`."""

from despina.base.errors import error_for
from despina.base.records import Request


def execute(model, *inputs, keep_on_device=False):
    """The outputs for each of these requests, which run as one batch."""
    responses = model.execute([_request(model, tensors, keep_on_device) for tensors in inputs])
    for response in responses:
        if response.error:
            raise error_for(response.error.code, response.error.message)
    return [response.outputs for response in responses]


def launch(model, tensors, *, keep_on_device=True):
    """Queue a batch of one request. Returns its unfinished outputs, if they stay on the GPU, and a way to end it."""
    request = _request(model, tensors, keep_on_device)
    request.preview_key = 1
    model.gpu_pipeline.launch(batch := model._upload([request]))
    unfinished = model._preview([request], batch)
    return unfinished[request].outputs if unfinished else None, lambda: model._collect([request], batch)[0].outputs


def _request(model, tensors, keep_on_device):
    config, request = model.context.config, Request("m", "1", tensors)
    request.outputs = tuple(entry["name"] for entry in config["output"])
    request.rows = next(iter(tensors.values())).shape[0] if config["max_batch_size"] else 1
    request.keep_on_device = keep_on_device
    return request
