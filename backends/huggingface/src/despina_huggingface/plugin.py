"""Registers the backend, without importing any runtime."""

from pathlib import Path

from despina.plugins import BackendSpec, hookimpl


@hookimpl
def despina_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            name="huggingface",
            target="despina_huggingface.model:HuggingFaceModel",
            filenames=("config.json", "modules.json"),
            settings=("trust-remote-code",),
            contests="despina_huggingface.plugin:contests",
        )
    ]


def contests(file: Path, rival: Path) -> bool:
    """Models of every kind keep a config.json beside them, so any other backend's file comes first."""
    return False
