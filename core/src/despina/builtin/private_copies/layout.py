"""Decides what a model's private copy holds. It only reads."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from despina.plugins.repository import ModelSource, is_version, is_visible

# A model with a file of one of these kinds may name a path outside its folder.
_CODE = (".py", ".so", ".json")
# Loading one of these may import the modules beside it.
_IMPORTING = (".py", ".joblib", ".pkl", ".pickle", ".skops")
_LONGEST_CODE = 256 << 10
_LONGEST_BARE_FILE = 64 << 20  # A larger one holds its own weights.
_CROWDED = 200  # From a folder with more entries, only those that the model mentions are linked.


class CopyLayout:
    """What one copy holds: files to copy, folders to make, and links. No path has a link among its parents."""

    def __init__(self, source: ModelSource, versions: Collection[int], config: Mapping[str, Any], store: Path) -> None:
        """`store` is the folder that holds the copies."""
        self.files: list[Path] = []
        """To be copied."""
        self.aliases: dict[Path, Path] = {}
        """The model's own links, each with what it leads to, which is copied too."""
        self.folders: set[Path] = set()
        self.links: list[Path] = []
        """All else that those folders hold. These are not copied, and lead back to the original."""
        self._seen: set[Path] = {store}
        self._own_folders: set[Path] = set()
        environment = config["parameters"].get("EXECUTION_ENV_PATH", {"string_value": ""})["string_value"]
        self._environment = os.path.basename(environment)

        given = Path(os.path.abspath(source.folder))
        self._real = source.folder.resolve()
        # The model knows its folder by the name in the repository, which may be that of a link.
        named = given.parent.resolve() / given.name
        self.model_folder = named if source.bare_file is None and named.resolve() == self._real else self._real
        if self.model_folder != self._real:
            self.aliases[self.model_folder] = self._real
        self._seen.update((self._real, *self._real.parents))
        if source.bare_file is not None:
            self._add_bare_file(self._real / source.bare_file.name)
        else:
            self._own_folders.add(self._real)
            for name in filter(is_visible, _names(self._real)):
                if source.flat or not is_version(name) or int(name) in versions:
                    self._add(self._real / name)
        self.folders.update(self._own_folders)
        for path in (*self.files, *self.aliases, *self._own_folders, self._real / "_"):
            self.folders.update(path.parents)
        self._link_the_rest(json.dumps(config))

    def _add(self, path: Path) -> None:
        if path in self._seen or path.name == self._environment:
            return
        self._seen.add(path)
        try:
            mode = path.lstat().st_mode
        except OSError:
            return
        if stat.S_ISLNK(mode):
            if os.path.exists(path):
                self.aliases[path] = path.resolve()
                self._add(self.aliases[path])
        elif not os.access(path, os.R_OK):
            return  # If the model needs it, its backend says that it cannot be read.
        elif stat.S_ISREG(mode):
            self.files.append(path)
        elif stat.S_ISDIR(mode):
            names = _names(path)
            # A Python environment records its own path, and is run where it is.
            if "pyvenv.cfg" not in names and "conda-meta" not in names:
                self._own_folders.add(path)
                for name in filter(is_visible, names):
                    self._add(path / name)

    def _add_bare_file(self, file: Path) -> None:
        """Its folder may hold anything. The model has what shares its name, what it names and what it can import."""
        content = b""
        with contextlib.suppress(OSError):
            if file.is_file() and file.stat().st_size <= _LONGEST_BARE_FILE:
                content = file.read_bytes()
        folders = [file.parent]
        for folder in folders:
            for name in filter(is_visible, _names(folder)):
                path = folder / name
                mention = os.fsencode(path.relative_to(file.parent))
                namesake = folder == file.parent and name.startswith(f"{file.stem}.")
                module = file.suffix in _IMPORTING and (path.suffix == ".py" or os.path.isfile(path / "__init__.py"))
                if path == file or namesake or module or (os.path.isfile(path) and mention in content):
                    self._add(path)
                elif os.path.isdir(path) and not os.path.islink(path) and mention + b"/" in content:
                    folders.append(path)

    def _link_the_rest(self, config: str) -> None:
        code = [path for path in self.files if path.suffix in _CODE]
        reaches_out = bool(code) or ".." in config
        taken = {*self.files, *self.aliases, *self.folders}
        words: set[str] | None = None
        searched = self.folders if reaches_out else self._own_folders
        for folder in searched:
            names = _names(folder)
            if len(names) > _CROWDED and folder not in self._own_folders:
                # Else a repository of 1,000 such models would take a million links.
                if words is None:
                    words = _words(config, code)
                names = [name for name in names if name in words or name.partition(".")[0] in words]
            self.links += [folder / name for name in names if name != "__pycache__" and folder / name not in taken]
        # A link may lead to something that is not copied, in a folder that the copy would otherwise lack.
        for target in set(self.aliases.values()) - taken - set(self.links):
            self.folders.update(target.parents)
            self.links.append(target)


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _words(config: str, code: list[Path]) -> set[str]:
    texts = [config]
    for path in code:
        with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            texts.append(file.read(_LONGEST_CODE))
    return set(re.findall(r"[\w-]+", "\n".join(texts)))
