"""Mistakes in the flags for metrics, logs and traces."""

import logging

import pytest

from despina.base.control import ChangeLogSettings
from despina.base.errors import InvalidArgument
from despina.builtin.metrics.settings import MetricsSettings
from despina.builtin.tracing.file import TraceFile
from despina.builtin.tracing.settings import TraceSettings, read_options
from despina.server.logs import Logs, LogSettings


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("summary_latency=true", "did you mean 'summary_latencies'"),
        ("summary_latencies", "takes KEY=VALUE"),
        ("histograms=maybe", "takes true or false"),
        ("summary_quantiles=99:1", "each from 0 to 1"),
        ("summary_quantiles=nan", "each from 0 to 1"),
        ("summary_quantiles=", "QUANTILE:ERROR"),
    ],
)
def test_metrics_config(option, message):
    with pytest.raises(InvalidArgument, match=message):
        MetricsSettings(metrics_config=(option,))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("level=TIMESTAMPS", "trace file name is not given"),
        ("level=ALL", "takes OFF, TIMESTAMPS or TENSORS"),
        ("rate=0", "must be non-zero"),
        ("rate=²", "takes a whole number from 0"),
        ("file=x", "has no option 'file'"),
        ("mode=jaeger", "takes triton or opentelemetry"),
        ("opentelemetry,url=grpc://user:secret@127.0.0.1:4317", "^(?!.*secret).*takes an HTTP address"),
        ("opentelemetry,url=127.0.0.1:port", "takes an HTTP address"),
        ("opentelemetry,resource=zone", "takes KEY=VALUE"),
        ("opentelemetry,bsp_max_queue_size=0", "takes a whole number from 1"),
    ],
)
def test_trace_config(option, message):
    with pytest.raises(InvalidArgument, match=message):
        TraceSettings(trace_config=(option,))


def test_the_new_trace_flags_win_over_the_old():
    options = read_options(TraceSettings(("rate=5",), "t.json", ("max", "tensors"), trace_rate="9", trace_count="0"))
    assert (options.file, *options.values.values()) == ("t.json", ("TIMESTAMPS", "TENSORS"), 5, 0, 0)


def test_files_that_cannot_be_written_are_refused_at_the_start(tmp_path):
    with pytest.raises(InvalidArgument, match="is not a plain file"):
        TraceFile(str(tmp_path))
    with pytest.raises(InvalidArgument, match="cannot be written"):
        TraceFile(str(tmp_path / "missing/t.json"))
    with pytest.raises(InvalidArgument, match="cannot be written: No such file"):
        Logs(LogSettings(log_file=str(tmp_path / "missing/server.log"))).install()


def test_a_programs_logging_is_left_as_it_was(tmp_path, monkeypatch):
    # pytest's own handlers would put the half character into a report, which its workers cannot send.
    monkeypatch.setattr(logging.root, "handlers", [])

    def state():
        return [(each.level, each.propagate, each.handlers[:]) for each in (logging.root, logging.getLogger("despina"))]

    before = state()
    logs = Logs(LogSettings(log_verbose=1, log_file=str(tmp_path / "log")))
    assert logs.change(ChangeLogSettings())["log_verbose_level"] == 1 and state() == before
    logs.install()
    logging.getLogger("library").warning("half a character: \ud800")
    logs.close()
    assert state() == before
    assert (tmp_path / "log").read_text().endswith('] "half a character: \\ud800"\n')
