"""Latency on `image` for a client on the same machine."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory

from benchmarks import traffic, wire
from benchmarks.method import Load, Options, alternate
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, serve
from benchmarks.workloads import image

Timed = tuple[wire.Tensors, float]
"""An answer, and the seconds that it took."""

_NOTE = (
    "One client sends `image` (602 KB) over one connection. "
    "With shared memory, the time includes copying the input into the region and the output out of it."
)


def run(options: Options) -> Table:
    image.write(options.folder, DESPINA)
    x, y = image.samples[0][0]["x"], image.samples[0][1]["y"]
    with contextlib.ExitStack() as stack:
        region = stack.enter_context(contextlib.closing(SharedMemory(create=True, size=x.nbytes + y.nbytes)))
        stack.callback(region.unlink)
        server = stack.enter_context(serve(DESPINA, options.folder, options.server_core, "--allow-client-shm=true"))
        registration = {"key": f"/{region.name}", "byte_size": region.size}
        server.post(wire.json_post("/v2/systemsharedmemory/region/bench/register", registration))
        connection = stack.enter_context(wire.Connection(server.http))
        request = {
            "inputs": [{**wire.describe("x", x), "parameters": _place(0, x.nbytes)}],
            "outputs": [{"name": "y", "parameters": _place(x.nbytes, y.nbytes)}],
        }
        post = functools.partial(wire.json_post, "/v2/models/image/infer", request)
        by_reference = [traffic.vary(post, number) for number in range(len(image.samples))]
        by_value = [request.call for request in traffic.real(image, wire.binary_call)]
        # Writing one of these also wipes the last answer.
        contents = [inputs["x"].tobytes() + bytes(y.nbytes) for inputs, _ in image.samples]
        memory = region.buf
        assert memory is not None

        def shared(number: int) -> Timed:
            message = by_reference[number].encode()
            started = time.perf_counter()
            memory[:] = contents[number]
            connection.exchange(message).checked()
            answer = {"y": wire.from_raw(bytes(memory[x.nbytes :]), "FP32", list(y.shape))}
            return answer, time.perf_counter() - started

        def binary(number: int) -> Timed:
            message = by_value[number].encode()
            started = time.perf_counter()
            answer = connection.exchange(message).tensors()
            return answer, time.perf_counter() - started

        def measure(ask: Callable[[int], Timed], seconds: float = options.seconds) -> Load:
            before, latencies = server.inferences("image"), []
            numbers, end = itertools.cycle(range(len(image.samples))), time.perf_counter() + seconds
            while time.perf_counter() < end:
                number = next(numbers)
                answer, latency = ask(number)
                latencies.append(latency * 1000)
            wire.check_answer(answer, image.samples[number][1], DESPINA)
            server.check_count(["image"], before + len(latencies))
            return Load.of(len(latencies) / seconds, latencies)

        ways: list[Callable[[int], Timed]] = [shared, binary]
        for ask in ways:
            measure(ask, options.warm_up)
        loads = alternate(ways, measure, options.rounds)

    def figure(label: str, ask: Callable[[int], Timed], target: float | None) -> Figure:
        details = {"p99 ms": Load.median(loads[ask]).p99_ms}
        return Figure(label, [load.p50_ms for load in loads[ask]], " ms", at_most=target, details=details)

    return Table(
        _NOTE, [figure("Median, system shared memory", shared, 1), figure("Median, binary HTTP", binary, None)]
    )


def _place(offset: int, size: int) -> dict[str, str | int]:
    return {"shared_memory_region": "bench", "shared_memory_offset": offset, "shared_memory_byte_size": size}
