"""Measures Despina beside Triton, Mosec, MLServer, LitServe and BentoML, and prints a table."""

import argparse
import contextlib
import functools
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from benchmarks import generator, report
from benchmarks.method import BenchmarkError, pinned
from benchmarks.peers import chart, contender, environments, hosting, repositories, tasks
from benchmarks.peers.catalog import PEERS
from benchmarks.peers.race import Race
from benchmarks.peers.results import BARE, Results
from benchmarks.peers.text import contest
from benchmarks.peers.text.models import MODELS as TEXT_MODELS
from benchmarks.servers import DESPINA, TRITON

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SERVERS: dict[str, contender.Start] = {
    **{name: functools.partial(repositories.start, name) for name in (DESPINA, TRITON)},
    **{peer.name: functools.partial(hosting.start, peer) for peer in PEERS},
}


def _interrupt(*_: object) -> None:
    """A suspended server would stay for ever if the clean-up were skipped, or cut short by a second signal."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def measure(arguments: argparse.Namespace) -> Results:
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        raise BenchmarkError("the benchmarks need Linux and two cores: one for the server and one for its load")
    generator.build()
    client_core, server_core = sorted(os.sched_getaffinity(0))[-2:]
    results = Results(report.machine(), [name for name in SERVERS if name in arguments.servers])
    results.setup["Peers"] = ", ".join(
        f"{peer.name} {environments.version(peer.package)}" for peer in PEERS if peer.name in results.servers
    )
    results.setup["Method"] = (
        f"the best setting in a trial of about {arguments.trial:g} s each, then medians of {arguments.rounds} "
        f"alternating rounds of about {arguments.seconds:g} s; the server on core {server_core}, its load on core "
        f"{client_core}"
    )
    started = time.monotonic()
    with pinned(client_core), contextlib.ExitStack() as stack:
        # The name is short because peers keep Unix sockets below it.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="peers-")))
        chosen = [tasks.prepare(name, folder) for name in tasks.CONNECTIONS if name in arguments.models]
        running = {}
        for name in (*results.servers, BARE):
            (folder / name).mkdir()
            try:
                start = SERVERS.get(name, contender.bare_runtime)
                running[name] = stack.enter_context(start(chosen, folder / name, server_core))
                print(f"{time.monotonic() - started:3.0f} s: {name} is ready", file=sys.stderr)
            except Exception as error:
                results.errors[name] = str(error)
                print(f"{name} failed: {error}", file=sys.stderr)
        race = Race(running, arguments.rounds, arguments.seconds, arguments.trial)
        for task in chosen:
            results.rows.append(race.row(task))
            print(f"{time.monotonic() - started:3.0f} s: {task.name} is measured", file=sys.stderr)
            # An interrupted run keeps its finished rows.
            if arguments.json:
                results.save(arguments.json)
    return results


def measure_text(arguments: argparse.Namespace) -> int:
    setup, tables = contest.measure(arguments)
    print("".join(f"- {name}: {text}\n" for name, text in setup.items()))
    print(*(table.markdown() for table in tables), sep="\n\n")
    if arguments.json:
        document = {"version": 1, "setup": setup, "tables": [table.plain() for table in tables]}
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--text", action="store_true", help="compare with Infinity and sentence-transformers, on text models")
    text = "--text" in sys.argv
    servers = (DESPINA, contest.PEER, contest.LIBRARY) if text else tuple(SERVERS)
    models = tuple(TEXT_MODELS if text else tasks.CONNECTIONS)
    add("--svg", type=Path, metavar="FILE", help="write the chart here")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--json", type=Path, metavar="FILE", help="write the figures, with every trial and round, here")
    source.add_argument("--redraw", type=Path, metavar="FILE", help="measure nothing, and use figures saved by --json")
    add("--servers", nargs="+", choices=servers, default=servers, help="(default: all)")
    add("--models", nargs="+", choices=models, default=models, help="(default: all)")
    add("--rounds", type=int, default=3, help="how often each figure is measured (default: 3)")
    add("--seconds", type=float, default=1, help="the length of one measurement (default: 1)")
    add("--trial", type=float, default=0.3, metavar="SECONDS", help="the length of one setting's trial (default: 0.3)")
    add("--texts", type=int, default=384, help="with --text, how many a pass sends, from 32 to 400 (default: 384)")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not all(0 < seconds <= 600 for seconds in (arguments.seconds, arguments.trial)):
        parser.error("--rounds must be at least 1, and --seconds and --trial above 0 and at most 600")
    if text and (arguments.svg or arguments.redraw or not 32 <= arguments.texts <= 400):
        parser.error("--text draws no chart, and takes from 32 to 400 --texts")
    for path in (arguments.svg, arguments.json):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}: it must be a file in a folder that exists")
    for number in _SIGNALS:
        signal.signal(number, _interrupt)
    try:
        if text:
            return measure_text(arguments)
        results = Results.load(arguments.redraw) if arguments.redraw else measure(arguments)
    except BenchmarkError as error:
        parser.error(str(error))
    print(results.markdown())
    if arguments.svg:
        arguments.svg.write_text(chart.draw(results), encoding="utf-8")
    return 0 if results.complete else 1


if __name__ == "__main__":
    sys.exit(main())
