"""Reads `model.json` and `multi_lora.json`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from despina.backend import InvalidArgument, read_text

_LIMIT = 1 << 20


def read_object(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            raise InvalidArgument(f"{path} gives {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
        return found

    if not path.is_file():
        raise InvalidArgument(f"{path} is missing, or is not a file")
    if path.stat().st_size > _LIMIT:
        raise InvalidArgument(f"{path} is larger than the limit of 1 MiB")
    try:
        content = json.loads(read_text(path), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        fault = f"not valid JSON, which allows no comments or trailing commas: {error.msg}"
        raise InvalidArgument(f"{path}:{error.lineno}:{error.colno}: {fault}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InvalidArgument(f"{path} must hold a JSON object")
    return content


def locate(name: str, folder: Path) -> str:
    """A relative path means the version's `folder`, or else the working directory. What is in neither is a hub's id."""
    path, model_folder = Path(name), folder.parent
    if path.is_absolute():
        # The path of a model's private copy ends with that of its folder in the repository.
        for parent in path.parents:
            if parent.name == model_folder.name and str(model_folder).endswith(str(parent)):
                return str(model_folder / path.relative_to(parent))
    return str(folder / name) if name and (folder / name).exists() else name
