"""GPUs as the engine sees them. A plugin finds them, in `despina_gpus`."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    index: int
    """The CUDA ordinal, as runtimes and `instance_group.gpus` number it."""
    uuid: str
    name: str
    compute_capability: str


def hide_gpus() -> None:
    """From this process and its workers, so that a model which looks for a GPU by itself finds none."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
