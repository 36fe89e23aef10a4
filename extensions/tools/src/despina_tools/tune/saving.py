"""Writes the winner into the repository."""

from pathlib import Path

from despina.plugins.errors import Error
from despina.plugins.repository import ROLLOUT, entries, is_version, version_folders, wanted_versions
from despina_tools.add.staging import copy_in, publish, staging
from despina_tools.files import write_whole
from despina_tools.terminal import note, plain
from despina_tools.tune.editing import parse


def next_version(folder: Path) -> Path:
    numbers = [int(each.name) for each in entries(folder) if is_version(each.name)]
    return folder / str(max(numbers, default=0) + 1)


def save(path: Path, original: bytes | None, text: str | None, files: dict[str, Path], version: Path) -> None:
    """`text` is the new config, if that changes. `version` was the next version's folder when tuning began."""
    if (path.read_bytes() if path.exists() else None) != original:
        raise Error(f"{path} was changed while tuning ran, so it is left alone; the report holds the change")
    folder = version.parent
    if next_version(folder) != version:
        raise Error(f"the versions in {folder} changed while tuning ran, so it is left alone")
    if files:
        with staging(folder) as stage:
            copy_in(files, stage / version.name)
            publish(stage / version.name, version)
        print(f"Saved as version {version.name}, in {plain(str(version))}. The version before it is unchanged.")
        policy = parse(text or (original or b"").decode(errors="replace")).get("version_policy")
        if (folder / ROLLOUT).exists():
            note(f"This model has a rollout, so version {version.name} is served once it is staged or promoted.")
        elif int(version.name) not in wanted_versions(policy, list(version_folders(folder))):
            note(f"The version_policy in {path} does not select version {version.name}, so it is not served yet.")
    if text is not None:
        write_whole(path, text.replace("\n", "\r\n") if b"\r\n" in (original or b"") else text)
        print(f"Saved in {plain(str(path))}. It takes effect when the model is next loaded.")
