"""Which models get a process for each instance."""

import pytest
import torch

from despina_pytorch.hosting import hosting


@pytest.mark.parametrize(
    ("scripted", "source", "config", "expected"),
    [
        (True, False, {}, "shared"),
        (True, True, {}, "shared"),
        (True, True, {"runtime": "model.py"}, "process"),
        (False, True, {}, "process"),
    ],
)
def test_the_users_python_gets_a_process(tmp_path, scripted, source, config, expected):
    module, file = torch.nn.Linear(1, 1), tmp_path / "model.pt"
    if scripted:
        torch.jit.save(torch.jit.script(module), file)
    else:
        torch.save(module.state_dict(), file)
    if source:
        (tmp_path / "model.py").touch()
    assert hosting(file, config) == expected
