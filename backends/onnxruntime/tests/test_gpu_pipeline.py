"""A GPU instance's batches and CUDA graphs. On the doubles, the CPU provider computes in the simulated GPU's memory."""

import contextlib
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.gpu_batches import execute, launch
from support.gpu_doubles.fixtures import HARDWARE, on
from support.loader import instance_context
from support.onnx_models import add_sub, identity

from despina.backend import Device, Unavailable, to_bfloat16
from despina_onnxruntime import session
from despina_onnxruntime.model import OnnxModel
from despina_onnxruntime.providers import CPU, TENSORRT
from despina_onnxruntime.runtime import CUDA

A = np.arange(12, dtype=np.float32).reshape(6, 2)
GRAPHS = "max_batch_size: 6 dynamic_batching {} optimization { cuda { graphs: true } }"


class HostBinding:
    def __init__(self, binding, machine):
        self.binding, self._machine = binding, machine
        self.get_outputs = binding.get_outputs

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self.binding.bind_input(name, "cpu", 0, element_type, shape, self._address(device_type, device_id, buffer_ptr))

    def bind_output(self, name, device_type, device_id=0, element_type=None, shape=None, buffer_ptr=None):
        address = buffer_ptr and self._address(device_type, device_id, buffer_ptr)
        self.binding.bind_output(name, "cpu", 0, element_type, shape, address)

    def _address(self, device_type, device_id, pointer):
        assert (device_type, pointer % 256) == ("cuda", 0)
        return self._machine.view(pointer, 1, device_id).ctypes.data


class HostSession:
    """Like the CUDA provider, it waits for no stream but the one that it was given, and replays a graph on the buffers
    of its capture. On that stream, a run's outputs hold the right values only once the stream has got there."""

    place_of_inputs = "Cuda"

    def __init__(self, runtime, providers, machine):
        self._runtime, self._providers, self._machine, self._graphs = runtime, dict(providers), machine, {}

    def __getattr__(self, name):
        return getattr(self._runtime, name)

    def get_providers(self):
        return list(self._providers)

    def get_input_memory_infos(self):
        return [types.SimpleNamespace(name=self.place_of_inputs) for _ in self._runtime.get_input_memory_infos()]

    def io_binding(self):
        return HostBinding(self._runtime.io_binding(), self._machine)

    def run_with_iobinding(self, binding, options):
        captures = self._providers[CUDA].get("enable_cuda_graph") == "1"
        if captures and (number := options.get_run_config_entry("gpu_graph_id")) != "-1":
            self._machine.note("graph launch" if number in self._graphs else "capture")
            binding = self._graphs.setdefault(number, binding)
        self._runtime.run_with_iobinding(binding.binding, options)
        if self.place_of_inputs == "Cuda" and (stream := int(self._providers[CUDA].get("user_compute_stream", 0))):
            self._machine.enqueue(stream, lambda: self._runtime.run_with_iobinding(binding.binding, options))
            if not is_set(options, "disable_synchronize_execution_providers"):
                self._machine.synchronize(stream)


def is_set(options, key):
    with contextlib.suppress(RuntimeError):
        return options.get_run_config_entry(key) == "1"


@pytest.fixture(params=HARDWARE)
def machine(request, monkeypatch):
    with on(request.param) as machine:
        if machine:
            create = session._create
            monkeypatch.setattr(session, "_prepare_gpu", lambda providers: None)
            monkeypatch.setattr(session, "_create", lambda *of: HostSession(create(*of[:3], [CPU]), of[3], machine))
        yield machine


@pytest.fixture
def load(machine, tmp_path):
    def load(content, config="max_batch_size: 6", isolated=True):
        place = {"device": Device("GPU", 0), "isolated": isolated}
        model = OnnxModel(instance_context(OnnxModel, tmp_path, {"1/model.onnx": content}, config, **place))
        if machine:
            machine.calls.clear()
        return closing.enter_context(contextlib.closing(model))

    with contextlib.ExitStack() as closing:
        yield load


def test_a_batch_goes_up_in_one_copy_from_pinned_memory(machine, load):
    first, second = execute(load(add_sub([None, 2])), {"a": A[:1], "b": A[:1]}, {"a": A[1:], "b": -A[1:]})
    assert_array_equal(first["sum"], 2 * A[:1])
    assert_array_equal(second["difference"], 2 * A[1:])
    assert not machine or [machine.calls[each] for each in ("copy host to device", "sleep", "allocate")] == [1, 2, 0]


@pytest.mark.parametrize(("datatype", "x"), [("FP32", A), ("BOOL", A > 2), ("BF16", to_bfloat16(A))])
def test_outputs_stay_on_the_gpu_and_feed_the_next_run(load, datatype, x):
    model = load(identity(datatype, [None, 2]))
    (first,) = execute(model, {"x": x}, keep_on_device=True)
    assert first["y"].__dlpack_device__() == (2, 0)
    assert_array_equal(execute(model, {"x": first["y"][1:]})[0]["y"], x[1:], strict=True)
    assert_array_equal(first["y"].to_host(), x, strict=True)


def test_a_step_is_queued_behind_the_last_before_that_has_run(machine, load):
    first, second = load(add_sub([None, 2])), load(add_sub([None, 2]))
    unfinished, end_first = launch(first, {"a": 3 * A, "b": A})
    _, end_second = launch(second, {"a": unfinished["sum"], "b": unfinished["difference"]}, keep_on_device=False)
    if machine:
        assert sum(bool(getattr(each, "queue", ())) for each in machine.objects.values()) == 6
    assert_array_equal(end_second()["sum"], 6 * A)
    end_first()


@pytest.mark.parametrize("machine", ["doubles"], indirect=True)
@pytest.mark.parametrize(("count", "place"), [(2, "Cuda"), (1, "Cpu")])
def test_several_instances_or_an_input_for_the_cpu_wait_on_the_host(load, monkeypatch, count, place):
    monkeypatch.setattr(HostSession, "place_of_inputs", place)
    model = load(add_sub([None, 2]), f"max_batch_size: 6 instance_group {{ kind: KIND_GPU count: {count} }}")
    assert (model._session.stream is None) == (count == 2)
    unfinished, end_first = launch(model, {"a": 3 * A, "b": A})
    assert_array_equal(execute(model, {"a": unfinished["sum"], "b": A})[0]["sum"], 5 * A)
    end_first()


def test_graphs_serve_each_batch_size_with_its_own_values(machine, load, caplog):
    model = load(add_sub([None, 2]), GRAPHS)
    assert model.context.config["parameters"]["despina.hosting"] == {"string_value": "process"}
    inputs = [A, -A, A[:5], A[3:4]]
    answers = [execute(model, {"a": a, "b": a})[0]["sum"] for a in inputs]
    for a, answer in zip(inputs, answers, strict=True):
        assert_array_equal(answer, 2 * a, strict=True)
    assert not machine or (machine.calls["graph launch"], machine.calls["capture"]) == (4, 0)
    assert "CUDA graph" not in caplog.text


def test_other_shapes_run_without_a_graph(machine, load):
    shapes = " ".join(f'input {{ key: "{name}" value {{ dim: 2 }} }}' for name in "ab")
    model = load(add_sub([None, None]), GRAPHS.replace("true", f"true graph_spec {{ batch_size: 2 {shapes} }}"))
    for a in (A[:2], A[:3], A.T.copy(), -A[:2]):
        assert_array_equal(execute(model, {"a": a, "b": a})[0]["sum"], 2 * a, strict=True)
    assert not machine or (machine.calls["graph launch"], machine.calls["capture"]) == (2, 0)


def test_no_graph_is_captured_in_a_shared_process(load, caplog):
    model = load(add_sub([None, 2]), GRAPHS, isolated=False)
    assert_array_equal(execute(model, {"a": A, "b": A})[0]["sum"], 2 * A)
    assert "needs the hosting 'process'" in caplog.text


def test_the_tensorrt_provider_gets_pips_libraries_or_advice(tmp_path, monkeypatch):
    (tmp_path / "tensorrt_libs.py").write_text("from despina.backend import Unavailable\nraise Unavailable('loaded')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(session, "has_provider", lambda name: True)
    monkeypatch.setattr(session, "_load_cuda_libraries", lambda: None)
    with pytest.raises(Unavailable, match="loaded"):
        session._prepare_gpu([TENSORRT, CUDA])

    def absent(path):
        raise OSError("libnvinfer.so.10: cannot open shared object file")

    monkeypatch.setattr("ctypes.CDLL", absent)
    assert "needs TensorRT 10: pip install 'tensorrt-cu" in session._why_dropped(TENSORRT)
