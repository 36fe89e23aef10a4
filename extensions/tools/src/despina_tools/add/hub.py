"""What a model is made of, when it is on Hugging Face."""

import contextlib
import importlib.resources
import importlib.util
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from despina.plugins.errors import Error, InvalidArgument, Unavailable, quote, suggest
from despina.plugins.repository import Backends
from despina_tools.add.sources import Parts, external_data, from_file

ID = re.compile(
    r"(?:hf://|https://huggingface\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*?)(?:@(?P<revision>[\w./-]+))?/?", re.ASCII
)

_EMBEDDING = ("sentence-similarity", "feature-extraction")
# The input and the output of each task that the template serves.
_TASKS = {
    "text-classification": ("text", "scores"),
    "image-classification": ("image", "scores"),
    **dict.fromkeys(_EMBEDDING, ("text", "embedding")),
}
_SETTINGS = (".json", ".txt", ".model", ".jinja")


class _HubRepository:
    """One commit of a model on Hugging Face: its task and its list of files."""

    def __init__(self, identifier: str, revision: str | None) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import huggingface_hub

        self.id, self._hub = identifier, huggingface_hub
        with self._explained():
            info = huggingface_hub.model_info(identifier, revision=revision, timeout=30)
        self.commit, self.task = info.sha, info.pipeline_tag or ""
        names = (sibling.rfilename for sibling in info.siblings or ())
        self.files = [name for name in names if not name.startswith("/") and ".." not in PurePosixPath(name).parts]

    def download(self, name: str) -> Path:
        """Into Hugging Face's cache, which resumes and shows progress. All files come from one commit."""
        with self._explained():
            return Path(self._hub.hf_hub_download(self.id, name, revision=self.commit))

    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.download("config.json").read_bytes())) if "config.json" in self.files else {}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
            status = getattr(getattr(error, "response", None), "status_code", None)
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            if status in (401, 403, 404):
                reason = f"it answered {status}; check the id, and for a private or gated model set HF_TOKEN"
            raise Unavailable(
                f"{quote(self.id)} is not a file here, and Hugging Face did not supply it: {reason}"
            ) from None


def from_hub(identifier: str, revision: str | None, file: str, backend: str, backends: Backends) -> Parts:
    repository, name = _HubRepository(identifier, revision), identifier.partition("/")[2]
    onnx = [each for each in repository.files if each.endswith(".onnx")]
    if file:
        if file not in repository.files:
            raise InvalidArgument(f"{identifier} has no file {quote(file)}{suggest(file, repository.files)}")
        return _one_file(repository, name, file, backend, backends)
    if backend == "vllm" or (not backend and repository.task == "text-generation"):
        settings = {"model": identifier, "revision": repository.commit}
        return Parts(name, {"model.json": json.dumps(settings, indent=2) + "\n"}, "vllm")
    weights = [each for each in repository.files if each.endswith(".safetensors") and "/" not in each]
    servable = bool(weights) and repository.task in _TASKS
    installed = all(importlib.util.find_spec(module) for module in ("torch", "transformers"))
    if servable and installed and backend in ("", "python"):
        return _with_transformers(repository, name, weights)
    usual = onnx if len(onnx) == 1 else [each for each in ("model.onnx", "onnx/model.onnx") if each in onnx]
    if usual and backend != "python":
        return _one_file(repository, name, usual[0], backend, backends)
    if servable and not installed:
        raise Unavailable(
            f"{identifier} runs on PyTorch and Transformers; install them: pip install torch transformers"
        )
    raise InvalidArgument(
        f"{identifier} is for the task {quote(repository.task or 'unknown')}, and `add` knows "
        f"{', '.join(_TASKS)} and text-generation; "
        + (f"choose a file with --file: {', '.join(onnx[:8])}" if onnx else "export it to ONNX, or write a model.py")
    )


def _labels(settings: dict[str, Any]) -> list[str]:
    names = settings.get("id2label") or {}
    return [" ".join(str(names.get(str(index), "")).split()) for index in range(len(names))]


def _one_file(repository: _HubRepository, name: str, file: str, backend: str, backends: Backends) -> Parts:
    path = repository.download(file)
    partners: Sequence[str] = external_data(path) if file.endswith(".onnx") else [path.with_suffix(".bin").name]
    for partner in partners:
        if (beside := str(PurePosixPath(file).parent / partner)) in repository.files:
            repository.download(beside)
    parts = from_file(path, name, backend, backends)
    parts.labels = _labels(repository.settings())
    return parts


def _with_transformers(repository: _HubRepository, name: str, weights: list[str]) -> Parts:
    small = [each for each in repository.files if each.endswith(_SETTINGS) and re.fullmatch(r"(\d_\w+/)?[^/]+", each)]
    files: dict[str, Path | str] = {f"weights/{each}": repository.download(each) for each in (*small, *weights)}
    if any(re.match(r"\d_Dense/", each) for each in repository.files):
        raise Error(f"{repository.id} ends in a dense layer of Sentence Transformers; write a model.py for it")
    files["model.py"] = importlib.resources.files(__package__).joinpath("transformers_model.py.in").read_text()
    source, result = _TASKS[repository.task]
    labels = _labels(repository.settings()) if result == "scores" else []
    labelled = ' label_filename: "labels.txt"' if labels else ""
    config = (
        f"# {repository.id} at commit {repository.commit}\n"
        'backend: "python"\nmax_batch_size: 32\ndynamic_batching { }\n\n'
        f'input {{ name: "{source}" data_type: TYPE_STRING dims: [ 1 ] }}\n'
        f'output {{ name: "{result}" data_type: TYPE_FP32 dims: [ {len(labels) or -1} ]{labelled} }}\n'
    )
    return Parts(name, files, "python", labels, config)
