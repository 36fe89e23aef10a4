"""Moves a `TensorModel`'s batches to its GPU and back, so that its runtime only has to launch kernels.

A batch passes three stages. Each has a stream of its own, events put them in order, and only the last one waits:

    upload    gather the requests' rows in pinned memory, and queue one copy of them all to the GPU
    launch    have the backend queue its kernels, and queue the copies of their results
    collect   wait for those copies

Each batch has its own `_Buffers` from the first stage to the last. So different threads may have different batches in
different stages, which is what `hosting/overlap.py` does.

After `launch`, `preview` gives the results that stay on the GPU. Another pipeline of this process can `upload` those at
once: its stream waits for their event, so no wait on the host stands between the two.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend.context import Context
from despina.base.cuda import device
from despina.base.cuda.pool import ALIGNMENT
from despina.base.cuda.streams import DeviceBuffer, Event, PageableBuffer, PinnedBuffer, Stream, Unfinished
from despina.base.cuda.tensor import CudaTensor, owner_of
from despina.base.datatypes import BY_CONFIG_NAME, Array
from despina.base.shapes import model_shape
from despina.base.tensors import Tensor, on_host

Launch = Callable[[dict[str, Any], Sequence[str]], Mapping[str, Any]]

_SETTINGS = {
    "priority": "PRIORITY_DEFAULT",
    "cuda": {"graphs": False, "busy_wait_events": False, "graph_spec": [], "output_copy_stream": False},
    "input_pinned_memory": {"enable": True},
    "output_pinned_memory": {"enable": True},
    "eager_batching": False,
}

GPU_FIELDS = tuple(f"optimization.{name}" for name in _SETTINGS)
"""For the `BackendSpec.fields` of a backend that has a `GpuPipeline` and CUDA graphs."""

_BATCHES_IN_FLIGHT = 2

# Fewer bytes of results come down sooner than they are set aside for another stream.
_WORTH_A_STREAM = 1 << 20
# A config may allow batches far larger than any that comes. A buffer grows past this only when one does.
_MOST_AT_LOAD = 256 << 20


class _Buffers:
    """The memory and the events of one batch."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        def host_buffer(switch: str) -> PinnedBuffer:
            return PinnedBuffer() if options.get(switch, {}).get("enable", True) else PageableBuffer()

        self.host_inputs, self.host_outputs = host_buffer("input_pinned_memory"), host_buffer("output_pinned_memory")
        self.device_inputs, self.device_outputs = DeviceBuffer(), DeviceBuffer()
        self.uploaded, self.computed = Event(), Event()
        self.done = Event(spin=options.get("cuda", {}).get("busy_wait_events", False))

    def close(self) -> None:
        for buffer in (self.host_inputs, self.host_outputs, self.device_inputs, self.device_outputs):
            buffer.close()
        for event in (self.uploaded, self.computed, self.done):
            event.close()


class GpuBatch:
    """A batch between `upload` and the end of `collect`."""

    def __init__(self, buffers: _Buffers, rows: int, outputs: Sequence[str], kept: Collection[str]) -> None:
        self.buffers = buffers
        self.rows = rows
        self.outputs = outputs
        self.kept = kept
        self.inputs: dict[str, Any] = {}
        self.results: dict[str, Any] = {}
        self.downloads: dict[str, Array] = {}
        """Views of the host buffer, which hold results once `buffers.done` has passed."""
        self.sources: list[object] = []
        """What the queued copies read."""
        self.previewed: Unfinished | None = None
        self.awaited: set[Unfinished] = set()
        """The results of other batches that its upload waits for."""
        self.inputs_at = 0
        """When the last of those was finished."""
        self.computed_at = 0
        self.ended = False


class GpuPipeline:
    """One instance's streams and buffers. A `TensorModel` makes one its `gpu_pipeline`, and closes it."""

    def __init__(
        self,
        context: Context,
        launch: Launch,
        *,
        gpu: int | None = None,
        host_inputs: Collection[str] = (),
        largest: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        """`launch(inputs, outputs)` is like `TensorModel.run`, but only queues its work on `stream`.

        It gets aligned `CudaTensor`s, which it may overwrite and must not keep. BYTES inputs and `host_inputs` are
        arrays. A `CudaTensor` that it returns is read on `stream`, so the next launch may reuse that memory.

        `gpu` is by default the instance's. `largest` has the largest shapes of tensors whose `dims` vary.
        """
        self._options = options = context.config.get("optimization", {})
        self._gpu = device.gpu(context.device.index if gpu is None else gpu)
        self._launch: Launch | None = launch
        self._host_inputs = host_inputs
        self._least_on_own_stream = 1 if options.get("cuda", {}).get("output_copy_stream") else _WORTH_A_STREAM
        self.rows = 0
        """The size of the batch that `launch` is called for."""
        self._last_launched: GpuBatch | None = None
        self._all_buffers: list[_Buffers] = []
        self._streams: list[Stream] = []
        urgent = options.get("priority") == "PRIORITY_MAX"
        spin = options.get("cuda", {}).get("busy_wait_events", False)
        try:
            with self._gpu.current():
                self._streams.extend(Stream(urgent=urgent, spin=spin) for _ in range(3))
                self._reserve(context.config, largest or {})
        except BaseException:
            self.close()
            raise
        self._uploads, self.stream, self._downloads = self._streams
        self._free = list(self._all_buffers)

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
        """All three stages, with results on the host. This is what the model's own `run` calls."""
        rows = next((tensor.shape[0] for tensor in inputs.values() if tensor.shape), 1)
        batch = self.upload({name: [tensor] for name, tensor in inputs.items()}, rows, outputs, ())
        self.launch(batch)
        return self.collect(batch)

    def wait_for_earlier(self) -> None:
        """For a `launch` that is about to change what the last one may still be using. It seldom has to wait."""
        if self._last_launched is not None and not self._last_launched.ended:
            self._last_launched.buffers.done.wait()

    def upload(
        self, parts: Mapping[str, Sequence[Tensor]], rows: int, outputs: Sequence[str], kept: Collection[str]
    ) -> GpuBatch:
        """`parts` has each input's rows, request by request. The outputs in `kept` are to stay on the GPU."""
        with self._gpu.current():
            try:
                buffers = self._free.pop()
            except IndexError:  # The parts of a failed batch run while later batches are under way.
                buffers = self._new_buffers()
            batch = GpuBatch(buffers, rows, outputs, kept)
            try:
                self._gather(batch, parts)
                self._uploads.record(buffers.uploaded)
            except BaseException:
                self._abandon(batch)
                raise
        return batch

    def launch(self, batch: GpuBatch) -> None:
        assert self._launch is not None
        with self._gpu.current():
            try:
                self.stream.follow(batch.buffers.uploaded)
                self.rows = batch.rows
                results = self._launch(batch.inputs, batch.outputs)
                batch.sources.append(results)
                self._queue_results(batch, {name: results[name] for name in batch.outputs if name in results})
                self._last_launched = batch
            except BaseException:
                self._abandon(batch)
                raise

    def preview(self, batch: GpuBatch) -> dict[str, CudaTensor] | None:
        """Between `launch` and `collect`: the unfinished results, or None unless they all stay on the GPU.

        They are only for `upload` and `to_host`, which wait for them, each in its own way.
        """
        if batch.downloads or not all(isinstance(result, CudaTensor) for result in batch.results.values()):
            return None
        owner = batch.previewed = Unfinished(batch.buffers.done, batch.results)
        return {name: CudaTensor(it.address, it.shape, it.dtype, it.gpu, owner) for name, it in batch.results.items()}

    def collect(self, batch: GpuBatch) -> dict[str, Any]:
        with self._gpu.current():
            try:
                batch.buffers.done.wait()
                batch.computed_at = now = time.monotonic_ns()
                batch.inputs_at = max([min(each.finished_at or now, now) for each in batch.awaited], default=0)
                # A later batch reuses the host buffer.
                results = batch.results | {name: view.copy() for name, view in batch.downloads.items()}
            except BaseException:
                self._abandon(batch)
                raise
            self._release(batch)
        return results

    def close(self) -> None:
        self._launch = None  # It refers to the model, whose weights would then wait for the cycle collector.
        with self._gpu.current():
            while self._streams:
                self._streams.pop().close()
            while self._all_buffers:
                self._all_buffers.pop().close()

    def _new_buffers(self) -> _Buffers:
        self._all_buffers.append(buffers := _Buffers(self._options))
        return buffers

    def _reserve(self, config: Mapping[str, Any], largest: Mapping[str, Sequence[int]]) -> None:
        inputs, outputs = (_largest_size(config, side, largest) for side in ("input", "output"))
        for _ in range(1 if "sequence_batching" in config else _BATCHES_IN_FLIGHT):
            buffers = self._new_buffers()
            buffers.host_inputs.reserve(inputs)
            buffers.device_inputs.reserve(inputs)
            buffers.host_outputs.reserve(outputs)
            if outputs >= self._least_on_own_stream:
                buffers.device_outputs.reserve(outputs)

    def _gather(self, batch: GpuBatch, parts: Mapping[str, Sequence[Any]]) -> None:
        """The host buffer has the layout of the device's, so that neighbours on the host go up in one copy."""
        sizes = {}
        for name, tensors in parts.items():
            if name in self._host_inputs or tensors[0].dtype.hasobject:
                arrays = list(map(on_host, tensors))
                batch.inputs[name] = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
            else:
                sizes[name] = math.prod(_joined_shape(tensors)) * tensors[0].dtype.itemsize
        offsets, total = _lay_out(sizes.values())
        host = batch.buffers.host_inputs
        source, target = host.reserve(total), batch.buffers.device_inputs.reserve(total)
        unsent = end = 0
        for name, offset in zip(sizes, offsets, strict=True):
            tensors = parts[name]
            shape, dtype = _joined_shape(tensors), tensors[0].dtype
            batch.inputs[name] = CudaTensor(target + offset, shape, dtype, self._gpu.index, batch.buffers)
            if unsent == end:
                unsent = offset
            end = offset
            if len(tensors) > 1 and set(map(type, tensors)) == {np.ndarray}:
                np.concatenate(tensors, out=host.array(shape, dtype, offset), casting="no")
                end += sizes[name]
                continue
            for tensor in tensors:
                if (lent := CudaTensor.view(tensor)) is None:
                    np.copyto(view := host.array(tensor.shape, dtype, end), on_host(tensor), casting="no")
                    end += view.nbytes
                else:
                    batch.sources.append(lent)
                    self._uploads.copy(target + unsent, source + unsent, end - unsent)
                    if isinstance(owner := owner_of(lent), Unfinished) and owner not in batch.awaited:
                        batch.awaited.add(owner)
                        owner.order(self._uploads)
                    self._uploads.copy(target + end, lent.address, lent.nbytes)
                    unsent = end = end + lent.nbytes
        self._uploads.copy(target + unsent, source + unsent, end - unsent)

    def _queue_results(self, batch: GpuBatch, results: Mapping[str, Any]) -> None:
        buffers, stream = batch.buffers, self.stream
        leaving = {}
        for name, result in results.items():
            if not isinstance(result, CudaTensor):
                batch.results[name] = result
            elif name in batch.kept:
                own = batch.results[name] = CudaTensor.empty(result.shape, result.dtype, self._gpu.index)
                stream.copy(own.address, result.address, result.nbytes)
            else:
                leaving[name] = result
        offsets, total = _lay_out(result.nbytes for result in leaving.values())
        host = buffers.host_outputs.reserve(total)
        # Results that are set aside on the GPU can come down while the next launch overwrites the originals.
        set_aside = total >= self._least_on_own_stream
        target = buffers.device_outputs.reserve(total) if set_aside else host
        for (name, result), offset in zip(leaving.items(), offsets, strict=True):
            stream.copy(target + offset, result.address, result.nbytes)
            batch.downloads[name] = buffers.host_outputs.array(result.shape, result.dtype, offset)
        if set_aside:
            stream.record(buffers.computed)
            stream = self._downloads
            stream.follow(buffers.computed)
            stream.copy(host, target, total)
        stream.record(buffers.done)

    def _abandon(self, batch: GpuBatch) -> None:
        """Copies may be under way, and another batch is about to use their buffers."""
        for stream in self._streams:
            stream.drain()
        self._release(batch)

    def _release(self, batch: GpuBatch) -> None:
        if batch.previewed is not None:
            batch.previewed.finish()
        batch.inputs, batch.results, batch.downloads, batch.sources = {}, {}, {}, []
        batch.previewed, batch.awaited = None, set()
        batch.ended = True
        self._free.append(batch.buffers)


def warn_of_idle_settings(context: Context) -> None:
    """For an instance that has no `GpuPipeline`: log each of the `GPU_FIELDS` that its config sets."""
    why = "with tensors that cannot be on a GPU" if context.device.kind == "GPU" else "that has no GPU"
    for name, default in _SETTINGS.items():
        if context.config.get("optimization", {}).get(name, default) != default:
            context.logger.warning("'optimization.%s' has no effect on an instance %s", name, why)


def _joined_shape(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    first = tuple(tensors[0].shape)
    if len(tensors) == 1:
        return first
    # Such as the states of sequences that have run for different times.
    if any(tuple(tensor.shape[1:]) != first[1:] for tensor in tensors):
        raise ValueError("the requests' tensors differ in shape, and cannot be joined")
    return (sum([tensor.shape[0] for tensor in tensors]), *first[1:])


def _lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """An aligned offset for each size, and where the last one ends."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(-(-end // ALIGNMENT) * ALIGNMENT)
        end = offsets[-1] + size
    return offsets, end


def _largest_size(config: Mapping[str, Any], side: str, largest: Mapping[str, Sequence[int]]) -> int:
    """The bytes of a full batch's inputs or outputs. A size that nothing bounds counts as 1."""
    rows, sizes = config["max_batch_size"], []
    for entry in config[side]:
        shape = largest.get(entry["name"]) or model_shape(entry, rows > 0)
        count = math.prod(map(abs, (rows, *shape[1:]) if rows else shape))
        sizes.append(count * BY_CONFIG_NAME[entry["data_type"]].dtype.itemsize)
    return min(_lay_out(sizes)[1], _MOST_AT_LOAD)
