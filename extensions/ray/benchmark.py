"""The rate and latency of `despina ray`, beside `despina serve` and beside a Ray Serve call that does nothing.

`make bench-ray` runs it, in a network namespace with no route out. Each has one replica of `tiny`, and all cores.
"""

import argparse
import asyncio
import contextlib
import functools
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import ray
import uvloop
from ray import serve
from support.cluster.ray_nodes import ADDRESS, HEAD, Nodes

from benchmarks import generator, traffic, wire, workloads
from benchmarks.method import BenchmarkError, Load, alternate
from benchmarks.servers import DESPINA, Server
from despina.testing import ServerProcess

BARE = "A Serve call that does nothing"
PAYLOAD = bytes(16 * 4)  # As large as the model's input.


@serve.deployment(max_ongoing_requests=16384, logging_config={"enable_access_log": False, "log_level": "WARNING"})
class Echo:
    async def __call__(self, payload):
        return payload


async def call_ray(handle, connections, seconds):
    latencies, began = [], time.perf_counter()

    async def client():
        while (sent := time.perf_counter()) < began + seconds:
            if await handle.remote(PAYLOAD) != PAYLOAD:
                raise BenchmarkError("Ray's answer is wrong")
            latencies.append((time.perf_counter() - sent) * 1000)

    await asyncio.gather(*(client() for _ in range(connections)))
    return Load.of(len(latencies) / (time.perf_counter() - began), latencies), len(latencies)


def call_server(server, requests, connections, seconds):
    target = Server(DESPINA, server.process.pid, int(server.http.rpartition(":")[2]), 0, 0)
    run = traffic.run(target, requests, generator.Clients(connections), seconds)
    return run.load(), len(run.timings)


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def replica(application):
    return [each for each in psutil.Process().children(recursive=True) if f":{application}:" in "".join(each.cmdline())]


def measure(contender, connections, seconds):
    """Its `Load`, and the microseconds of CPU that its own processes took for a request."""
    send, processes = contender
    before = cpu_seconds(processes)
    load, count = send(connections, seconds)
    return load, (cpu_seconds(processes) - before) / count * 1e6


def start(stack, folder):
    """Each contender's way to send, and its processes. The bare call's client stands for Despina's frontend."""
    workloads.tiny.write(folder / "models", DESPINA)
    requests = traffic.real(workloads.tiny, wire.json_call)
    nodes = stack.enter_context(contextlib.closing(Nodes(folder)))
    nodes.start("head", HEAD)
    os.environ.update(nodes.env)
    plain = stack.enter_context(ServerProcess(folder / "models"))
    on_ray = stack.enter_context(nodes.serve(folder / "models", "--placement=max_replicas=1"))
    ray.init(ADDRESS, logging_level=logging.WARNING, log_to_driver=False)
    stack.callback(ray.shutdown)
    handle = serve.run(Echo.bind(), name="bare", route_prefix=None)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    loop = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
    return {
        "`despina serve`": (functools.partial(call_server, plain, requests), [psutil.Process(plain.process.pid)]),
        "`despina ray`": (
            functools.partial(call_server, on_ray, requests),
            [psutil.Process(on_ray.process.pid), *replica("despina.tiny")],
        ),
        BARE: (lambda *how: loop.run(call_ray(handle, *how)), [psutil.Process(), *replica("bare")]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        contenders = start(stack, Path(folder))
        if [len(processes) for _, processes in contenders.values()] != [1, 2, 2]:
            raise BenchmarkError("the replicas' processes were not found")
        for contender in contenders.values():
            measure(contender, 8, 1.0)
        print("| In flight | Server | Requests/s | Median, ms | 99th percentile, ms | CPU a request, µs |")
        print("|---:|---|---:|---:|---:|---:|")
        for connections in (1, 64):
            run = functools.partial(measure, connections=connections, seconds=options.seconds)
            rounds = alternate(contenders, lambda name, run=run: run(contenders[name]), options.rounds)
            for name, results in rounds.items():
                loads, costs = zip(*results, strict=True)
                load, cost = Load.median(loads), statistics.median(costs)
                figures = f"{load.rate:,.0f} | {load.p50_ms:.2f} | {load.p99_ms:.2f} | {cost:,.0f}"
                print(f"| {connections} | {name} | {figures} |")


if __name__ == "__main__":
    main()
