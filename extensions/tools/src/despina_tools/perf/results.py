"""A measurement as plain data, and that as a table or as CSV."""

import collections
import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from despina_tools.load.generator import MAX_IN_FLIGHT
from despina_tools.load.workload import Workload
from despina_tools.perf.measure import Measurement, Method, summary
from despina_tools.perf.server_side import PHASES, spent
from despina_tools.terminal import counted, number, plain

Result = dict[str, Any]

_BUSY = 0.85  # The share of a core at which the client's own queueing shows in its figures.
_PERCENTILES = (50, 90, 95, 99)


def result_of(measured: Measurement, workload: Workload, method: Method, batch_size: int) -> Result:
    window, level, model = measured.window, measured.level, workload.model
    percentiles = sorted({*_PERCENTILES, *filter(None, [method.percentile])})

    def spread(samples: Sequence[int]) -> dict[str, float] | None:
        if not samples:
            return None
        return {"mean": summary(samples, None), **{f"p{each:g}": summary(samples, each) for each in percentiles}}

    seconds = window.duration / 1e9
    members = dict.fromkeys(step["model_name"] for step in model.steps)
    result: Result = {
        **({"concurrency": level.concurrency} if level.concurrency else {"request_rate": level.rate}),
        "seconds": seconds,
        "requests": len(window.latencies),
        "requests_per_second": window.throughput,
        "inferences_per_second": window.throughput * batch_size,
        "latency_ms": spread(window.latencies),
        "stable": measured.stable,
        "failures": dict(measured.failures),
        "client_cpu": window.cpu / window.duration,
        "server": spent(measured.before, measured.after, model.name, model.version),
    }
    if members:
        result["steps"] = {name: spent(measured.before, measured.after, name) for name in members}
    if workload.scripts:
        result["sequences_per_second"] = window.sequences / seconds
    if workload.streaming:
        result["responses_per_second"] = (len(window.firsts) + len(window.gaps)) / seconds
        result["first_response_ms"], result["response_gap_ms"] = spread(window.firsts), spread(window.gaps)
    if level.rate:
        result["send_delay_ms"] = spread(window.delays)
    return {**result, "warnings": list(_warnings(result, measured, method))}


def _warnings(result: Result, measured: Measurement, method: Method) -> Iterator[str]:
    failures = collections.Counter(measured.failures).most_common()
    for message, count in failures[:3]:
        yield f"{counted(count, 'request')} failed: {' '.join(message.split())[:500]}"
    if failures[3:]:
        yield f"{counted(sum(count for _, count in failures[3:]), 'more request')} failed in other ways"
    if result["latency_ms"] is None:
        return
    delay = (result.get("send_delay_ms") or {}).get("mean", 0)
    late = not measured.throttled and delay > max(0.5, result["latency_ms"]["mean"] / 5)
    if result["client_cpu"] > _BUSY:
        yield (
            f"the client is the bottleneck: it used {result['client_cpu']:.0%} of a core, so the server may be faster "
            "than this; raise -b, or run several clients"
        )
    elif late:
        yield (
            f"the client is the bottleneck: it sent requests {number(delay)} ms late on average, which counts in "
            "their latency; give it a core of its own"
        )
    short = not method.request_count and result["requests_per_second"] < 0.9 * measured.level.rate
    if measured.throttled or (short and not late and not measured.failures and result["requests"] > 400):
        held = f", and requests had to wait for one of {MAX_IN_FLIGHT:,} in flight to end" if measured.throttled else ""
        yield f"the rate was not reached{held}; latency grows for as long as the run lasts"
    elif measured.stable is False:
        yield (
            f"the figures did not settle within {method.tolerance:.0%} in {method.max_windows} windows; "
            "raise --measurement-interval, or use a quieter machine"
        )
    if (server := result["server"]) and server["cache_hits"]:
        yield f"{server['cache_hits'] / server['requests']:.0%} of the answers came from the server's response cache"


def _cells(result: Result, percentile: float | None) -> dict[str, float | None]:
    latency, server = result["latency_ms"] or {}, result["server"] or {}
    cells = {"clients": result["concurrency"]} if "concurrency" in result else {"offered/s": result["request_rate"]}
    cells["infer/s"] = result["inferences_per_second"]
    if "sequences_per_second" in result:
        cells["seq/s"] = result["sequences_per_second"]
    cells["mean ms"] = latency.get("mean")
    cells |= {f"p{each:g} ms": latency.get(f"p{each:g}") for each in sorted({50, 90, 99, percentile or 50})}
    cells["queue ms"] = server.get("queue_ms")
    cells["compute ms"] = _compute(server) if server else None
    return {**cells, "batch": server.get("mean_batch_size")}


def _compute(server: dict[str, float]) -> float:
    return sum(server[f"{phase}_ms"] for phase in PHASES[1:])


def heading(result: Result, percentile: float | None) -> str:
    return " ".join(f"{name:>10}" for name in _cells(result, percentile))


def lines(result: Result, percentile: float | None) -> Iterator[str]:
    yield " ".join(f"{'-' if cell is None else number(cell):>10}" for cell in _cells(result, percentile).values())
    indent = " " * 11
    for key, title in (("first_response_ms", "time to first response"), ("response_gap_ms", "gap between responses")):
        if times := result.get(key):
            yield f"{indent}{title}: " + ", ".join(
                f"{name} {number(times[name])} ms" for name in ("mean", "p50", "p99")
            )
    if result.get("response_gap_ms"):
        yield f"{indent}{number(result['responses_per_second'])} responses/s"
    for name, server in result.get("steps", {}).items():
        if server:
            times = f"queue {number(server['queue_ms'])} ms, compute {number(_compute(server))} ms"
            yield f"{indent}step {plain(name)}: {times}, batch {number(server['mean_batch_size'])}"
    for warning in result["warnings"]:
        yield f"{indent}warning: {plain(warning)}"


def as_csv(results: Sequence[Result]) -> str:
    """perf_analyzer's column names, and its microseconds."""
    rows = []
    for result in results:
        latency, server = result["latency_ms"] or {}, result["server"] or {}
        inside = sum(server.get(f"{phase}_ms", 0) for phase in PHASES)
        times = {
            "Network+Server Send/Recv": max(latency["mean"] - inside, 0) if latency and server else None,
            **{f"Server {phase.replace('_', ' ').title()}": server.get(f"{phase}_ms") for phase in PHASES},
            **{f"p{each} latency": latency.get(f"p{each}") for each in _PERCENTILES},
            "Avg latency": latency.get("mean"),
        }
        closed = "concurrency" in result
        rows.append(
            {
                "Concurrency" if closed else "Request Rate": result["concurrency" if closed else "request_rate"],
                "Inferences/Second": round(result["inferences_per_second"], 3),
                **{name: "" if time is None else round(time * 1000) for name, time in times.items()},
            }
        )
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
