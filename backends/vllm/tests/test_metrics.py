"""The exporter and the errors against the installed vLLM's own classes. No engine starts."""

import collections
import logging
from types import SimpleNamespace

import pytest
from vllm import exceptions
from vllm.v1.metrics.stats import FinishedRequestStats, IterationStats, SchedulerStats

from despina.backend import Device, Error, InvalidArgument, Metrics, Unavailable
from despina_vllm import engine
from despina_vllm.metrics import Exporter


class Server:
    """A gateway that takes a worker's control calls about metrics."""

    def __init__(self):
        self.names, self.values = {}, collections.defaultdict(list)

    def check_may_block(self):
        pass

    def call(self, opening):
        self.names[opening.handle] = opening.name.removeprefix("vllm:")
        return SimpleNamespace(result=lambda: None)

    def notify(self, update):
        self.values[self.names[update.handle]].append(update.value)


def exporter(server):
    names = {"name": "m", "version": 1, "instance": "m_0", "device": Device()}
    context = SimpleNamespace(**names, metrics=Metrics(server), logger=logging.getLogger("test"))
    return Exporter(SimpleNamespace(model_config=SimpleNamespace(max_model_len=64)), context=context)


def step():
    scheduler = SchedulerStats(num_running_reqs=2, num_waiting_reqs=3, num_skipped_waiting_reqs=1, kv_cache_usage=0.5)
    iteration = IterationStats()
    iteration.prompt_token_stats.total, iteration.num_generation_tokens = 7, 8
    iteration.time_to_first_tokens_iter.append(0.25)
    iteration.inter_token_latencies_iter.append(0.125)
    iteration.n_params_iter.append(1)
    finished = FinishedRequestStats(None, e2e_latency=1.5, num_prompt_tokens=9, num_generation_tokens=10)
    iteration.finished_requests.append(finished)
    (counting,) = [stats for stats in (scheduler, iteration) if hasattr(stats, "num_preempted_reqs")]
    counting.num_preempted_reqs = 6
    return scheduler, iteration


def test_every_metric_has_the_value_that_vllm_reported(caplog):
    exporter(server := Server()).record(*step())
    assert {name: server.values[name] for name in server.names.values()} == {
        "num_requests_running": [2],
        "num_requests_waiting": [4],
        "kv_cache_usage_perc": [0.5],
        "num_preemptions_total": [6],
        "prompt_tokens_total": [7],
        "generation_tokens_total": [8],
        "time_to_first_token_seconds": [0.25],
        "time_per_output_token_seconds": [0.125],
        "request_params_n": [1],
        "e2e_request_latency_seconds": [1.5],
        "request_prompt_tokens": [9],
        "request_generation_tokens": [10],
    }
    assert not caplog.records


def test_a_statistic_that_has_gone_is_logged_once_and_the_others_go_on(caplog):
    _, iteration = step()
    del iteration.n_params_iter
    logger = exporter(server := Server())
    for _ in range(2):
        logger.record(object(), iteration)
    assert server.values["generation_tokens_total"] == [8, 8] and server.values["request_prompt_tokens"] == [9, 9]
    assert ["n_params_iter" in record.getMessage() for record in caplog.records] == [False, True]


def test_a_metric_that_the_server_refuses_does_not_stop_the_engine_from_starting(caplog):
    class Refusing(Server):
        def call(self, *arguments):
            raise InvalidArgument("it is a gauge already")

    exporter(Refusing()).record(*step())
    (record,) = caplog.records
    assert "it is a gauge already" in record.getMessage()


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (exceptions.VLLMValidationError("the cause"), InvalidArgument),
        (exceptions.RetryableRequestError("the cause"), Unavailable),
        (exceptions.GenerationError("the cause"), Error),
    ],
)
def test_vllms_errors_keep_their_meaning(raised, kind):
    with pytest.raises(Error, match="the cause") as caught, engine._translated():
        raise raised
    assert type(caught.value) is kind
