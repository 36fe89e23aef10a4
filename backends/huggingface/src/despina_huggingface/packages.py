"""Says which packages a model lacks and how to get them, without importing any."""

import importlib.util

from despina.backend import Unavailable

_DISTRIBUTIONS = {"PIL": "pillow", "sentence_transformers": "sentence-transformers"}


def installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) is not None for module in modules)


def require(what: str, *modules: str) -> None:
    """`what` is the subject of the sentence that names the missing ones."""
    if missing := [_DISTRIBUTIONS.get(module, module) for module in modules if not installed(module)]:
        raise Unavailable(f"{what} needs {' and '.join(missing)}; run: pip install {' '.join(missing)}")


def pytorch_modules(task: str) -> tuple[str, ...]:
    """What runs a task's model as its authors saved it."""
    extras = {
        "embedding": ("sentence_transformers",),
        "rerank": ("sentence_transformers",),
        "image-classification": ("PIL",),
        "transcription": ("soundfile", "soxr"),
    }
    return ("torch", *extras.get(task, ()))
