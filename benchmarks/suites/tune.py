"""`despina tune`, given a quarter of the trials, against a search of the whole grid."""

import os
import statistics
import time

from benchmarks.method import BenchmarkError, Options, alternate
from benchmarks.report import Details, Figure, Table
from benchmarks.workloads import mlp
from despina.testing import write_model
from despina_tools.tune import command, session, space
from despina_tools.tune.trials import Bench, Trial
from examples import weights

ROWS = ("mlp", "minilm")
GRID = ("--batch-sizes=1,4,8,16,32,64", "--delays=0,2ms")
TOKENS = 16
FLAGS = {
    "mlp": ["--latency-budget=20ms"],
    "minilm": [
        "--latency-budget=100ms",
        *(f"--shape={name}:{TOKENS}" for name in ("input_ids", "attention_mask", "token_type_ids")),
    ],
}


def _compare(bench: Bench, name: str, points: list[space.Point], rounds: int) -> Figure:
    outcome = session.tune(bench, points, len(points) // 4, time.monotonic() + 3600, lambda trial: None)
    grid: list[Trial] = []
    for point in points:
        grid.append(bench.trial(point, session.starting_clients(grid) if grid else 8))
    if failed := [trial for trial in (*outcome.trials, *grid) if trial.error]:
        raise BenchmarkError(f"{name} failed with {failed[0].point}: {failed[0].error}")
    # The best of many single trials is partly luck, so the leaders and tune's choice are measured again, in turns.
    leaders = sorted(grid, key=lambda trial: trial.rank, reverse=True)[:3]
    starts = {trial.point: session.starting_clients([trial]) for trial in (*leaders, outcome.winner)}
    scores = alternate(starts, lambda point: bench.trial(point, starts[point]).score, rounds)
    medians = {point: statistics.median(values) for point, values in scores.items()}
    best, chosen = max(medians, key=lambda point: medians[point]), outcome.winner.point
    details: Details = {
        "Trials": f"{len(outcome.trials) - 1} of {len(points)}",
        "Chosen": f"{chosen}: {medians[chosen]:,.0f}/s",
        "Best of the grid": f"{best}: {medians[best]:,.0f}/s",
        "Untuned /s": outcome.trials[0].score,
    }
    shares = [ours / theirs for ours, theirs in zip(scores[chosen], scores[best], strict=True)]
    return Figure(f"`{name}`: throughput against the grid's best", shares, "x", at_least=0.9, details=details)


def run(options: Options) -> Table:
    client, figures = os.sched_getaffinity(0), []
    # As when a user runs it, the server and its load share the machine, so that threads and instances matter.
    os.sched_setaffinity(0, {*client, options.server_core})
    (scratch := options.folder / ".scratch").mkdir()
    try:
        for name in options.rows:
            model = mlp.model if name == "mlp" else weights.minilm_onnx()
            folder = write_model(options.folder, name, "max_batch_size: 64\n", {"1/model.onnx": model})
            flags = command.parser().parse_args([name, *GRID, *FLAGS[name], "--instances=1,2"])
            with command.open_bench(folder, folder / "config.pbtxt", scratch, flags) as bench:
                bench.interval = options.seconds / 8
                points = space.points(
                    bench.loader.variants[""].config, flags, cores=2, rows_are_independent=lambda: True
                )
                figures.append(_compare(bench, name, points, min(options.rounds, 3)))
    finally:
        os.sched_setaffinity(0, client)
    return Table(
        f"Throughput within a p99 of 20 ms for `mlp`, and of 100 ms for MiniLM-L6 on {TOKENS} tokens, on two cores "
        "shared with the load. The grid has six batch sizes, two delays and three ways to divide the cores.",
        figures,
    )
