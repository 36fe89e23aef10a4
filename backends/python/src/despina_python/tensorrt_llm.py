"""The chat template of a model that runs TensorRT-LLM, so that its repository needs no edit for OpenAI's routes."""

import sys
from typing import Any


def chat_properties(instance: object) -> dict[str, Any]:
    """From the tokenizer of the `tensorrt_llm.LLM` that a `TritonPythonModel` holds, if it holds one."""
    llm_class = getattr(sys.modules.get("tensorrt_llm"), "LLM", None)
    if not isinstance(llm_class, type):
        return {}
    llm = next((held for held in getattr(instance, "__dict__", {}).values() if isinstance(held, llm_class)), None)
    # The library wraps Hugging Face's tokenizer in one of its own.
    wrapper = getattr(llm, "tokenizer", None)
    tokenizer: Any = getattr(wrapper, "tokenizer", wrapper)
    templates = getattr(tokenizer, "chat_template", None)
    if not isinstance(templates, dict):
        templates = {"default": templates}
    if not templates.get("default"):
        return {}
    tokens = {key: text for key, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    properties = {"chat_template": templates["default"], "special_tokens": tokens}
    if "tool_use" in templates:
        properties["tool_chat_template"] = templates["tool_use"]
    # No input of the model keeps the library from adding special tokens to a prompt.
    if "bos_token" in tokens and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]:
        properties["added_bos_token"] = tokens["bos_token"]
    return properties
