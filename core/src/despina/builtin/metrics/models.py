"""The series of one model version."""

import itertools
import logging
from bisect import bisect_left
from collections.abc import Callable
from time import monotonic_ns

from despina.builtin.metrics.settings import MetricsConfig
from despina.plugins.engine import ModelVersion
from despina.plugins.errors import quote
from despina.plugins.gateway import Request, Response
from despina.plugins.metrics import BOUNDS, PHASES, Distribution, Family, Page, label_text

log = logging.getLogger("despina")

_SUCCESSES = Family("nv_inference_request_success", "counter", "Requests that succeeded")
_FAILURES = Family("nv_inference_request_failure", "counter", "Requests that failed")
_ROWS = Family("nv_inference_count", "counter", "Rows inferred, without cache hits")
_EXECUTIONS = Family("nv_inference_exec_count", "counter", "Batches executed")
_PENDING = Family("nv_inference_pending_request_count", "gauge", "Requests that are accepted and not yet executing")
_HITS = Family("nv_cache_num_hits_per_model", "counter", "Requests answered from the response cache")
_MISSES = Family("nv_cache_num_misses_per_model", "counter", "Requests not found in the response cache")
_FIRST = Family("nv_inference_first_response_histogram_ms", "histogram", "Milliseconds to a request's first response")
_LOAD = Family("nv_model_load_duration_secs", "gauge", "Seconds that the version took to build and warm")
_LATENCY = Family("despina_request_duration_seconds", "histogram", "Time from admission to a successful final response")
_QUEUE = Family("despina_queue_duration_seconds", "histogram", "Time from admission to the start of execution")
_SIZE = Family("despina_batch_size", "histogram", "Rows in an executed batch")
_CUTS = Family("despina_batch_cuts_total", "counter", "Batches, by why they took no more requests")
_RESTARTS = Family("despina_worker_restarts_total", "counter", "Attempts to restart a worker that died or was killed")
_STUCK = Family("despina_stuck_instances", "gauge", "Instances whose work has taken far longer than any before it")
_HANGS = Family("despina_hangs_total", "counter", "Times that an instance was found stuck")

_SPENT = {
    "request": "from admission to the final response",
    "queue": "in the queue",
    "compute_input": "preparing inputs",
    "compute_infer": "in the model",
    "compute_output": "preparing outputs",
    "cache_hit": "on cache hits",
    "cache_miss": "on cache misses",
}


def _timing(part: str, word: str, kind: str) -> Family:
    name = f"nv_{part}_{word}_per_model" if part.startswith("cache") else f"nv_inference_{part}_{word}_us"
    return Family(name, kind, f"Microseconds that requests spent {_SPENT[part]}")


_DURATIONS = {part: _timing(part, "duration", "counter") for part in _SPENT}
_SUMMARIES = {part: _timing(part, "summary", "summary") for part in _SPENT}
_SECONDS = tuple(bound / 1e9 for bound in BOUNDS)
_CUT_REASONS = ("full", "preferred", "shape", "delay", "idle")


def prepare(model: ModelVersion, options: MetricsConfig) -> None:
    """Have a model record what is not recorded by default."""
    if options.summary_latencies:
        model.statistics.keep_summaries()
    for control in model.config.get("model_metrics", {}).get("metric_control", ()):
        family = control.get("metric_identifier", {}).get("family", "")
        if family != _FIRST.name or not options.histogram_latencies:
            log.warning(
                "'model_metrics' of model '%s' has no effect on %s: it sets the buckets of %s, which needs "
                "--metrics-config=histogram_latencies=true",
                *(model.config["name"], quote(family), _FIRST.name),
            )


def _first_response_bounds(model: ModelVersion) -> tuple[float, ...]:
    for control in model.config.get("model_metrics", {}).get("metric_control", ()):
        buckets = control.get("histogram_options", {}).get("buckets")
        if buckets and control.get("metric_identifier", {}).get("family") == _FIRST.name:
            return tuple(sorted({bound for bound in map(float, buckets) if abs(bound) < 1e12}))
    return (100, 500, 2000, 5000)


def time_first_responses(model: ModelVersion, enqueue: Callable[[Request], None]) -> Callable[[Request], None]:
    bounds = [round(bound * 1e6) for bound in _first_response_bounds(model)]
    distribution = model.statistics.first_response
    if distribution is None or distribution.bounds != bounds:
        distribution = model.statistics.first_response = Distribution(bounds)

    def timed(request: Request) -> None:
        callback, since = request.callback, request.arrived

        def respond(response: Response) -> None:
            nonlocal since
            if since and response.error is None:
                distribution.add(monotonic_ns() - since)
            since = 0
            callback(response)

        request.callback = respond
        enqueue(request)

    return timed


def write_model(page: Page, model: ModelVersion, options: MetricsConfig) -> None:
    statistics, config = model.statistics, model.config
    names = model.metric_labels
    labels = label_text(names)
    # `reason` is sorted in among the others.
    head = label_text({name: value for name, value in names.items() if name < "reason"})
    tail = labels[len(head) :]
    cached = config.get("response_cache", {}).get("enable")

    page.sample(_SUCCESSES, labels, statistics.successes)
    for reason, count in statistics.failures.items():
        page.sample(_FAILURES, f'{head},reason="{reason}"{tail}', count)
    page.sample(_ROWS, labels, statistics.rows)
    page.sample(_EXECUTIONS, labels, statistics.executions)
    page.sample(_PENDING, labels, model.pending)
    if options.counter_latencies:
        totals = {"request": statistics.latency.total, "queue": statistics.queue.total}
        totals.update(zip(PHASES, statistics.compute_times, strict=True))
        if cached:
            page.sample(_HITS, labels, statistics.cache_hits)
            page.sample(_MISSES, labels, statistics.cache_misses)
            totals.update(cache_hit=statistics.cache_hit_time, cache_miss=statistics.cache_miss_time)
        for part, total in totals.items():
            page.sample(_DURATIONS[part], labels, total // 1000)
    # With a cache, a quantile of whole requests would mix hits and misses, and so mean nothing.
    left_out = ("request",) if cached else ("cache_hit", "cache_miss")
    for part, distribution in statistics.summaries.items():
        if part not in left_out:
            quantiles = distribution.quantiles(options.summary_quantiles)
            page.summary(_SUMMARIES[part], labels, quantiles, distribution.count, distribution.total // 1000)
    if (first := statistics.first_response) is not None:
        page.histogram(_FIRST, labels, tuple(b / 1e6 for b in first.bounds), first.cumulative(), first.total / 1e6)
    if options.histograms:
        for family, distribution in ((_LATENCY, statistics.latency), (_QUEUE, statistics.queue)):
            page.histogram(family, labels, _SECONDS, distribution.cumulative(), distribution.total / 1e9)
        _write_sizes(page, labels, statistics.batch_sizes(), config["max_batch_size"])
    usual_reasons = _CUT_REASONS if "dynamic_batching" in config else ()
    for reason in dict.fromkeys((*usual_reasons, *statistics.cuts)):
        page.sample(_CUTS, f'{head},reason="{reason}"{tail}', statistics.cuts[reason])
    if "ensemble_scheduling" not in config:
        page.sample(_LOAD, labels, round(model.load_seconds, 6))
        page.sample(_RESTARTS, labels, statistics.restarts)
        page.sample(_STUCK, labels, model.stuck_instances)
        page.sample(_HANGS, labels, statistics.hangs)


def _write_sizes(page: Page, labels: str, sizes: dict[int, int], largest: int) -> None:
    bounds = tuple(2**power for power in range(max(largest - 1, 0).bit_length() + 1))
    counts = [0] * (len(bounds) + 1)
    for size, count in sizes.items():
        counts[bisect_left(bounds, size)] += count
    rows = sum(size * count for size, count in sizes.items())
    page.histogram(_SIZE, labels, bounds, list(itertools.accumulate(counts)), rows)
