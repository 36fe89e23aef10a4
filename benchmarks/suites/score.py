"""`despina score` against a script that does the same with XGBoost: Parquet in and out, each a process on one core."""

import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

from benchmarks.method import BenchmarkError, Options, alternate, pinned, ratios
from benchmarks.report import Figure, Table

SHARE, GROWTH = 80, 1.15
FEATURES, TREES, DEPTH = 28, 500, 8
_MOST_ROUNDS = 3
_NOTE = (
    f"{TREES} trees of depth {DEPTH} on {FEATURES} features. Each side is a whole process on one core, from its start "
    "until it has written every column and the score. `predict only` is the time of XGBoost's `inplace_predict` alone."
)
_SCRIPT = """
import sys, time
import numpy as np, pyarrow as pa, pyarrow.parquet as pq, xgboost

booster = xgboost.Booster({"nthread": 1}, model_file=sys.argv[1])
table = pq.read_table(sys.argv[2])
rows = np.column_stack([table[name].to_numpy() for name in booster.feature_names])
start = time.perf_counter()
scores = booster.inplace_predict(rows, validate_features=False)
print(time.perf_counter() - start)
pq.write_table(table.append_column("output__0", pa.array(scores)), sys.argv[3], use_dictionary=False)
"""
# A child's peak counts the memory of the process that started it, so a small one stands between.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class _Run(NamedTuple):
    seconds: float
    peak_mib: float
    printed: list[str]


def _run(command: Sequence[str | Path]) -> _Run:
    start = time.perf_counter()
    process = subprocess.run([sys.executable, "-c", _PEAK, *map(str, command)], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise BenchmarkError(process.stderr)
    *printed, peak = process.stdout.split()
    return _Run(seconds, int(peak) / 1024, printed)


def _prepare(folder: Path, count: int) -> None:
    random, names = np.random.default_rng(0), [f"feature{number}" for number in range(FEATURES)]
    columns = random.standard_normal((FEATURES, count), np.float32)
    rows = columns[:, :8192].T
    labels = rows.sum(axis=1) + random.normal(scale=5, size=len(rows)) > 0
    settings = {"objective": "binary:logistic", "max_depth": DEPTH, "eta": 0.01, "max_bin": 32, "nthread": 1}
    booster = xgboost.train(settings, xgboost.DMatrix(rows, labels, feature_names=names), TREES)
    (folder / "forest/1").mkdir(parents=True)
    booster.save_model(folder / "forest/1/xgboost.ubj")
    table = pa.table({"id": np.arange(count), **dict(zip(names, columns, strict=True))})
    pq.write_table(table, folder / "all.parquet", use_dictionary=False)
    pq.write_table(table.slice(0, count // 4), folder / "quarter.parquet", use_dictionary=False)


def run(options: Options) -> Table:
    # A million rows, unless the run is only a trial.
    folder, count = options.folder, round(min(options.seconds, 1) * 1_000_000)
    _prepare(folder, count)
    score: list[str | Path] = [
        sys.executable,
        "-m",
        "despina",
        "score",
        folder / "forest",
        "-o",
        folder / "ours.parquet",
    ]
    paths = ("forest/1/xgboost.ubj", "all.parquet", "theirs.parquet")
    commands: dict[str, list[str | Path]] = {
        "score": [*score, folder / "all.parquet"],
        "XGBoost": [sys.executable, "-c", _SCRIPT, *(folder / path for path in paths)],
    }
    with pinned(options.server_core):
        _run([*score, folder / "quarter.parquet"])  # The first run compiles the forest's kernels.
        quarter = _run([*score, folder / "quarter.parquet"])
        runs = alternate(commands, lambda name: _run(commands[name]), min(options.rounds, _MOST_ROUNDS))
    ours, theirs = (pq.read_table(folder / f"{side}.parquet")["output__0"].to_numpy() for side in ("ours", "theirs"))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    seconds = {name: [each.seconds for each in runs[name]] for name in runs}
    seconds["predict only"] = [float(each.printed[0]) for each in runs["XGBoost"]]
    rates = {f"{name} rows/s": count / statistics.median(each) for name, each in seconds.items()}
    shares = {name: [100 * ratio for ratio in ratios(seconds[name], seconds["score"])] for name in seconds}
    peaks = {f"{name} MiB": statistics.median(each.peak_mib for each in runs[name]) for name in runs}
    growth = [each.peak_mib / quarter.peak_mib for each in runs["score"]]
    alone = Figure("Of predict only", shares["predict only"], "%")
    figures = [
        Figure(f"{count:,} rows, of XGBoost's rate", shares["XGBoost"], "%", SHARE, details=rates, also=alone),
        Figure("Peak memory, of that for a quarter of the rows", growth, "x", at_most=GROWTH, details=peaks),
    ]
    return Table(_NOTE, figures)
