import logging
from pathlib import Path

import numpy as np
import pytest

from despina_huggingface.inspection import plan_folder
from despina_huggingface.options import Options


class Loaded:
    """A model in the test's own process, asked without a server."""

    def __init__(self, task):
        self.task, self.runtime = task, task.runtime

    def __call__(self, parameters=None, **inputs):
        rows = {name: [row if isinstance(row, list) else [row] for row in values] for name, values in inputs.items()}
        tensors = {name: np.array([[each.encode() for each in row] for row in rows[name]], object) for name in rows}
        work = self.task.split(tensors, parameters or {})
        for batch in [work.items] if self.task.can_batch else [[item] for item in work.items]:
            for item, result in zip(batch, self.task.run(batch), strict=True):
                item.result = result
        return work.finish()


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def load(cache):
    """Loads a folder as the backend does. It converts in this process, which has imported PyTorch already."""
    from despina_huggingface import conversion, converter
    from despina_huggingface.loading import load_task

    def load(folder: Path, task="", **chosen):
        plan = plan_folder(folder, task=task, trust_remote_code=chosen.get("trust_remote_code", False))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(conversion, "_convert", converter.fill_entry)
            return Loaded(
                load_task(Options(folder, plan.task, plan.files, **chosen), 1, cache, logging.getLogger("test"))
            )

    return load
