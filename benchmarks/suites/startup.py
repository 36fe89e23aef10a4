"""Time to ready and resident memory, with `tiny` loaded."""

import statistics

from benchmarks import traffic, wire
from benchmarks.method import Options, alternate, ratios
from benchmarks.report import Figure, Table, number
from benchmarks.servers import DESPINA, TRITON, serve
from benchmarks.workloads import tiny

_NOTE = (
    "From starting the process until `/v2/health/ready` answers 200, with `tiny` loaded and bytecode cached. "
    "Memory is the sum over the server's processes, after one request."
)


def run(options: Options) -> Table:
    request = traffic.real(tiny)[0]

    def start(name: str) -> tuple[float, float]:
        with serve(name, options.folder / name, options.server_core) as server:
            wire.check_answer(server.post(request.call).tensors(), request.expected, name)
            return server.seconds_to_ready, server.resident_bytes() / 1e6

    for name in (DESPINA, TRITON):
        tiny.write(options.folder / name, name)
        # This start fills the bytecode and file caches.
        start(name)
    starts = alternate((DESPINA, TRITON), start, options.rounds)
    seconds = {name: [result[0] for result in results] for name, results in starts.items()}
    megabytes = {name: [result[1] for result in results] for name, results in starts.items()}

    def medians(samples: dict[str, list[float]], unit: str) -> dict[str, str]:
        return {name: f"{number(statistics.median(values))} {unit}" for name, values in samples.items()}

    ready = ratios(seconds[DESPINA], seconds[TRITON])
    return Table(
        _NOTE,
        [
            Figure("Time to ready, against the baseline", ready, "x", at_most=1, details=medians(seconds, "s")),
            Figure("Resident memory", megabytes[DESPINA], " MB", at_most=150, details=medians(megabytes, "MB")),
        ],
    )
