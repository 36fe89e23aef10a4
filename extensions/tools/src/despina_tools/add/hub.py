"""What a model is made of, when it is on Hugging Face."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from despina.plugins.errors import InvalidArgument, Unavailable, quote, suggest
from despina.plugins.repository import Backends
from despina_tools.add import pretrained
from despina_tools.add.sources import Parts, external_data, from_file

_ID = re.compile(
    r"(?:hf://|https://huggingface\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*?)(?:@(?P<revision>\w[\w./-]*?))?/?", re.ASCII
)


class HubId(NamedTuple):
    id: str
    revision: str | None

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]


def hub_id(source: str, backends: Backends) -> HubId | None:
    """If `source` names a model on the hub. What looks like a mistyped path is not sent out as one."""
    if os.path.lexists(source) or (match := _ID.fullmatch(source)) is None:
        return None
    files = {".onnx", ".pt", ".plan", *(Path(name).suffix for spec in backends.specs for name in spec.filenames)} - {""}
    is_path = Path(source).suffix.lower() in files or os.path.isdir(source.partition("/")[0])
    return HubId(match["id"], match["revision"]) if "://" in source or not is_path else None


class HubRepository:
    """One commit of a model on Hugging Face: its task and its list of files."""

    def __init__(self, source: HubId) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import huggingface_hub

        self.id, self.name, self._hub = source.id, source.name, huggingface_hub
        with self._explained():
            info = huggingface_hub.model_info(source.id, revision=source.revision, timeout=30)
        self.commit, self.task = str(info.sha), info.pipeline_tag or ""
        names = (sibling.rfilename for sibling in info.siblings or ())
        self.files = [name for name in names if not name.startswith("/") and ".." not in PurePosixPath(name).parts]

    def download(self, name: str) -> Path:
        """Into Hugging Face's cache, which resumes and shows progress. All files come from one commit."""
        with self._explained():
            return Path(self._hub.hf_hub_download(self.id, name, revision=self.commit))

    def close(self) -> None:
        """The hub's client would keep its connection for as long as the process runs."""
        self._hub.close_session()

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


def from_hub(repository: HubRepository, choices: pretrained.Choices, backends: Backends, file: str = "") -> Parts:
    """Every refusal comes before the weights are downloaded."""
    onnx = [each for each in repository.files if each.endswith(".onnx")]
    if not file and choices.backend not in ("", "vllm", pretrained.BACKEND):
        usual = onnx if len(onnx) == 1 else [each for each in ("model.onnx", "onnx/model.onnx") if each in onnx]
        if not usual:
            raise InvalidArgument(f"say with --file which file of {repository.id} is for that backend")
        file = usual[0]
    if file:
        if file not in repository.files:
            raise InvalidArgument(f"{repository.id} has no file {quote(file)}{suggest(file, repository.files)}")
        return _one_file(repository, file, choices.backend, backends)
    try:
        plan = pretrained.plan(repository.id, repository.files, repository.download, repository.task, choices, backends)
    except InvalidArgument as error:
        if not onnx:
            raise
        command = f"despina add {repository.id} --file={min(onnx, key=len)}"
        raise InvalidArgument(f"{error.message}. To serve its ONNX file, which takes tensors: {command}") from None
    if plan is None:
        return pretrained.for_vllm(repository.name, {"model": repository.id, "revision": repository.commit}, choices)
    files: dict[str, Path | str] = {each: repository.download(each) for each in plan.files}
    files["SOURCE.txt"] = f"{repository.id}@{repository.commit}\n"
    return pretrained.for_backend(repository.name, files, plan.task)


def _labels(settings: dict[str, Any]) -> list[str]:
    names = settings.get("id2label") or {}
    return [" ".join(str(names.get(str(index), "")).split()) for index in range(len(names))]


def _one_file(repository: HubRepository, file: str, backend: str, backends: Backends) -> Parts:
    path = repository.download(file)
    partners: Sequence[str] = external_data(path) if file.endswith(".onnx") else [path.with_suffix(".bin").name]
    for partner in partners:
        if (beside := str(PurePosixPath(file).parent / partner)) in repository.files:
            repository.download(beside)
    parts = from_file(path, repository.name, backend, backends)
    parts.labels = _labels(repository.settings())
    return parts
