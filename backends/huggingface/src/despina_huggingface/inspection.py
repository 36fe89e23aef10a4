"""Tells from a model's small files what it does and which files it needs, so that a refusal precedes the download."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from despina.backend import InvalidArgument, suggest
from despina_huggingface.packages import installed, pytorch_modules, require
from despina_huggingface.settings import Settings, inside, labels_of

__all__ = ["TASKS", "GeneratesText", "Plan", "plan_folder", "plan_model"]

# The endings of the class names in a config's `architectures` that can do each task. Any encoder can embed.
_ARCHITECTURES = {
    "embedding": ("",),
    "rerank": ("ForSequenceClassification", "ForCausalLM"),
    "text-classification": ("ForSequenceClassification",),
    "zero-shot-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering",),
    "image-classification": ("ForImageClassification", "ForImageClassificationWithTeacher"),
    "transcription": ("ForCTC", "WhisperForConditionalGeneration"),
}
TASKS = tuple(_ARCHITECTURES)
TEXT_TASKS = tuple(task for task in TASKS if task not in ("image-classification", "transcription"))
ONNX_FILES = ("onnx/model.onnx", "model.onnx")

_HUB_TASKS = {
    "sentence-similarity": "embedding",
    "feature-extraction": "embedding",
    "text-ranking": "rerank",
    "zero-shot-classification": "zero-shot-classification",
}
_SAFETENSORS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_PICKLES = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
_SMALL = (".json", ".txt", ".model", ".jinja", ".codes", ".spm")
_VOCABULARIES = re.compile(r"tokenizer\.json|vocab\.(txt|json)|.*\.(model|spm)")


class GeneratesText(InvalidArgument):
    """The model is one for the vLLM backend."""


@dataclass(frozen=True)
class Plan:
    task: str
    """One of `TASKS`."""
    files: tuple[str, ...]
    """The files that serving it takes, as relative paths."""


def plan_model(
    files: Collection[str],
    read: Callable[[str], bytes],
    *,
    hub_task: str = "",
    task: str = "",
    trust_remote_code: bool = False,
) -> Plan:
    """Plan a download, or raise the reason why the model cannot be served. `read` is asked only for JSON files.

    `hub_task` is the hub's pipeline tag, which settles what the files leave open. `task` is the user's choice.
    """
    return _plan(Settings(files, read), hub_task, task, trust_remote_code, on_disk=False)


def plan_folder(folder: Path, *, task: str = "", trust_remote_code: bool = False) -> Plan:
    """The same for a folder that `save_pretrained` wrote."""
    return _plan(Settings.of_folder(folder), "", task, trust_remote_code, on_disk=True)


def has_weights(files: Iterable[str]) -> bool:
    """Whether these files have weights for PyTorch."""
    return any(_SAFETENSORS.fullmatch(name) or _PICKLES.fullmatch(name) for name in map(_base_name, files))


def _plan(settings: Settings, hub_task: str, task: str, trusted: bool, *, on_disk: bool) -> Plan:
    if task and task not in TASKS:
        raise InvalidArgument(f"it cannot have the task {task!r}{suggest(task, TASKS) or '; use ' + ', '.join(TASKS)}")
    modules = settings.modules()
    if "adapter_config.json" in settings.files:
        raise InvalidArgument("it is a PEFT adapter; merge it into its base model with merge_and_unload(), and save")
    if not modules and "config.json" not in settings.files:
        raise InvalidArgument("it has neither config.json nor modules.json, so save_pretrained did not write it")
    config = settings.object("config.json")
    task = _checked_task(task or _likely_task(settings, config, hub_task), settings, config)
    files = _without_weights(settings, modules, trusted)
    if not trusted and (reason := next(_own_code(settings, modules, files), "")):
        raise InvalidArgument(
            f"it comes with code of its own ({reason}); if you trust its authors, "
            "add the flag --backend-config=huggingface,trust-remote-code=true"
        )
    is_transformer = not modules or modules[0]["type"].endswith(".Transformer")
    has_tokenizer = any(_VOCABULARIES.fullmatch(_base_name(name)) for name in files)
    if task != "image-classification" and is_transformer and not has_tokenizer:
        raise InvalidArgument("it has no tokenizer; call the tokenizer's save_pretrained on the same folder")
    weights = _weights(settings, modules)
    onnx = _onnx_files(settings) if task in TEXT_TASKS else []
    if is_transformer and not onnx and not has_weights(name for name in weights if _is_own(name, modules)):
        raise InvalidArgument("it has no weights: neither model.safetensors, pytorch_model.bin nor onnx/model.onnx")
    if onnx and not (has_weights(name for name in weights if "/" not in name) and installed(*pytorch_modules(task))):
        require("it", "onnxruntime")
    else:
        require("it", *pytorch_modules(task), *(["timm"] if is_timm(config) else []))
        if not on_disk:
            onnx = []  # Exporting takes less time than a second download of the weights.
    return Plan(task, tuple(sorted({*files, *weights, *onnx})))


def _architecture(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    if is_timm(config) and not names:
        return "TimmWrapperForImageClassification"
    return str(names[0]) if isinstance(names, list) and names else ""


def is_timm(config: dict[str, Any]) -> bool:
    return "pretrained_cfg" in config


def _library_class(settings: Settings) -> str:
    """The class of Sentence Transformers that saved the model, or nothing."""
    if "modules.json" not in settings.files:
        return ""
    return str(settings.object("config_sentence_transformers.json").get("model_type", "SentenceTransformer"))


def _likely_task(settings: Settings, config: dict[str, Any], hub_task: str) -> str:
    architecture, saved_by = _architecture(config), _library_class(settings)
    if saved_by == "SentenceTransformer":
        return "embedding"
    if saved_by not in ("", "CrossEncoder"):
        raise InvalidArgument(f"it is a {saved_by}, and only dense embeddings are served; serve it from a function")
    if architecture.endswith("ForSequenceClassification"):
        labels = labels_of(config)
        if len(labels) == 1:
            # A Trainer marks a regression as such, and a reranker's one label has no name.
            is_reranker = saved_by or hub_task == "text-ranking" or "sentence_transformers" in config
            return "rerank" if is_reranker or not config.get("problem_type") else "text-classification"
        entails = any(label.lower().startswith("entail") for label in labels)
        return (
            "zero-shot-classification" if entails or hub_task == "zero-shot-classification" else "text-classification"
        )
    if saved_by:
        return "rerank"
    for task in ("token-classification", "question-answering", "image-classification", "transcription"):
        if architecture.endswith(_ARCHITECTURES[task]):
            return task
    if hub_task in _HUB_TASKS:
        return _HUB_TASKS[hub_task]
    if architecture.endswith(("ForCausalLM", "LMHeadModel")) or hub_task in ("text-generation", "image-text-to-text"):
        raise GeneratesText("it generates text, which the vllm backend serves")
    is_bare = architecture.endswith("Model") and not config.get("is_encoder_decoder")
    if is_bare and not hub_task and "preprocessor_config.json" not in settings.files:
        return "embedding"
    kind = f"is for {hub_task}" if hub_task else f"is a {architecture or 'model whose config names no architecture'}"
    raise InvalidArgument(f"it {kind}, and the tasks that can be served are {', '.join(TASKS)}")


def _checked_task(task: str, settings: Settings, config: dict[str, Any]) -> str:
    architecture, saved_by = _architecture(config), _library_class(settings)
    if task == "rerank" and architecture.endswith("ForSequenceClassification") and len(labels_of(config)) != 1:
        raise InvalidArgument(f"it gives {len(labels_of(config))} scores for a pair, and a reranker must give one")
    if not architecture.endswith(_ARCHITECTURES[task]) and (task, saved_by) != ("rerank", "CrossEncoder"):
        raise InvalidArgument(f"it is a {architecture or saved_by or 'bare model'}, which cannot do {task}")
    return task


def _own_code(settings: Settings, modules: list[dict[str, Any]], files: list[str]) -> Iterator[str]:
    """Each setting that would have a library import code which is not its own."""
    for module in modules:
        if not module["type"].startswith("sentence_transformers."):
            yield f"the module {module['type']}"
    for name in files:
        if name.endswith(("config.json", "config_sentence_transformers.json")):
            for key, value in _all_settings(settings.object(name)):
                # Without leave, Sentence Transformers would put its default in place of a foreign activation.
                is_activation = key in ("activation_fn", "sbert_ce_default_activation_function", "activation_function")
                if (
                    (key in ("auto_map", "use_kernels", "kernel_config") and value)
                    or ("attn_implementation" in key and "/" in str(value))
                    or (is_activation and "." in str(value) and not str(value).startswith("torch.nn."))
                ):
                    yield f"{key} in {name}"


def _all_settings(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield key, value
        if isinstance(value, dict):
            yield from _all_settings(value)


def _base_name(name: str) -> str:
    return name.rpartition("/")[2]


def _is_own(name: str, modules: list[dict[str, Any]]) -> bool:
    """Whether a file belongs to the first module, or to a model that has no modules."""
    return name == (inside(modules[0], _base_name(name)) if modules else _base_name(name))


def _model_files(settings: Settings, modules: list[dict[str, Any]]) -> list[str]:
    """The files at the top and in the modules' folders, which leaves out checkpoints and other runtimes' copies."""
    folders = [module["path"] for module in modules if module["path"]]
    for module in modules:
        if module["type"].endswith((".Router", ".Asym")):
            routes = settings.object(inside(module, "router_config.json")) or settings.object(
                inside(module, "config.json")
            )
            if not isinstance(types := routes.get("types", {}), dict):
                raise InvalidArgument("it has a Router whose 'types' is not a JSON object")
            folders += [inside(module, name) for name in types]
    return [
        name
        for name in sorted(settings.files)
        if ".." not in name.split("/") and ("/" not in name or any(map(PurePosixPath(name).is_relative_to, folders)))
    ]


def _without_weights(settings: Settings, modules: list[dict[str, Any]], trusted: bool) -> list[str]:
    endings = (*_SMALL, ".py") if trusted else _SMALL
    return [name for name in _model_files(settings, modules) if name.endswith(endings)]


def _weights(settings: Settings, modules: list[dict[str, Any]]) -> list[str]:
    """Each folder's safetensors, or else its pickles, which the libraries read with `weights_only`."""
    files = _model_files(settings, modules)
    safe = [name for name in files if _SAFETENSORS.fullmatch(_base_name(name))]
    covered = {PurePosixPath(name).parent for name in safe}
    pickles = [name for name in files if _PICKLES.fullmatch(_base_name(name))]
    return safe + [name for name in pickles if PurePosixPath(name).parent not in covered]


def _onnx_files(settings: Settings) -> list[str]:
    for name in ONNX_FILES:
        if name in settings.files:
            return [each for each in settings.files if re.fullmatch(re.escape(name) + r"([._]data(_\d+)?)?", each)]
    return []
