"""From a request's tensors to the library's arguments, and from its results to tensors."""

import os

import numpy as np
import triton_python_backend_utils as pb_utils
import yaml

PREFIX = "sampling_param_"
KV_CACHE = {
    "kv_cache_reused_block": "num_reused_blocks",
    "kv_cache_missed_block": "num_missed_blocks",
    "kv_cache_alloc_new_blocks": "num_new_allocated_blocks",
    "kv_cache_alloc_total_blocks": "num_total_allocated_blocks",
    "kv_cache_hit_rate": "kv_cache_hit_rate",
}
TIMES = ("arrival_time", "first_scheduled_time", "first_token_time", "last_token_time")
DRAFTS = ("acceptance_rate", "total_accepted_draft_tokens", "total_draft_tokens")


def read_yaml():
    with open(os.path.join(pb_utils.get_model_dir(), os.environ.get("LLM_CONFIG_PATH", "model.yaml"))) as file:
        return yaml.safe_load(file)


def scalar(request, name):
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy().item(0)


def sampling_arguments(request):
    given = {it.name().removeprefix(PREFIX): it.as_numpy() for it in request.inputs() if it.name().startswith(PREFIX)}
    arguments = {name: array if name == "stop" else array.item(0) for name, array in given.items()}
    return {"exclude_input_from_output": False, **arguments}


def tensors(request, prompt, output):
    """Numbers go into arrays of objects too, against the types that the config declares."""
    echo = "" if scalar(request, PREFIX + "exclude_input_from_output") else prompt
    values = {"text_output": (echo + output.text).encode()}
    for name in ("finish_reason", "stop_reason", "cumulative_logprob"):
        if scalar(request, f"return_{name}"):
            values[name] = getattr(output, name)
    if metrics := output.request_perf_metrics:
        values |= {name: getattr(metrics.kv_cache_metrics, field) for name, field in KV_CACHE.items()}
        values |= {f"{name}_ns": int(getattr(metrics.timing_metrics, name).total_seconds() * 1e9) for name in TIMES}
        values |= {name: getattr(metrics.speculative_decoding, name) for name in DRAFTS}
    return [pb_utils.Tensor(name, np.array([value], object)) for name, value in values.items()]
