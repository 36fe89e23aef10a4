"""Reads a Sentence Transformers model's settings, and runs its usual last modules in numpy.

A module or a setting that is not known here raises `NotCovered`, and then the library runs that part itself.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from despina.backend import Array
from despina_huggingface import activations
from despina_huggingface.settings import Settings, inside

Head = Callable[[Array, int], Array]
"""From one text's hidden states and the length of its prompt to its embedding."""

_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# What the library saves for a Transformer module that only tokenizes and calls the model.
_PLAIN = {
    task: {
        "transformer_task": transformer_task,
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "module_output_name": name,
    }
    for task, transformer_task, output, name in (
        ("embedding", "feature-extraction", "last_hidden_state", "token_embeddings"),
        ("rerank", "sequence-classification", "logits", "scores"),
    )
}
_ON_EMBEDDING = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


class NotCovered(Exception):
    """Its message says what only the library can run, as a sentence that starts with "it"."""


@dataclass(frozen=True)
class Recipe:
    """How the library prepares texts for a model whose first module is a plain Transformer."""

    prompts: dict[str, str]
    default_prompt: str
    max_seq_length: int | None
    do_lower_case: bool
    truncate_dim: int | None
    activation: str
    """For a reranker, the class of what turns its logit into a score."""


def read_recipe(settings: Settings, task: str) -> Recipe:
    config, modules = settings.object("config.json"), _modules(settings, task)
    if modules and (_class_of(modules[0]) != "Transformer" or modules[0]["path"] or modules[0].get("kwargs")):
        raise NotCovered(f"it starts with the module {modules[0]['type']} in {modules[0]['path'] or 'its own folder'}")
    if task == "rerank" and len(modules) > 1:
        raise NotCovered(f"it has the module {modules[1]['type']}")
    if task == "rerank" and not config.get("architectures", [""])[0].endswith("ForSequenceClassification"):
        raise NotCovered("it is not a sequence classifier")
    if any(name.endswith(("processor_config.json", ".jinja")) for name in settings.files if "/" not in name):
        raise NotCovered("it has a processor or a chat template")
    if settings.object("tokenizer_config.json").get("chat_template"):
        raise NotCovered("it has a chat template")
    model, first = {}, {}
    if modules:
        model = settings.object("config_sentence_transformers.json")
        names = (
            name for name in sorted(settings.files) if name.startswith("sentence_") and name.endswith("_config.json")
        )
        first = settings.object("sentence_bert_config.json") or settings.object(next(names, ""))
    known = ("__version__", "model_type", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
    _check_keys("the model", model, (*known, "activation_fn"), {})
    _check_keys("Transformer", first, ("max_seq_length", "do_lower_case"), _PLAIN[task])
    prompts = {"query": "", "document": ""} if task == "embedding" else {}
    prompts |= {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    if (default := model.get("default_prompt_name")) is not None and default not in prompts:
        raise NotCovered(f"it names the default prompt {default!r}, which it does not have")
    activation = (
        model.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    if task == "rerank" and activations.named(activation) is None:
        raise NotCovered(f"it has the activation {activation}")
    return Recipe(
        prompts,
        prompts.get(default or "", ""),
        first.get("max_seq_length"),
        bool(first.get("do_lower_case")),
        model.get("truncate_dim"),
        activation,
    )


def read_head(settings: Settings, folder: Path) -> Head:
    """The modules of an embedding model that follow its Transformer."""
    modules = _modules(settings, "embedding")[1:]
    if not _modules(settings, "embedding"):
        config = settings.object("config.json")
        is_causal = (config.get("architectures") or [""])[0].endswith("ForCausalLM") and config.get("is_causal", True)
        return _pooling({"pooling_mode": "lasttoken" if is_causal else "mean"})
    if not modules or _class_of(modules[0]) != "Pooling":
        raise NotCovered(f"it has {modules[0]['type'] if modules else 'nothing'} in place of a Pooling module")
    pool = _pooling(settings.object(inside(modules[0], "config.json")))
    steps = [_step(module, settings, folder) for module in modules[1:]]

    def head(states: Array, prompt_length: int) -> Array:
        embedding = pool(states, prompt_length)
        for step in steps:
            embedding = step(embedding)
        return embedding

    return head


def pools_first_token(settings: Settings) -> bool:
    """Whether a model that `read_head` covers uses no other token, whatever the prompt."""
    modules = _modules(settings, "embedding")
    config = settings.object(inside(modules[1], "config.json")) if modules else {}
    return _modes(config) == ["cls"] and bool(config.get("include_prompt", True))


def _modules(settings: Settings, task: str) -> list[dict[str, Any]]:
    """The library passes over the modules of a model that another of its classes saved."""
    saved_by = settings.object("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    return settings.modules() if saved_by == ("CrossEncoder" if task == "rerank" else "SentenceTransformer") else []


def _class_of(module: dict[str, Any]) -> str:
    path: str = module["type"]
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _check_keys(owner: str, config: dict[str, Any], known: Collection[str], usual: dict[str, Any]) -> None:
    for key, value in config.items():
        if key not in known and value not in (None, {}, []) and (key not in usual or value != usual[key]):
            raise NotCovered(f"it sets {key} of {owner}")


def _modes(config: dict[str, Any]) -> list[str]:
    chosen = config.get("pooling_mode") or [mode for key, mode in _OLD_POOLING_KEYS.items() if config.get(key)]
    return [chosen] if isinstance(chosen, str) else list(chosen or ["mean"])


def _pooling(config: dict[str, Any]) -> Head:
    known = ("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *_OLD_POOLING_KEYS)
    _check_keys("Pooling", config, known, {})
    modes = _modes(config)
    if unknown := [mode for mode in modes if mode not in _OLD_POOLING_KEYS.values()]:
        raise NotCovered(f"it pools by {unknown[0]!r}")
    include_prompt = config.get("include_prompt", True)
    return lambda states, prompt: np.concatenate(
        [_pool(mode, states, 0 if include_prompt else prompt) for mode in modes]
    )


def _pool(mode: str, states: Array, skipped: int) -> Any:
    """Where the prompt takes up the whole row, each result is still the library's."""
    kept = states[skipped:]
    if mode == "cls":
        return kept[0] if len(kept) else states[0]
    if mode == "lasttoken":
        return kept[-1] if len(kept) else kept.sum(0)
    if mode == "max":
        return kept.max(0, initial=-np.inf)
    if mode == "weightedmean":
        weights = np.arange(skipped + 1, len(states) + 1, dtype=np.float32)
        return (kept * weights[:, None]).sum(0) / max(weights.sum(), 1)
    return kept.sum(0) / max(len(kept), 1) ** (1 if mode == "mean" else 0.5)


def _step(module: dict[str, Any], settings: Settings, folder: Path) -> activations.Activation:
    kind, config = _class_of(module), settings.object(inside(module, "config.json"))
    if kind == "Dropout":
        return activations.identity
    if kind == "Normalize":
        _check_keys(kind, config, (), _ON_EMBEDDING)
        return activations.normalize
    if kind not in ("Dense", "LayerNorm"):
        raise NotCovered(f"it has the module {module['type']}")
    try:
        stored = safetensors.numpy.load_file(folder / inside(module, "model.safetensors"))
    except (FileNotFoundError, TypeError):  # The second is for bfloat16.
        raise NotCovered(f"it keeps the weights of {kind} in a form that only PyTorch reads") from None
    weights = {name: tensor.astype(np.float32) for name, tensor in stored.items()}
    if kind == "LayerNorm":
        _check_keys(kind, config, ("dimension",), {})
        scale, shift = weights["norm.weight"], weights["norm.bias"]
        return lambda vector: (vector - vector.mean()) / np.sqrt(vector.var() + 1e-5) * scale + shift
    _check_keys(
        kind, config, ("in_features", "out_features", "bias", "activation_function", "use_residual"), _ON_EMBEDDING
    )
    if (activation := activations.named(config.get("activation_function", "torch.nn.Tanh"))) is None:
        raise NotCovered(f"it has the activation {config['activation_function']}")

    def dense(vector: Array) -> Array:
        # Unlike `@`, einsum starts no BLAS threads, which would spin on the cores that the model needs.
        result = activation(np.einsum("oi,i", weights["linear.weight"], vector) + weights.get("linear.bias", 0))
        if config.get("use_residual"):
            result += np.einsum("oi,i", weights["residual.weight"], vector) if "residual.weight" in weights else vector
        return result

    return dense
