"""A stream of ours for the CUDA provider to compute on, so that a run can return as soon as its kernels are queued."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from despina.backend import Context
from despina.backend.cuda import Event, Stream, gpu, wants_graphs
from despina_onnxruntime.options import SHRINKAGE
from despina_onnxruntime.providers import SWITCHES, TENSORRT
from despina_onnxruntime.runtime import CUDA


class SessionStream:
    """A session's `user_compute_stream`. Events put its work in order with a `GpuPipeline`'s."""

    def __init__(self, index: int) -> None:
        self._gpu = gpu(index)
        # An instance that is added later shares the session, and so takes turns.
        self._lock = threading.Lock()
        with self._gpu.current():
            self._stream, self._event = Stream(), Event()
        self.handle = self._stream.handle

    @contextlib.contextmanager
    def inside(self, outer: Stream) -> Iterator[None]:
        """A run in this block comes after what `outer` has now, and before what it gets later."""
        with self._lock:
            # The runtime reuses its host buffers in the next run, whether or not their copies have ended.
            self._stream.wait()
            outer.record(self._event)
            self._stream.follow(self._event)
            try:
                yield
            except BaseException:
                self._stream.drain()  # Its first kernels may be reading the inputs.
                raise
            self._stream.record(self._event)
            outer.follow(self._event)

    def close(self) -> None:
        with self._gpu.current():
            self._stream.close()
            self._event.close()


def wants_stream(context: Context, providers: Mapping[str, Mapping[str, str]]) -> bool:
    """Not for several instances, whose kernels overlap only on the provider's own streams."""
    if CUDA not in providers or TENSORRT in providers or wants_graphs(context):
        return False
    if SHRINKAGE in context.parameters:
        return False  # It frees memory as soon as the run returns.
    if not SWITCHES.get(providers[CUDA].get("do_copy_in_default_stream", "1").lower()):
        return False
    index = context.device.index
    groups = [group for group in context.config.get("instance_group", ()) if group.get("kind") != "KIND_CPU"]
    return sum(group.get("count") or 1 for group in groups if index in (group.get("gpus") or [index])) <= 1


def reads_inputs_on_gpu(runtime: Any) -> bool:
    """Binding an input that an operator wants on the host copies it there at once, with no wait for any stream."""
    # Older releases cannot say where they want them.
    places = runtime.get_input_memory_infos() if hasattr(runtime, "get_input_memory_infos") else [None]
    return all(place is not None and place.name == "Cuda" for place in places)
