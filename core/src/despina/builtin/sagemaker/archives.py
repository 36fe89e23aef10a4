"""Finds the model in an archive that SageMaker has unpacked for a multi-model endpoint."""

import contextlib
import os
from pathlib import Path

from despina.plugins.config import is_ensemble, read_config
from despina.plugins.errors import Error, InvalidArgument, quote
from despina.plugins.repository import CONFIG, models_at, version_folders


def find_model(url: str, root: str) -> Path:
    """The model's folder, whose parent is the repository to register. It blocks."""
    top = Path(os.path.realpath(root))
    folder = Path(os.path.realpath(url)) if url.startswith("/") and url.isprintable() else Path("/")
    # Two levels down, so that the repository never holds the other archives.
    if top not in folder.parent.parents:
        raise InvalidArgument(f"the url is {quote(url)} but must be a folder like {Path(root, 'NAME', 'model')}")
    if not os.path.isdir(folder):
        raise InvalidArgument(f"the url is {quote(url)}, and there is no such folder")
    is_model = os.path.lexists(folder / CONFIG) or bool(version_folders(folder))
    models = [source.folder for source in models_at(folder.parent if is_model else folder)]
    for model in models:
        if top not in Path(os.path.realpath(model)).parents:
            raise InvalidArgument(f"{model} is a link that leads out of {root}")
    steps = {model: _steps(model) for model in models}
    for model, names in steps.items():
        # The engine would take such a step from whichever other archive has a model of that name.
        if missing := set(names) - {each.name for each in models}:
            raise InvalidArgument(f"ensemble '{model.name}' depends on {quote(min(missing))}, which its archive lacks")
    return folder if is_model else _entry_point(folder, steps)


def _entry_point(repository: Path, steps: dict[Path, list[str]]) -> Path:
    """The only model, or the only ensemble that is no other's step. A guess could answer from the wrong model."""
    called = {name for names in steps.values() for name in names}
    candidates = [model for model in steps if steps[model] and model.name not in called] or list(steps)
    if not candidates:
        raise InvalidArgument(f"{repository} holds no model; an archive needs a folder such as NAME/1/model.onnx")
    if len(candidates) > 1:
        names = ", ".join(quote(model.name) for model in candidates[:6])
        raise InvalidArgument(
            f"{repository} holds several models ({names}), so it is unclear which to invoke; "
            "give each an archive of its own, or join them in one ensemble"
        )
    return candidates[0]


def _steps(model: Path) -> list[str]:
    # The load reports a faulty config, with its line.
    with contextlib.suppress(Error):
        config = read_config(model / CONFIG).config
        if is_ensemble(config):
            return [step["model_name"] for step in config["ensemble_scheduling"]["step"]]
    return []
