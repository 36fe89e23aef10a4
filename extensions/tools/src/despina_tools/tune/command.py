"""The command line of `despina tune`."""

import argparse
import contextlib
import difflib
import itertools
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from despina.backend import read_text
from despina.plugins.commands import usable_cores
from despina.plugins.config import read_config
from despina.plugins.errors import Error, InvalidArgument, NotFound, quote, suggest
from despina.plugins.repository import models_at, without_surrogates
from despina.testing import ServerProcess
from despina_tools.add.checking import check
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.over_http import HttpRemote
from despina_tools.client.remote import connect
from despina_tools.files import check_writable, write_whole
from despina_tools.inputs.flags import add_input_flags
from despina_tools.perf.planning import DATA_HELP, add_request_flags, plan
from despina_tools.terminal import bounded, counted, duration, note, number, plain, progress
from despina_tools.tune import report, space
from despina_tools.tune.agreement import Agreement
from despina_tools.tune.editing import parse
from despina_tools.tune.loader import Loader
from despina_tools.tune.saving import next_version, save
from despina_tools.tune.search import default_trials
from despina_tools.tune.session import Outcome, tune
from despina_tools.tune.trials import Bench, Trial
from despina_tools.tune.variants import Variant, check_flags, find_variants
from despina_tools.tune.verdict import row_of, verdict_of

_LOAD_TIMEOUT = 3600


def _listed(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: sorted({read(part) for part in text.split(",")})


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "despina tune",
        description="Find the config that serves the most within a p99 latency, on a private server on this machine.",
        epilog="Flags after -- go to that server, as in: -- --backend-config=fil,allow-pickle=true",
    )
    add = parser.add_argument
    add("model", help="a model's name in the repository, or its folder")
    add("--model-repository", type=Path, default=Path("models"), metavar="DIR", help="(default: models)")
    add("--model-config-name", default="", metavar="NAME", help="tune configs/NAME.pbtxt, if the model has it")
    add("--latency-budget", type=duration, required=True, metavar="TIME", help="the highest p99, such as 20ms")
    add("--time-budget", type=duration, default=120, metavar="TIME", help="the longest to take (default: 2m)")
    add("--trials", type=bounded(int, 1), metavar="N", help="the most settings to try (default: a quarter, 6 to 30)")
    add("--apply", action="store_true", help="save the best setting in the config, without asking")
    add("--report", type=Path, metavar="FILE", help="where the HTML report goes (default: MODEL-tuning.html)")
    add("-i", "--protocol", type=str.lower, choices=("http", "grpc"), default="http", help="what the load is sent over")
    add_request_flags(parser)
    add = parser.add_argument_group(
        "the candidates, in place of those chosen for the model and the machine"
    ).add_argument
    add("--batch-sizes", type=_listed(bounded(int, 1, 2**20)), metavar="A,B")
    add("--delays", type=_listed(duration), metavar="A,B", help="such as 0,500us,2ms")
    add("--instances", type=_listed(bounded(int, 1, 256)), metavar="A,B")
    add("--threads", type=_listed(bounded(int, 1, 1024)), metavar="A,B")
    add = parser.add_argument_group("other runtimes, which are tried if --input-data names a file").add_argument
    add("--int8", action="store_true", help="also try 8-bit integers, which change the answers a little")
    add("--tolerance", type=bounded(float, 0), metavar="X", help="how far a value may move (default: only by rounding)")
    add("--outliers", type=bounded(float, 0, 100), default=0, metavar="PERCENT", help="samples that may go beyond that")
    add_input_flags(parser, DATA_HELP)
    return parser


def main(arguments: list[str]) -> int:
    start = time.monotonic()
    own = list(itertools.takewhile(lambda word: word != "--", arguments))
    flags, extra = parser().parse_args(own), arguments[len(own) + 1 :]
    if not flags.latency_budget or not flags.time_budget:
        raise InvalidArgument("--latency-budget and --time-budget must be above 0")
    folder, path = locate(flags)
    report_path = flags.report or Path(f"{folder.name}-tuning.html")
    check_writable(report_path, sources=[path, *flags.input_data])
    check_writable(path if flags.apply else None)
    check_flags(flags)
    original, version = path.read_bytes() if path.exists() else None, next_version(folder)
    with tempfile.TemporaryDirectory(prefix="despina-tune-") as scratch:
        with open_bench(folder, path, Path(scratch), flags, extra) as bench:
            current = bench.loader.variants[""]
            loading = [f"--load-model={folder.name}", *_server_flags(flags, extra)]
            candidates = space.points(
                current.config, flags, usable_cores(), lambda: check(folder, loading).rows == "independent"
            )
            if not candidates and len(bench.loader.variants) == 1:
                raise InvalidArgument(
                    f"{quote(folder.name)} has no batch size, delay, instance count or thread count to tune"
                )
            outcome = _search(bench, candidates, flags, start)
        if outcome.winner.best is None:
            raise Error(f"no setting could be measured: {outcome.winner.error}")
        variant, text = bench.loader.variants[outcome.winner.point.variant], bench.loader.text(outcome.winner.point)
        before, after = ([f"{line}\n" for line in without_surrogates(it).splitlines()] for it in (current.text, text))
        diff, verdict = "".join(difflib.unified_diff(before, after, str(path), str(path))), verdict_of(outcome)
        if variant.agreement:
            verdict += f" Against the current config's answers, {variant.agreement}."
        if variant.files:
            verdict += f" It becomes version {version.name}."
        print(f"\n{verdict}\n")
        if diff:
            print(plain(diff, "\n\t"))
        write_whole(report_path, report.page(folder.name, outcome, verdict, diff, _setup(outcome, flags)))
        print(f"The report is in {plain(str(report_path))}.")
        if (diff or variant.files) and outcome.winner.within_budget and (flags.apply or _confirmed(folder)):
            save(path, original, text if diff else None, variant.files, version)
        elif diff or variant.files:
            hint = " To save the change, add --apply." if outcome.winner.within_budget else ""
            print(f"The model is unchanged.{hint}")
    return 0 if outcome.winner.within_budget else 1


def _setup(outcome: Outcome, flags: argparse.Namespace) -> str:
    return (
        f"{counted(len(outcome.trials) - 1, 'setting')}, on {counted(usable_cores(), 'core')} shared with "
        f"the load generator, over {flags.protocol}, with {counted(flags.batch_size, 'row')} a request and "
        f"{'inputs from ' + ', '.join(flags.input_data) if flags.input_data else 'random inputs'}."
    )


def locate(flags: argparse.Namespace) -> tuple[Path, Path]:
    """The model's folder and its config."""
    given, repository, name = Path(flags.model), flags.model_repository, flags.model
    if given.is_file():
        raise InvalidArgument(f"{given} is a file; put it in a repository first, with: despina add {given}")
    if "/" in name or (given.is_dir() and not (repository / name).is_dir()):
        repository, name = (
            (given.parent, given.name) if given.name not in ("", "..") else (given / "..", given.resolve().name)
        )
    models = {source.name: source for source in models_at(repository)}
    if name not in models:
        raise NotFound(f"{repository} has no model {quote(name)}{suggest(name, models)}")
    return models[name].folder, models[name].config_path(flags.model_config_name)


@contextlib.contextmanager
def open_bench(
    folder: Path, path: Path, scratch: Path, flags: argparse.Namespace, extra: Sequence[str] = ()
) -> Iterator[Bench]:
    """`scratch` is an empty folder, for the files of a new version."""
    read_config(path)
    text = read_text(path, comments=True) if path.exists() else ""
    server_flags = _server_flags(flags, extra)
    with contextlib.ExitStack() as stack:
        # Being told to stop must not leave the server running.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)))
        try:
            server = stack.enter_context(
                ServerProcess(folder.absolute().parent, f"--model-repository={scratch}", *server_flags)
            )
        except (RuntimeError, TimeoutError) as error:
            raise Error(str(error)) from None
        control = stack.enter_context(HttpRemote(Endpoint.parse(server.http, timeout=_LOAD_TIMEOUT)))
        start = time.monotonic()
        control.load(folder.name, parse(text))
        load_seconds = time.monotonic() - start
        remote = stack.enter_context(connect(Endpoint.parse(getattr(server, flags.protocol), flags.protocol)))
        workload = plan(remote, remote.model(folder.name), flags)
        current = Variant("", folder.name, text, config=workload.model.config)
        variants = find_variants(current, control.metadata(folder.name), folder, scratch, flags)
        agreement = Agreement(flags.tolerance, flags.outliers)
        if variants:
            agreement.record(control, workload.model, workload.queries, flags.time_budget / 20)
        loader = Loader(control, workload, [current, *variants], agreement, load_seconds)
        interval = min(max(25 * flags.latency_budget, 0.4), max(flags.time_budget / 100, 0.1))
        yield Bench(loader, flags.latency_budget * 1000, interval, flags.batch_size)


def _server_flags(flags: argparse.Namespace, extra: Sequence[str]) -> list[str]:
    own = ["--model-control-mode=explicit", f"--model-config-name={flags.model_config_name}"]
    # What a model logs or learns from the made-up requests must not reach its folder.
    return [*own, "--keep-model-writes=false", *extra]


def _search(bench: Bench, candidates: Sequence[space.Point], flags: argparse.Namespace, start: float) -> Outcome:
    limit = min(flags.trials or default_trials(len(candidates)), len(candidates))
    budget = number(flags.latency_budget * 1000)
    labels = [label for label in bench.loader.variants if label]
    steps = [" and ".join(labels), f"up to {limit} of {len(candidates)} settings" if candidates else ""]
    print(f"Trying {', then '.join(filter(None, steps))}, for a p99 within {budget} ms.\n")
    done = itertools.count(1)
    with progress(1, "tuning", bar_format="{desc} {percentage:3.0f}% |{bar}| {elapsed}") as bar:

        def show(trial: Trial) -> None:
            bar.write(row_of(trial))
            if trial.point == space.Point(variant=trial.point.variant) and not trial.error and trial.point.variant:
                bar.write(f"    {bench.loader.variants[trial.point.variant].agreement}")
            # Confirming the finalists takes about as long as four trials.
            bar.n = min(
                max(next(done) / (limit + len(labels) + 5), (time.monotonic() - start) / flags.time_budget), 0.99
            )
            bar.refresh()

        outcome = tune(bench, candidates, limit, start + flags.time_budget, show)
    if again := [trial for trial in outcome.trials if trial.confirmed or (trial.error and trial.probes)]:
        print("\nMeasured again, for longer and in turns:\n", *map(row_of, again), sep="\n")
    if untried := [label for label in labels if all(trial.point.variant != label for trial in outcome.trials)]:
        note(f"There was no time to try {' or '.join(untried)}.")
    if (taken := time.monotonic() - start) > 1.1 * flags.time_budget:
        note(f"This took {number(taken)} s, since the time budget is too short to load and measure two settings.")
    elif outcome.out_of_time:
        note("The time ran out before every trial had run; a larger --time-budget may find a better setting.")
    if outcome.winner.best and outcome.winner.best.client_cpu > 0.85:
        note("The load generator was the bottleneck, so the best settings may be faster than they measured.")
    return outcome


def _confirmed(path: Path) -> bool:
    with contextlib.suppress(EOFError):
        if sys.stdin.isatty() and sys.stdout.isatty():
            return input(f"Save this change in {plain(str(path))}? [y/N] ").strip().lower() in ("y", "yes")
    return False
