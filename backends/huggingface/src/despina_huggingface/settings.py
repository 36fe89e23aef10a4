"""Reads the small JSON files in which a model's authors saved its settings."""

import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from despina.backend import InvalidArgument


class Settings:
    """A model's files, on disk or still on the hub. Names are relative, with `/`."""

    def __init__(self, files: Collection[str], read: Callable[[str], bytes]) -> None:
        self.files = frozenset(files)
        self._read = read

    @classmethod
    def of_folder(cls, folder: Path) -> "Settings":
        return cls(list_files(folder), lambda name: (folder / name).read_bytes())

    def object(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        found = self._parse(name) if name in self.files else {}
        if not isinstance(found, dict):
            raise InvalidArgument(f"it has a {name} that is not a JSON object")
        return found

    def modules(self) -> list[dict[str, Any]]:
        """The modules of a Sentence Transformers model, each with a `type` and a `path`. Empty for any other."""
        if "modules.json" not in self.files:
            return []
        found = self._parse("modules.json")
        if not (isinstance(found, list) and found and all(map(_is_module, found))):
            raise InvalidArgument("it has a modules.json that does not list modules, each with a type and a path")
        for module in found:
            if module["path"].startswith("/") or ".." in module["path"].split("/"):
                raise InvalidArgument(f"it has a modules.json whose path {module['path']!r} leaves its folder")
        return found

    def _parse(self, name: str) -> Any:
        try:
            return json.loads(self._read(name).decode())
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"it has a {name} that is not valid JSON: {error}") from None


def _is_module(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("type"), str) and isinstance(entry.get("path"), str)


def list_files(folder: Path) -> list[str]:
    """Every file under a folder, apart from hidden ones."""
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        inside = Path(parent).relative_to(folder)
        # A Router's modules are the deepest, and the limit also ends a circle of links.
        folders[:] = [name for name in folders if not name.startswith(".") and len(inside.parts) < 4]
        names += [(inside / name).as_posix() for name in files if name[0] != "." and Path(parent, name).is_file()]
    return sorted(names)


def inside(module: dict[str, Any], name: str) -> str:
    """The name of one of a module's files."""
    return Path(module["path"], name).as_posix()


def labels_of(config: dict[str, Any]) -> list[str]:
    """A classifier's labels in the order of its scores, with the defaults of Transformers."""
    names = config.get("id2label")
    try:
        if not names:
            return [f"LABEL_{index}" for index in range(min(config.get("num_labels", 2), 1_000_000))]
        return [str(names[str(index)]) for index in range(len(names))]
    except (KeyError, TypeError):
        raise InvalidArgument("it has a config.json whose id2label does not number its labels from 0") from None
