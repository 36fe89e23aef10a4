"""Exports the engine's statistics as `vllm:*` metrics."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from despina.backend import Context, Metric

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_WHOLE = (1, 2.5, 5, 10, 15, 20, 30, 40, 50, 60)


class Exporter(StatLoggerBase):
    """vLLM calls `record` after each step of the engine, and would end the engine if that raised."""

    def __init__(self, vllm_config: VllmConfig, engine_index: int = 0, *, context: Context) -> None:
        self._logger = context.logger
        self._failed: set[str] = set()
        with self._guarded("all"):
            self._register(vllm_config, engine_index, context)

    @contextlib.contextmanager
    def _guarded(self, group: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if group not in self._failed:
                self._failed.add(group)
                self._logger.warning("vLLM's metrics (%s) cannot be recorded, and generation goes on: %r", group, error)

    def _register(self, vllm_config: VllmConfig, engine_index: int, context: Context) -> None:
        labels = {"model": context.name, "version": str(context.version)}
        longest = vllm_config.model_config.max_model_len
        tokens = [size for power in range(10) for step in (1, 2, 5) if (size := step * 10**power) <= longest]

        def counter(name: str, text: str) -> Metric:
            return context.metrics.series("counter", f"vllm:{name}", text, labels=labels)

        def histogram(name: str, text: str, buckets: Any) -> Metric:
            return context.metrics.series("histogram", f"vllm:{name}", text, labels=labels, buckets=buckets)

        def gauge(name: str, text: str) -> Metric:
            # Engines add up in a counter, but would overwrite each other in a gauge.
            engine = {"engine": f"{context.instance}/{context.device.index + engine_index}"}
            return context.metrics.series("gauge", f"vllm:{name}", text, labels=labels | engine)

        self._prompt = counter("prompt_tokens_total", "Prompt tokens processed.")
        self._generated = counter("generation_tokens_total", "Tokens generated.")
        self._preempted = counter("num_preemptions_total", "Requests put back for lack of KV cache.")
        self._first = histogram("time_to_first_token_seconds", "Time to a request's first token.", _FIRST_TOKEN)
        self._between = histogram("time_per_output_token_seconds", "Time between a request's tokens.", _PER_TOKEN)
        self._whole = histogram("e2e_request_latency_seconds", "Time to a request's last token.", _WHOLE)
        self._prompt_sizes = histogram("request_prompt_tokens", "Prompt tokens of a request.", tokens)
        self._answer_sizes = histogram("request_generation_tokens", "Tokens generated for a request.", tokens)
        self._n = histogram("request_params_n", "The n of a request.", (1, 2, 5, 10, 20))
        self._gauges = (
            gauge("num_requests_running", "Requests in the running batch."),
            gauge("num_requests_waiting", "Requests that wait for a place in the batch."),
            gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1."),
        )
        self._levels: tuple[float, ...] = (0, 0, 0)

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        if "all" in self._failed:
            return
        with self._guarded("preemptions"):
            for stats in (scheduler_stats, iteration_stats):
                # Since vLLM 0.35 they are counted in the first, and before that in the second.
                if preempted := getattr(stats, "num_preempted_reqs", 0):
                    self._preempted.add(preempted)
        if scheduler_stats is not None:
            with self._guarded("gauges"):
                self._record_levels(scheduler_stats)
        if iteration_stats is not None:
            with self._guarded("tokens"):
                self._record_step(iteration_stats)
            with self._guarded("finished requests"):
                self._record_finished(iteration_stats)

    def _record_levels(self, stats: SchedulerStats) -> None:
        # Each update is a message to the server, so only changes are sent.
        levels = (stats.num_running_reqs, stats.num_waiting_reqs + stats.num_skipped_waiting_reqs, stats.kv_cache_usage)
        for gauge, level, before in zip(self._gauges, levels, self._levels, strict=True):
            if level != before:
                gauge.set(level)
        self._levels = levels

    def _record_step(self, stats: IterationStats) -> None:
        for counter, amount in (
            (self._prompt, stats.num_prompt_tokens),
            (self._generated, stats.num_generation_tokens),
        ):
            if amount:
                counter.add(amount)
        for histogram, values in (
            (self._first, stats.time_to_first_tokens_iter),
            (self._between, stats.inter_token_latencies_iter),
            (self._n, stats.n_params_iter),
        ):
            for value in values:
                histogram.observe(value)

    def _record_finished(self, stats: IterationStats) -> None:
        for request in stats.finished_requests:
            self._whole.observe(request.e2e_latency)
            self._prompt_sizes.observe(request.num_prompt_tokens)
            self._answer_sizes.observe(request.num_generation_tokens)

    def log_engine_initialized(self) -> None:
        pass
