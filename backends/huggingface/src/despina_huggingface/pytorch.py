"""Loads a model into PyTorch with its own library, and runs it on rows that are already tokenized."""

import inspect
import threading
from collections.abc import Sequence
from typing import Any

import torch

from despina.backend import Array, InvalidArgument, Unavailable
from despina_huggingface.encoder import Network
from despina_huggingface.inspection import has_weights
from despina_huggingface.library import loading_arguments, transformers
from despina_huggingface.options import Options
from despina_huggingface.sentences import Forward
from despina_huggingface.tokens import Row, TextTokenizer

_CLASSES = {
    "text-classification": "AutoModelForSequenceClassification",
    "zero-shot-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "image-classification": "AutoModelForImageClassification",
}
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

LOADING = threading.RLock()
"""Transformers patches PyTorch for the whole process while it loads, so two models must not load at once."""


def device_of(options: Options) -> str:
    if options.gpu is not None and not torch.cuda.is_available():
        raise Unavailable("this build of PyTorch cannot use the GPU; install one with CUDA, or set KIND_CPU")
    return "cpu" if options.gpu is None else f"cuda:{options.gpu}"


def limit_threads(cores: int) -> None:
    """PyTorch counts the machine's cores, even in a container."""
    torch.set_num_threads(min(cores, torch.get_num_threads()))


def load_model(options: Options, class_name: str = "", **arguments: Any) -> Any:
    """In FP32, whatever it was saved in. `lower_precision` follows once the model has been checked."""
    kind = getattr(transformers, class_name or _CLASSES[options.task])
    return _load_whole(kind, options.folder, options, **arguments).to(device_of(options)).eval()


def _load_whole(kind: Any, folder: Any, options: Options, **arguments: Any) -> Any:
    with LOADING:
        model, report = kind.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **loading_arguments(options), **arguments
        )
    # Transformers fills missing weights with random ones. These two take no part in the answers.
    unused = ("masked_spec_embed", "pooler.") if options.task == "embedding" else ("masked_spec_embed",)
    if missing := sorted(name for name in report["missing_keys"] if not any(part in name for part in unused)):
        raise InvalidArgument(f"{options.folder} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return model


def load_sentence_model(options: Options, **arguments: Any) -> Any:
    """A `SentenceTransformer` or a `CrossEncoder`."""
    with LOADING:
        import sentence_transformers

        kind = (
            sentence_transformers.CrossEncoder
            if options.task == "rerank"
            else sentence_transformers.SentenceTransformer
        )
        model: Any = kind(
            str(options.folder),
            device=device_of(options),
            model_kwargs={"dtype": torch.float32, **arguments},
            **loading_arguments(options),
        )
        # The library does not report missing weights. Loading again is quick, since the file is only mapped.
        at_the_top = has_weights(name for name in options.files if "/" not in name)
        if (inner := model.transformers_model) is not None and at_the_top:
            _load_whole(type(inner), options.folder, options, config=inner.config)
    return model.float().eval()


def lower_precision(model: Any, options: Options) -> None:
    if options.precision in _DTYPES:
        model.to(_DTYPES[options.precision])


def _on_device(inputs: dict[str, Array], model: Any) -> dict[str, Any]:
    return {name: torch.from_numpy(array).to(model.device) for name, array in inputs.items()}


def to_numpy(tensor: torch.Tensor) -> Array:
    return tensor.float().cpu().numpy()


def call_model(model: Any, inputs: dict[str, Any]) -> Any:
    """A tokenizer may make type ids that its model does not take."""
    if "token_type_ids" not in inspect.signature(model.forward).parameters:
        inputs = {name: tensor for name, tensor in inputs.items() if name != "token_type_ids"}
    return model(**inputs, return_dict=True)


def network_of(model: Any) -> Network:
    """For a model of Transformers."""

    def run(inputs: dict[str, Array]) -> Array:
        with torch.inference_mode():
            result = call_model(model, _on_device(inputs, model))
            if "start_logits" in result:
                return to_numpy(torch.stack([result.start_logits, result.end_logits], -1))
            return to_numpy(result.logits)

    return run


def forward_of(model: Any, tokenizer: TextTokenizer, task: str) -> Forward:
    """Runs all the modules of a model of Sentence Transformers."""

    def run(rows: Sequence[Row], prompt_length: int) -> list[Array]:
        features = _on_device(tokenizer.pad(rows), model) | ({"prompt_length": prompt_length} if prompt_length else {})
        with torch.inference_mode():
            return list(to_numpy(model(features)["scores" if task == "rerank" else "sentence_embedding"]))

    return run
