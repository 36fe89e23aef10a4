"""Runs the suites and prints their tables."""

import argparse
import importlib
import json
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report, suites
from benchmarks.method import BenchmarkError, Options, pinned

SUITES = tuple(module.name for module in pkgutil.iter_modules(suites.__path__))


def select(words: Sequence[str]) -> dict[str, list[str]]:
    """Each chosen suite with its chosen rows. `http:mlp,echo-1` stands for `mlp-64`, `mlp-grpc-64` and `echo-1`."""
    chosen: dict[str, list[str]] = {}
    for word in words:
        suite, _, prefixes = word.partition(":")
        if suite not in SUITES:
            raise BenchmarkError(f"there is no suite '{suite}'; choose from {', '.join(SUITES)}")
        known = getattr(importlib.import_module(f"benchmarks.suites.{suite}"), "ROWS", ())
        for prefix in prefixes.split(","):
            rows = [row for row in known if prefix in ("", row) or row.startswith(f"{prefix}-")]
            if prefix and not rows:
                raise BenchmarkError(f"'{suite}' has no row '{prefix}'; its rows are: {', '.join(known) or 'none'}")
            chosen[suite] = list(dict.fromkeys([*chosen.get(suite, ()), *rows]))
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE[:ROW,...]", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="how often each figure is measured (default: 5)")
    parser.add_argument("--seconds", type=float, default=2, help="the length of one measurement (default: 2)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures, with every round, here")
    parser.add_argument(
        "--no-baseline", action="store_true", help="leave Triton out of http, requests, real and isolation"
    )
    parser.add_argument("--no-control", action="store_true", help="leave the control out of http and requests")
    arguments = parser.parse_intermixed_args()
    if arguments.rounds < 1 or arguments.seconds < 0.1:
        parser.error("--rounds must be at least 1, and --seconds at least 0.1")
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        parser.error("the benchmarks need Linux and two cores: one for the server and one for its load")
    client_core, server_core = sorted(os.sched_getaffinity(0))[-2:]
    for variable in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ.setdefault(variable, "1")

    setup = report.machine()
    setup["Method"] = (
        f"medians of {arguments.rounds} alternating rounds of {arguments.seconds:g} s; "
        f"the server on core {server_core}, its load on core {client_core}"
    )
    tables: dict[str, report.Table] = {}
    with pinned(client_core):
        try:
            chosen = select(arguments.suites or SUITES)
        except BenchmarkError as error:
            parser.error(str(error))
        print("".join(f"- {name}: {text}\n" for name, text in setup.items()), flush=True)
        for suite, rows in chosen.items():
            started = time.monotonic()
            print(f"## {suite}\n", flush=True)
            try:
                with tempfile.TemporaryDirectory(prefix="despina-bench-") as folder:
                    sides = {"baseline": not arguments.no_baseline, "control": not arguments.no_control}
                    options = Options(arguments.rounds, arguments.seconds, rows, Path(folder), server_core, **sides)
                    tables[suite] = importlib.import_module(f"benchmarks.suites.{suite}").run(options)
                print(tables[suite].markdown(), end="\n\n", flush=True)
            except Exception as error:
                # The other suites' figures are still worth having.
                reason = str(error) if isinstance(error, BenchmarkError) else traceback.format_exc()
                print(f"**Failed**\n\n```\n{reason}\n```\n", flush=True)
            print(f"{suite} took {time.monotonic() - started:.0f} s\n", file=sys.stderr)

    failed = [suite for suite in chosen if suite not in tables]
    verdicts = [met for table in tables.values() for figure in table.figures for met in figure.verdicts()]
    print(f"{sum(verdicts)} of {len(verdicts)} targets met." + (f" Failed: {', '.join(failed)}." if failed else ""))
    if arguments.json:
        suites = {suite: table.plain() for suite, table in tables.items()}
        document = {"version": 1, "setup": setup, "suites": suites, "failed": failed}
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
