"""The tensors of every vLLM model, which are those of Triton's backend."""

import copy
from typing import Any

from despina.backend import ConfigError, Context, suggest

# Each of these is sent only if the input `return_<name>` is true.
EXTRAS = {
    "finish_reason": ("STRING", -1),
    "cumulative_logprob": ("FP32", -1),
    "logprobs": ("STRING", -1),
    "num_input_tokens": ("UINT32", 1),
    "num_output_tokens": ("UINT32", -1),
    "prompt_logprobs": ("STRING", 1),
    "prompt_text": ("STRING", 1),
}
SWITCHES = ("stream", "exclude_input_in_output", *(f"return_{name}" for name in EXTRAS))

_TENSORS = {
    "input": {
        "text_input": ("STRING", 1),
        "prompt_token_ids": ("INT32", -1),
        "image": ("STRING", -1),
        "sampling_parameters": ("STRING", 1),
        "embedding_request": ("STRING", 1),
        **dict.fromkeys(SWITCHES, ("BOOL", 1)),
    },
    "output": {"text_output": ("STRING", -1), **EXTRAS},
}


def complete(context: Context) -> dict[str, Any]:
    config = copy.deepcopy(context.config)
    if config["max_batch_size"]:
        raise ConfigError("vLLM batches requests by itself, so max_batch_size must be 0", "max_batch_size")
    for side, tensors in _TENSORS.items():
        for index, entry in enumerate(config[side]):
            _check(side, index, entry)
        listed = {entry["name"] for entry in config[side]}
        if context.auto_complete:
            config[side] += [_entry(side, name) for name in tensors if name not in listed]
        elif f"text_{side}" not in listed:
            raise ConfigError(f"auto-complete is off, so the config must list {side} 'text_{side}'", side)
    if context.auto_complete:
        config["model_transaction_policy"] = {"decoupled": True}
    elif not config.get("model_transaction_policy", {}).get("decoupled"):
        message = "a vLLM model streams, so its config needs model_transaction_policy { decoupled: true }"
        raise ConfigError(message, "model_transaction_policy")
    return config


def _entry(side: str, name: str) -> dict[str, Any]:
    datatype, size = _TENSORS[side][name]
    optional = {"optional": name != "text_input"} if side == "input" else {}
    return {"name": name, "data_type": f"TYPE_{datatype}", "dims": [size], **optional}


def _check(side: str, index: int, entry: dict[str, Any]) -> None:
    name, known = entry["name"], _TENSORS[side]
    if name not in known:
        hint = suggest(name, known) or f"; it has {', '.join(known)}"
        raise ConfigError(f"a vLLM model has no {side} '{name}'{hint}", f"{side}[{index}].name")
    if entry["data_type"] != (wanted := f"TYPE_{known[name][0]}"):
        message = f"{side} '{name}' is {entry['data_type']} in the config but must be {wanted}"
        raise ConfigError(message, f"{side}[{index}].data_type")
