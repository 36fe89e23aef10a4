import numpy as np
import pytest
import torch
from support.loader import floats, normal, tensors
from support.torch_models import Mixer, exported, mixer_package, scripted

GPU = "instance_group { kind: KIND_GPU count: 2 }"
X_TO_Y = "max_batch_size: 4" + tensors("input", "x") + tensors("output", "y__0")
MIXER_GRAPH = """ max_batch_size: 2 optimization { cuda { graphs: true graph_spec {
    batch_size: 2
    input { key: "INPUT__0" value { dim: [4, 3] } }
    input { key: "ids" value { dim: 4 } }
    input { key: "scale" value { dim: 1 } }
} } }"""


class WhereAmI(torch.nn.Module):
    def forward(self, x):
        return x.cuda() * (1 if x.is_cuda else -1)


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "sign"), [(GPU, 1), ("instance_group { kind: KIND_MODEL }", -1)])
def test_placement(loader, group, sign):
    name = loader.load(scripted(WhereAmI()), X_TO_Y + group)
    answers = loader.together(name, *({"x": floats([index, 1])} for index in range(32)))
    assert [answer["y__0"].tolist() for answer in answers] == [[[sign * index, sign]] for index in range(32)]


@pytest.mark.gpu
def test_a_program_exported_on_the_cpu_moves(loader):
    layer, x = torch.nn.Linear(2, 2), normal(3, 2)
    answer = loader.infer(loader.load(exported(layer, (torch.tensor(x),)), GPU), {"input": x})
    np.testing.assert_allclose(answer["OUTPUT__0"], layer(torch.tensor(x)).detach(), 1e-3, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("tuning", ["", MIXER_GRAPH], ids=["plain", "graph"])
def test_a_package_compiled_for_cuda(loader, tuning):
    grid, ids, scale = normal(2, 4, 3), np.ones((2, 4), np.int64), normal(2, 1)
    name = loader.load(mixer_package("cuda"), GPU + tuning)
    answer = loader.infer(name, {"INPUT__0": grid, "ids": ids, "scale": scale})
    wanted = Mixer()(torch.tensor(grid), {"ids": torch.tensor(ids)}, scale=torch.tensor(scale))["mixed"]
    np.testing.assert_allclose(answer["mixed"], wanted.detach(), 1e-5, 1e-5)
