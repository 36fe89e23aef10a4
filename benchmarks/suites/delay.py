"""How long a lone request really waits under a queue delay of 100 µs."""

import itertools
import time

from benchmarks import traffic, wire
from benchmarks.method import BenchmarkError, Options, percentile
from benchmarks.report import Details, Figure, Table
from benchmarks.servers import DESPINA, serve
from benchmarks.workloads import tiny

LOW, HIGH = 100, 250


def run(options: Options) -> Table:
    tiny.write(options.folder, DESPINA, batching=f"max_queue_delay_microseconds: {LOW}")
    requests = itertools.cycle(traffic.real(tiny))
    with serve(DESPINA, options.folder, options.server_core) as server:

        def waits(seconds: float) -> list[float]:
            samples: list[float] = []
            before = server.statistics("tiny")["inference_stats"]["queue"]
            with wire.Connection(server.http) as connection:
                end = time.monotonic() + seconds
                while time.monotonic() < end:
                    # Let the server finish with the statistics call, so that the request is truly alone.
                    time.sleep(0.001)
                    request = next(requests)
                    wire.check_answer(connection.exchange(request.call.encode()).tensors(), request.expected, DESPINA)
                    after = server.statistics("tiny")["inference_stats"]["queue"]
                    if after["count"] != before["count"] + 1:
                        raise BenchmarkError(f"one request took the queue statistic from {before} to {after}")
                    samples.append((after["ns"] - before["ns"]) / 1000)
                    before = after
            return samples

        waits(options.warm_up)
        rounds = [waits(options.seconds) for _ in range(options.rounds)]
    every = [wait for samples in rounds for wait in samples]
    details: Details = {
        "Shortest": min(every),
        "p90": percentile(every, 90),
        "p99": percentile(every, 99),
        "Within the target": f"{sum(LOW <= wait <= HIGH for wait in every) / len(every):.1%} of {len(every):,}",
    }
    medians = [percentile(samples, 50) for samples in rounds]
    return Table(
        "The server's own queue statistic for each lone request to `tiny`.",
        [Figure(f"Median wait under a {LOW} µs delay", medians, " µs", LOW, HIGH, details)],
    )
