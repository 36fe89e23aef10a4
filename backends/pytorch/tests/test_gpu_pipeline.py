"""A GPU instance's batches and CUDA graphs. On the doubles, the CPU build computes in the simulated GPU's memory."""

import contextlib
import inspect
import threading
import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support.gpu_batches import execute, launch
from support.gpu_doubles.fixtures import HARDWARE, on
from support.loader import floats, instance_context, parameters, tensors
from support.torch_models import scripted
from torch.utils._python_dispatch import TorchDispatchMode

from despina.backend import Device
from despina_pytorch import cuda, graphs, loading, source
from despina_pytorch import model as model_module
from despina_pytorch.model import TorchModel

X_TO_Y = "max_batch_size: 6 dynamic_batching {}" + tensors("input", "x") + tensors("output", "y__0")
GRAPHS = "optimization { cuda { graphs: true } }"
ON_GPU = "instance_group { kind: KIND_GPU gpus: 0 }"
X = np.arange(12, dtype=np.float32).reshape(6, 2)
CPU = torch.device("cpu")


class Double(torch.nn.Module):
    def forward(self, x):
        return x.mul_(2)


class Previous(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1, 2))

    def forward(self, x):
        answer, self.last = self.last, x
        return answer


class Branching(torch.nn.Module):
    def forward(self, x):
        return x * 2 if bool(x.sum() > 0) else x * 3


class Recorded(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the captured operators on the captured tensors."""

    replays = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert capture_error_mode == "thread_local"
        self._steps = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, kinds, arguments=(), keywords=None):
        self._steps.append((operator, arguments, keywords or {}, result := operator(*arguments, **keywords or {})))
        return result

    def replay(self):
        Recorded.replays += 1
        for operator, arguments, keywords, result in self._steps:
            result.copy_(operator(*arguments, **keywords))


class RefusingWaits(TorchDispatchMode):
    refusals = 0

    def __torch_dispatch__(self, operator, kinds, arguments=(), keywords=None):
        if any(name in str(operator) for name in ("is_nonzero", "item", "_local_scalar_dense")):
            RefusingWaits.refusals += 1
            raise RuntimeError("called a synchronizing CUDA operation")
        return operator(*arguments, **keywords or {})


def simulate_cuda(machine, patch):
    streams = []

    def from_dlpack(tensor):
        machine._run(machine.stream(streams[-1]))
        return torch.from_numpy(machine.view(tensor.address, tensor.nbytes, 0).view(tensor.dtype).reshape(tensor.shape))

    patch.setattr(cuda, "from_dlpack", from_dlpack)
    patch.setattr(torch.Tensor, "is_cuda", True)
    patch.setattr(torch.cuda, "ExternalStream", lambda stream_ptr, device: streams.append(stream_ptr))
    patch.setattr(torch.cuda, "default_stream", lambda device: types.SimpleNamespace(synchronize=lambda: None))
    patch.setattr(torch.cuda, "device", contextlib.nullcontext)
    patch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    patch.setattr(torch.cuda, "CUDAGraph", Recorded)
    patch.setattr(torch.cuda, "graph_pool_handle", object)
    patch.setattr(graphs, "_refusing_waits", RefusingWaits)
    patch.setattr(Recorded, "replays", 0)
    patch.setattr(RefusingWaits, "refusals", 0)
    # The model believes that it is on a GPU, and its tensors are on the CPU.
    patch.setattr(loading, "torch_device", lambda context: CPU)
    on_gpu = vars(loading) | {"torch_device": lambda context: torch.device("cuda", 0)}
    patch.setattr(model_module, "loading", types.SimpleNamespace(**on_gpu))
    patch.setattr(model_module, "Lane", lambda pipeline, device: cuda.Lane(pipeline, CPU))
    patch.setattr(model_module, "capture_graphs", lambda *given: graphs.capture_graphs(*given[:2], CPU))


@pytest.fixture(params=HARDWARE)
def machine(request, monkeypatch):
    with on(request.param) as machine:
        if machine:
            simulate_cuda(machine, monkeypatch)
        yield machine


@pytest.fixture
def load(machine, tmp_path):
    def load(files, config=X_TO_Y):
        model = TorchModel(instance_context(TorchModel, tmp_path, files, config, device=Device("GPU"), isolated=True))
        if machine:
            machine.calls.clear()
        return closing.enter_context(contextlib.closing(model))

    with contextlib.ExitStack() as closing:
        yield load


def test_a_batch_is_one_upload_and_one_wait(machine, load):
    answers = execute(load(scripted(Double())), {"x": X[:1]}, {"x": X[1:]})
    assert_array_equal(np.concatenate([answer["y__0"] for answer in answers]), 2 * X, strict=True)
    assert not machine or [machine.calls[each] for each in ("copy host to device", "sleep", "allocate")] == [1, 1, 0]


def test_a_result_stays_on_the_gpu_and_the_next_step_cannot_change_it(load):
    model = load(scripted(Double()))
    first = execute(model, {"x": X}, keep_on_device=True)[0]["y__0"]
    assert_array_equal(execute(model, {"x": first[1:]})[0]["y__0"], 4 * X[1:])
    assert_array_equal(first.to_host(), 2 * X)


def test_a_step_is_queued_behind_the_last_with_no_wait(machine, load):
    model = load(scripted(Double()))
    unfinished, end_first = launch(model, {"x": X})
    _, end_second = launch(model, {"x": unfinished["y__0"][1:]}, keep_on_device=False)
    assert not machine or not (machine.calls["sleep"] or machine.calls["synchronize stream"])
    assert_array_equal(end_second()["y__0"], 4 * X[1:])
    end_first()


def test_an_input_that_the_module_keeps_is_not_overwritten(load):
    model = load(scripted(Previous()))
    answers = [execute(model, {"x": X[row : row + 1]})[0]["y__0"] for row in range(4)]
    assert_array_equal(np.concatenate(answers[1:]), X[:3])


def test_graphs_serve_each_batch_size_with_its_own_values(machine, load, caplog):
    model = load(scripted(Double()), X_TO_Y + GRAPHS)
    assert model.context.config["parameters"]["despina.hosting"] == {"string_value": "process"}
    inputs = [X, -X, X[:5], X[3:4]]
    answers = [execute(model, {"x": x})[0]["y__0"] for x in inputs]
    for x, answer in zip(inputs, answers, strict=True):
        assert_array_equal(answer, 2 * x, strict=True)
    assert [graph.spec.rows[-1] for graph in model._graphs] == [1, 2, 3, 4, 6]
    assert not machine or Recorded.replays == 4
    assert "CUDA graph" not in caplog.text


def test_a_module_that_looks_at_its_values_gets_no_graph(machine, load, caplog):
    model = load(scripted(Branching()), X_TO_Y + GRAPHS)
    assert "no more CUDA graphs are captured" in caplog.text
    assert RefusingWaits.refusals == 1 if machine else "synchronizing" in caplog.text
    assert [execute(model, {"x": floats([x, x])})[0]["y__0"][0, 0] for x in (1, -1)] == [2, -3]


def test_the_stand_in_for_a_graph_has_pytorchs_parameters():
    for name in ("capture_begin", "capture_end", "replay"):
        own, real = (inspect.signature(getattr(kind, name)).parameters for kind in (Recorded, torch.cuda.CUDAGraph))
        assert list(own) == list(real)[: len(own)]


def test_any_thread_gets_the_state_that_older_releases_keep_for_the_first(monkeypatch):
    from torch._inductor.cudagraph_trees import local

    def prepare():
        source._prepare_thread_for_graphs()
        found.extend(vars(local))

    found = []
    monkeypatch.setattr(source, "_GRAPHS_ON_ANY_THREAD", False)
    thread = threading.Thread(target=prepare)
    thread.start()
    thread.join()
    assert found == ["tree_manager_containers", "tree_manager_locks"]
    assert set(found) <= set(inspect.getsource(inspect.getmodule(torch._inductor.cudagraph_trees)).split('"'))


def test_an_assertion_of_the_compiler_is_not_the_clients_fault(tmp_path, monkeypatch, caplog):
    compiler = {"__name__": "torch._inductor.cudagraph_trees"}
    exec("def run(*arguments): assert False", compiler)
    monkeypatch.setattr(torch, "compile", lambda module, **options: compiler["run"])
    files = {"1/model.py": "import torch\n" + inspect.getsource(Double)}
    with contextlib.closing(TorchModel(instance_context(TorchModel, tmp_path, files, X_TO_Y))) as model:
        assert_array_equal(execute(model, {"x": X.copy()})[0]["y__0"], 2 * X)
    assert "the model runs uncompiled from now on" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tuning", ["", GRAPHS, "optimization { eager_batching: true cuda { output_copy_stream: true } }"]
)
def test_overlapping_batches_keep_their_own_rows(loader, tuning):
    name = loader.load(scripted(Double()), X_TO_Y + ON_GPU + tuning)
    inputs = [X[: 1 + index % 6] + index for index in range(200)]
    for x, answer in zip(inputs, loader.together(name, *({"x": x} for x in inputs)), strict=True):
        assert_array_equal(answer["y__0"], 2 * x, strict=True)


class Lookup(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.embedding(x[:, 0].long(), torch.eye(2, device=x.device))


@pytest.mark.gpu
def test_a_token_out_of_range_fails_alone_and_the_gpu_recovers(loader):
    lookup, double = (loader.load(scripted(module), X_TO_Y + ON_GPU) for module in (Lookup(), Double()))
    assert "fatal CUDA error" in loader.failure(lookup, {"x": floats([9, 0])})[1]
    assert_array_equal(loader.infer(double, {"x": X})["y__0"], 2 * X)
    assert loader.infer(lookup, {"x": floats([1, 0])})["y__0"].tolist() == [[0, 1]]


@pytest.mark.gpu
def test_reduce_overhead_compiles_off_the_first_thread(loader):
    files = {"1/model.py": "import torch\nclass Triple(torch.nn.Module):\n    def forward(self, x): return x * 3"}
    mode = parameters(TORCH_COMPILE_OPTIONAL_PARAMETERS='{"mode": "reduce-overhead"}')
    name = loader.load(files, f'backend: "pytorch" {X_TO_Y} {ON_GPU} {mode}')
    for step in range(5):
        assert_array_equal(loader.infer(name, {"x": X + step})["y__0"], 3 * (X + step))
