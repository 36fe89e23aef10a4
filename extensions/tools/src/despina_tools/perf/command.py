"""The command line of `despina perf`, which follows perf_analyzer's."""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

from despina.plugins.errors import InvalidArgument, quote
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.flags import add_server_flags
from despina_tools.client.remote import Remote, connect
from despina_tools.files import check_writable, write_json, write_whole
from despina_tools.inputs.flags import add_input_flags
from despina_tools.load.generator import MAX_IN_FLIGHT, Level, Window
from despina_tools.load.workload import Workload, run
from despina_tools.perf import results
from despina_tools.perf.measure import SETTLED, Measurement, Method, latency_of, measure
from despina_tools.perf.planning import DATA_HELP, add_request_flags, plan
from despina_tools.terminal import bounded, number, plain, progress

_RANGE = "START[:END[:STEP]]"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("despina perf", description="Measure a model on any KServe v2 server.")
    parser.add_argument("-m", "--model-name", required=True, metavar="MODEL")
    add_request_flags(parser)
    parser.add_argument("--streaming", action="store_true", help="use a stream, as a decoupled model always does")
    parser.add_argument(
        "--input-tensor-format", choices=("binary", "json"), default="binary", help="of HTTP requests and answers"
    )
    # perf_analyzer's choice of client threads, which scripts pass and which means nothing here.
    parser.add_argument("-a", "--async", "--sync", action="store_true", dest="threads", help=argparse.SUPPRESS)

    load = parser.add_argument_group("the load")
    loop = load.add_mutually_exclusive_group()
    loop.add_argument("--concurrency-range", metavar=_RANGE, help="clients that each await their answer (default: 1)")
    loop.add_argument("--request-rate-range", metavar=_RANGE, help="requests a second, whatever the answers do")
    load.add_argument(
        "--request-distribution",
        choices=("constant", "poisson"),
        help="of --request-rate-range; the default is constant",
    )
    load.add_argument(
        "-l",
        "--latency-threshold",
        type=bounded(float, 0),
        metavar="MS",
        help="end the range at the first level that is slower; END may then be 0, for no end",
    )

    method = parser.add_argument_group("the measurement")
    for flags, kind, default, name, text in (
        (("-p", "--measurement-interval"), bounded(float, 1, 86.4e6), 1000, "MS", "a window's length (default: 1000)"),
        (("-s", "--stability-percentage"), bounded(float, 0), 10, "N", "how far windows may differ (default: 10)"),
        (("-r", "--max-trials"), bounded(int, SETTLED), 10, "N", "the most windows for a level (default: 10)"),
        (("--percentile",), bounded(float, 1, 100), None, "P", "show this latency, and judge by it, not by the mean"),
        (("--request-count",), bounded(int, 0), 0, "N", "send exactly this many for a level, in place of windows"),
        (("--warmup-request-count",), bounded(int, 0), 0, "N", "send this many first, unmeasured"),
    ):
        method.add_argument(*flags, type=kind, default=default, metavar=name, help=text)
    method.add_argument("-f", type=Path, dest="csv", metavar="FILE", help="write CSV with perf_analyzer's columns")
    method.add_argument("--json", type=Path, metavar="FILE", help="write every figure as JSON")
    add_input_flags(parser, DATA_HELP)
    add_server_flags(parser)
    return parser


def _levels(flags: argparse.Namespace) -> Iterator[Level]:
    rated = flags.request_rate_range is not None
    flag = "--request-rate-range" if rated else "--concurrency-range"
    text = flags.request_rate_range if rated else flags.concurrency_range or "1"
    read, most = (bounded(float, 0, 1e7), 1e7) if rated else (bounded(int, 0, MAX_IN_FLIGHT), MAX_IN_FLIGHT)
    try:
        parts = [read(part) for part in text.split(":")]
    except argparse.ArgumentTypeError as error:
        raise InvalidArgument(f"{flag}: {error}") from None
    start = parts[0]
    end = parts[1] if len(parts) > 1 else start
    step = parts[2] if len(parts) > 2 else 1
    if end == 0 and flags.latency_threshold:
        end = most
    if len(parts) > 3 or not 0 < start <= end or step <= 0:
        raise InvalidArgument(f"{flag} is {quote(text)} but takes {_RANGE}, each above 0, with END not below START")
    values = itertools.takewhile(lambda value: value <= end * (1 + 1e-9), (start + step * n for n in itertools.count()))
    if flags.request_distribution and not rated:
        raise InvalidArgument("--request-distribution needs --request-rate-range; a closed loop has no schedule")
    poisson = flags.request_distribution == "poisson"
    return (Level(rate=value, poisson=poisson) if rated else Level(value) for value in values)


def main(arguments: list[str]) -> int:
    flags = _parser().parse_args(arguments)
    levels, binary = _levels(flags), flags.input_tensor_format == "binary"
    method = Method(
        flags.measurement_interval / 1000,
        flags.stability_percentage / 100,
        flags.max_trials,
        flags.percentile,
        flags.request_count,
        flags.warmup_request_count,
    )
    check_writable(flags.csv, flags.json, sources=flags.input_data)
    done: list[results.Result] = []
    with connect(Endpoint.from_flags(flags), binary) as remote:
        model = remote.model(flags.model_name, flags.model_version)
        workload = plan(remote, model, flags, streaming=flags.streaming, binary=binary)
        print(f"{plain(model.name)} at {remote.endpoint}, batch size {flags.batch_size}\n")
        try:
            for level in levels:
                measured = _measure(workload, level, method, remote)
                done.append(results.result_of(measured, workload, method, flags.batch_size))
                if len(done) == 1:
                    print(results.heading(done[0], method.percentile))
                print("\n".join(results.lines(done[-1], method.percentile)), flush=True)
                # A level with no answer has no latency, and ends the range too.
                if not latency_of(measured.window, method.percentile) <= (flags.latency_threshold or math.inf):
                    break
        finally:
            # An interrupted range keeps the levels that were finished.
            if done and flags.csv:
                write_whole(flags.csv, results.as_csv(done))
            if done and flags.json:
                about = {"model": model.name, "server": str(remote.endpoint), "batch_size": flags.batch_size}
                write_json(flags.json, {**about, "results": done})
    return int(any(result["failures"] for result in done))


def _measure(workload: Workload, level: Level, method: Method, remote: Remote) -> Measurement:
    title = f"{level.concurrency} clients" if level.concurrency else f"{number(level.rate)} requests/s"
    with progress(None, title, bar_format="{desc} [{elapsed}{postfix}]") as bar:

        def show(window: Window) -> None:
            bar.set_postfix_str(f"{number(window.throughput)} requests/s in the last window")

        return run(measure(workload, level, method, remote, show))
