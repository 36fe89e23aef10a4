"""Where one model's files are."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from despina.base.errors import NotFound, Unavailable

CONFIG = "config.pbtxt"
CONFIGS = "configs"
ROLLOUT = "rollout.json"
SETTINGS = (CONFIG, CONFIGS, ROLLOUT)
"""What a model's folder holds for the server, as opposed to the backend."""

# Left by tools, not by people. A name that starts with a dot, such as Kubernetes' `..data`, is hidden too.
_LITTER = frozenset({"__pycache__", "lost+found", "__MACOSX", "Thumbs.db", "desktop.ini"})


def entries(folder: Path) -> list[Path]:
    """What a folder holds, sorted, without hidden entries."""
    try:
        names = os.listdir(folder)
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else Unavailable
        raise kind(f"cannot read the folder {folder}: {error.strerror}") from None
    return [folder / name for name in sorted(names) if is_visible(name)]


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def is_model_name(name: str) -> bool:
    """Whether a name from a client can only mean a folder directly inside a repository."""
    return name.isprintable() and 0 < len(name.encode()) < 256 and "/" not in name and is_visible(name)


def is_version(name: str) -> bool:
    return re.fullmatch(r"0|[1-9][0-9]{0,17}", name) is not None


def version_folders(folder: Path) -> dict[int, Path]:
    found = {int(path.name): path for path in entries(folder) if is_version(path.name) and os.path.isdir(path)}
    return dict(sorted(found.items()))


def listing(paths: list[Path]) -> str:
    """A few names, for a message."""
    names = ", ".join(f"{path.name}/" if os.path.isdir(path) else path.name for path in paths[:6])
    if len(paths) > 6:
        return f"{names} and {len(paths) - 6} more"
    return names or "nothing"


@dataclass(frozen=True)
class ModelSource:
    """One model's files on the local disk. `StoredModel.open` makes it, and a load reads from it."""

    name: str
    folder: Path
    """The model's folder. For a bare file, the folder that it happens to be in."""
    repository: Path
    bare_file: Path | None = None
    """A model file that was named on its own. It has no config, and is version 1."""
    modules: tuple[str, ...] = ()
    """The files beside a bare file that are part of its code, by their paths in the folder."""
    flat: bool = False
    """Whether the folder holds the model file itself, as version 1, instead of version folders."""
    scratch: Path | None = None
    """If the folder is a temporary copy, what to remove once no model uses it."""
    original: Path | None = None
    """If it is a private copy of a local folder, that folder."""
    renamed: bool = field(default=False, kw_only=True)
    """Whether it was registered under another name than its folder's, which then overrides its config's too."""

    def in_repository(self, path: Path) -> Path:
        """Where a path in the folder is kept, for what must have the same path at every load."""
        return path if self.original is None else self.original / path.relative_to(self.folder)

    def config_path(self, config_name: str = "") -> Path:
        if self.bare_file is not None:
            # A config.pbtxt beside the file may describe some other model.
            return self.bare_file.with_name(f"{self.bare_file.name} (no config)")
        named = self.folder / CONFIGS / f"{config_name}.pbtxt"
        return named if config_name and os.path.lexists(named) else self.folder / CONFIG

    def versions(self) -> dict[int, Path]:
        """Each version's folder, in rising order."""
        return {1: self.folder} if self.flat or self.bare_file is not None else version_folders(self.folder)
