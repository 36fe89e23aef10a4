"""A config, and perhaps files, that a load request brings in place of those in the repository."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from despina.base.errors import Error, InvalidArgument, Unsupported, quote
from despina.config import ConfigFile, parse_json, read_config
from despina.repository import ModelSource
from despina.repository.files import Stamp
from despina.repository.local import LocalModel
from despina.repository.source import ROLLOUT
from despina.repository.stored import StoredModel

_OWN_FOLDER = "$$TRITON_MODEL_DIRECTORY/"

# A value may be a list or JSON, so a path can start after any separator. A lone slash is just a character.
_OUTSIDE = re.compile(r"""(^|[\s,;:=|"'(\[])(/[^\s/]|//(?<!://)|~[\w-]*(/|$)|\$[$\w{]|file:)|(?<![\w.])\.\.(/|$)|^/$""")


@dataclass
class Override:
    """What a load call brought. It stays on the model's record until an unload, or a change in the repository."""

    file: ConfigFile
    upload: Path | None = None
    """A temporary repository that holds the request's files."""
    replaces: Stamp | None = None
    """The repository's files at the time."""

    def stored(self, name: str) -> StoredModel | None:
        if self.upload is None:
            return None
        model = LocalModel(ModelSource(name, self.upload / name, self.upload, scratch=self.upload), "")
        model.place = f"(upload {self.upload.name[-8:]})/{name}"
        return model


def standing_override(given: Override | None, earlier: Override | None, stamp: Stamp | None) -> Override | None:
    """The override for a load. A load that brings none keeps the earlier one until the repository's files change."""
    files = stamp and {path: value for path, value in stamp.items() if path != ROLLOUT}
    if given is not None:
        given.replaces = files
        return given
    return earlier if earlier is not None and earlier.replaces == files else None


def read_override(
    name: str, config: str, files: Mapping[str, bytes], stored: StoredModel | None, config_name: str, upload: bool
) -> Override:
    """`upload` is whether the operator allows files at all."""
    if files and not upload:
        raise Unsupported("uploading model files needs --allow-model-upload=true, since they can run any code")
    if not config:
        raise InvalidArgument("File override requires model configuration to be provided; add the parameter 'config'")
    file = parse_json(config, "the request's config")
    outside = set(_outside(file.config))
    if outside and (refused := outside - _operators_own(stored, config_name)):
        raise InvalidArgument(
            f"{min(refused)[0]} may point outside the model's folder, which only a config in the repository can do"
        )
    return Override(file, _store(name, files) if files else None)


def _outside(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each setting that could name a file elsewhere, which a backend might then read, write or run."""
    values = [(f"parameter {quote(key)}", entry["string_value"]) for key, entry in config["parameters"].items()]
    for accelerators in config.get("optimization", {}).get("execution_accelerators", {}).values():
        for each in accelerators:
            values += [(f"parameter {quote(key)} of an accelerator", text) for key, text in each["parameters"].items()]
            # ONNX Runtime's TensorRT provider loads these, by a bare name too.
            if libraries := each["parameters"].get("trt_extra_plugin_lib_paths"):
                yield "parameter 'trt_extra_plugin_lib_paths' of an accelerator", libraries
    for what, text in values:
        if _OUTSIDE.search(text.replace(_OWN_FOLDER, "./")):
            yield what, text
    # These are run, and a relative path would be looked up in the server's own folder or by the system's loader.
    environment = config["parameters"].get("EXECUTION_ENV_PATH", {"string_value": _OWN_FOLDER})["string_value"]
    if not environment.startswith(_OWN_FOLDER):
        yield "parameter 'EXECUTION_ENV_PATH'", environment
    for library in config.get("model_operations", {}).get("op_library_filename", ()):
        yield f"op_library_filename {quote(library)}", library


def _operators_own(stored: StoredModel | None, config_name: str) -> set[tuple[str, str]]:
    """Such settings in the repository's own config. They are allowed, since a client may send that config back."""
    if stored is None:
        return set()
    source = stored.open()
    try:
        return set(_outside(read_config(source.config_path(config_name)).config))
    except Error:
        return set()
    finally:
        if source.scratch is not None:
            shutil.rmtree(source.scratch, ignore_errors=True)


def _store(model: str, files: Mapping[str, bytes]) -> Path:
    upload = Path(tempfile.mkdtemp(prefix="despina-upload-"))
    for name, content in files.items():
        relative = PurePosixPath(name)
        try:
            if relative.is_absolute() or ".." in relative.parts or not relative.parts:
                raise ValueError("it must be a relative path without '..'")
            if len(relative.parts) > 64:
                raise ValueError("it is nested more than 64 folders deep")
            path = upload / model / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except (OSError, ValueError) as error:
            shutil.rmtree(upload, ignore_errors=True)
            raise InvalidArgument(
                f"cannot store file {quote(name)}: {getattr(error, 'strerror', None) or error}"
            ) from None
    return upload
