"""`GpuPipeline` by itself: its copies, its waits and their order, with a launch that only copies."""

import contextlib
import logging
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.gpu_batches import execute, launch
from support.gpu_doubles import arrays
from support.gpu_doubles.fixtures import HARDWARE, on

from despina.backend import Context, CudaTensor, Device, TensorModel, cuda
from despina.base.cuda.device import fatal_error
from despina.base.cuda.streams import Unfinished
from despina.config import read_config
from despina.testing import write_model

WIDTH = 5


class Swap(TensorModel):
    """Its results lie in a buffer that each launch overwrites, as an engine's do."""

    def __init__(self, context):
        super().__init__(context)
        self.gpu_pipeline = cuda.GpuPipeline(context, self.launch)
        self.own = CudaTensor.empty((4 << 20,), np.dtype(np.uint8), 0)

    def run(self, inputs, outputs):
        return self.gpu_pipeline.run(inputs, outputs)

    def launch(self, inputs, outputs):
        results = {}
        for output, x, offset in [("c", inputs["b"], 0), ("d", inputs["a"], 2 << 20)]:
            assert x.address % 256 == 0
            results[output] = CudaTensor(self.own.address + offset, x.shape, x.dtype, 0, self.own)
            self.gpu_pipeline.stream.copy(results[output].address, x.address, x.nbytes)
        return results

    def close(self):
        self.gpu_pipeline.close()
        del self.own


@pytest.fixture(params=HARDWARE)
def machine(request):
    with on(request.param) as machine:
        yield machine


@pytest.fixture
def load(machine, tmp_path):
    def load(optimization="", dims=WIDTH, extra=""):
        tensors = [("input", "a", extra), ("input", "b", extra), ("output", "c", ""), ("output", "d", "")]
        text = " ".join(f'{side} {{ name: "{n}" data_type: TYPE_FP32 dims: {dims} {e} }}' for side, n, e in tensors)
        folder = write_model(tmp_path, "m", f"max_batch_size: 8 {text} optimization {{ {optimization} }}", {})
        config = read_config(folder / "config.pbtxt").config
        places = {"path": folder, "file": Path(), "device": Device("GPU", 0), "logger": logging.getLogger("m")}
        model = Swap(Context(name="m", version=1, config=config, client=None, metrics=None, **places))
        if machine:
            machine.calls.clear()
        return closing.enter_context(contextlib.closing(model))

    with contextlib.ExitStack() as closing:
        yield load


def pair(count, width=WIDTH):
    a = np.arange(count * width, dtype=np.float32).reshape(count, width) + count
    return {"a": a, "b": -a}


def check(inputs, outputs):
    for given, answer in zip(inputs, outputs, strict=True):
        assert_array_equal(answer["c"], given["b"], strict=True)
        assert_array_equal(answer["d"], given["a"], strict=True)


LAUNCH = {"copy device to device": 2}


@pytest.mark.parametrize(
    ("optimization", "width", "downloads"),
    [
        ("", WIDTH, {"copy device to host": 2}),
        ("cuda { output_copy_stream: true }", WIDTH, {"copy device to device": 4, "copy device to host": 1}),
        ("", 1 << 15, {"copy device to device": 4, "copy device to host": 1}),
    ],
)
def test_even_the_first_batch_is_one_upload_and_one_wait(machine, load, optimization, width, downloads):
    inputs = [pair(count, width) for count in (1, 4, 3)]
    check(inputs, execute(load(optimization, width), *inputs))
    assert not machine or machine.calls == {"copy host to device": 1, **LAUNCH, **downloads, "sleep": 1}


def test_tensors_on_the_gpu_are_gathered_and_left_there_with_one_wait(machine, load):
    model, inputs = load(), [pair(1), pair(2)]
    there = [{name: CudaTensor.copy(x, 0) for name, x in each.items()} for each in inputs]
    if machine:
        machine.calls.clear()
    outputs = execute(model, *there, keep_on_device=True)
    assert not machine or machine.calls == {"copy device to device": 4 + 2 + 2, "sleep": 1}
    execute(model, pair(8))
    check(inputs, [{name: tensor.to_host() for name, tensor in each.items()} for each in outputs])


@pytest.mark.parametrize("on_gpu", ["0a", "1a", "2a 0b", "0a 1a 2a", "1a 1b", "0b 1b 2b"])
def test_rows_come_from_wherever_they_are(load, on_gpu):
    inputs = [pair(count) for count in (1, 3, 2)]
    inputs[1]["a"] = inputs[1]["a"][::-1]
    mixed = [
        {name: CudaTensor.copy(x, 0) if f"{index}{name}" in on_gpu else x for name, x in each.items()}
        for index, each in enumerate(inputs)
    ]
    check(inputs, execute(load(), *mixed))


def test_ragged_rows_are_laid_end_to_end(load):
    model = load(dims=-1, extra="allow_ragged_batch: true")
    requests = [type("Request", (), {"inputs": pair(1, size), "outputs": ("c",)}) for size in (2, 700)]
    parts, wanted = model._layout.group(requests)
    model.gpu_pipeline.launch(batch := model.gpu_pipeline.upload(parts, 2, wanted, ()))
    assert_array_equal(model.gpu_pipeline.collect(batch)["c"], np.hstack([each.inputs["b"][0] for each in requests]))


@pytest.mark.parametrize("optimization", ["", "cuda { output_copy_stream: true }"])
def test_the_next_batch_is_queued_before_the_last_has_come_down(machine, load, optimization):
    pipeline, inputs = load(optimization).gpu_pipeline, [pair(2), pair(3), pair(8)]
    batches = [pipeline.upload({name: [x] for name, x in each.items()}, 1, "cd", ()) for each in inputs]
    for batch in batches:
        pipeline.launch(batch)
    assert not machine or not (machine.calls["sleep"] or machine.calls["synchronize stream"])
    # The later kernels run first, and so overwrite the model's buffer before any download on another stream.
    with cuda.gpu(0).current():
        pipeline.stream.wait()
    check(inputs, map(pipeline.collect, batches))


def three_steps(models, given):
    """The last one's outputs. Only then are the others collected."""
    first, end_first = launch(models[0], given)
    second, end_second = launch(models[1], {"a": first["c"], "b": first["d"]})
    _, end_third = launch(models[2], {"a": second["c"], "b": second["d"]}, keep_on_device=False)
    yield end_third()
    end_first(), end_second()


def test_three_pipelines_follow_each_other_with_one_wait(machine, load):
    models = [load() for _ in range(3)]
    for count in (2, 8, 5):
        if machine:
            machine.calls.clear()
        for outputs in three_steps(models, pair(count)):
            check([pair(count)], [outputs])
            copies = {"copy host to device": 1, "copy device to device": 6 + 4 + 4, "copy device to host": 2}
            assert not machine or machine.calls == copies | {"sleep": 1}


@pytest.mark.parametrize("machine", ["doubles"], indirect=True)
def test_without_the_events_they_would_read_memory_that_is_not_written_yet(load, monkeypatch):
    monkeypatch.setattr(Unfinished, "order", lambda self, stream: None)
    (outputs,) = three_steps([load() for _ in range(3)], pair(2))
    assert not np.array_equal(outputs["c"], pair(2)["b"])


def test_an_unfinished_tensor_is_read_on_the_host_after_its_event(load):
    unfinished, end = launch(load(), pair(3))
    assert_array_equal(unfinished["c"][1:].reshape((-1,)).to_host(), pair(3)["b"][1:].ravel())
    end()


def test_a_reader_keeps_the_memory_of_a_batch_that_has_ended_and_closed(load):
    writer, reader = load(), load()
    unfinished, end_writer = launch(writer, pair(2))
    _, end_reader = launch(reader, {"a": unfinished["d"], "b": unfinished["c"]}, keep_on_device=False)
    end_writer()
    late = unfinished["d"]
    del unfinished, end_writer
    execute(writer, pair(8), keep_on_device=True)
    check([pair(2)], [end_reader()])
    writer.gpu_pipeline.close()
    assert_array_equal(execute(reader, {"a": late, "b": late})[0]["d"], pair(2)["a"])


def test_pinned_memory_can_be_turned_off(machine, load):
    check([pair(2)], execute(load("input_pinned_memory { enable: false }"), pair(2)))
    assert not machine or machine.calls["pageable copy"] == 1


def test_buffers_grow_for_sizes_that_vary(load):
    model = load(dims=-1)
    for width in (1, 9000, 0, 7):
        check([pair(2, width)], execute(model, pair(2, width)))


def test_the_pool_grows_rather_than_wait_for_the_gpu_during_a_capture():
    values = np.ones(9 << 18, np.float32)
    with on("doubles") as machine:
        arrays.from_dlpack(CudaTensor.copy(values, 0))
        with cuda.capture_lock:
            thread = threading.Thread(target=lambda: (CudaTensor.copy(values, 0), cuda.trim()))
            thread.start()
            thread.join()
        assert (machine.calls["allocate"], machine.calls["synchronize context"], machine.calls["free"]) == (2, 0, 0)


def test_looking_for_a_fatal_error_starts_nothing_and_passes_over_other_errors():
    with on("doubles") as machine:
        assert (fatal_error(), machine.initialised) == ("", False)
        cuda.gpu(1)
        machine.refusals["cuStreamCreate"] = "OUT_OF_MEMORY"
        assert (fatal_error(), machine.active) == ("", {1})
        machine.refusals.clear()
        machine.faulted = True
        assert "CUDA_ERROR_ILLEGAL_ADDRESS" in fatal_error()
