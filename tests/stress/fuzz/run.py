"""Runs targets under atheris: `python -m stress.fuzz.run [TARGET ...]`, with `tests` on the path.

A target is a module of `fuzz.targets`. It has `seeds()`, and `check(data)`, which raises on a fault and else names the
outcome. It may have `mutate(data, chance)`, which knows the format, and takes turns with libFuzzer's own changes.
"""

import argparse
import collections
import importlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

TARGETS = sorted(path.stem for path in Path(__file__).with_name("targets").glob("*.py"))
HANG_SECS = 120
LONGEST = 4096
# Instrumenting takes time, and only these read a client's bytes.
WATCHED = ("base.tensors", "config", "frontends", "ipc.frames", "protocol")
WATCHED_PLUGINS = (
    *("despina_kafka.messages", "despina_kafka.clients", "despina_tools.inputs.layout", "despina_tools.score"),
    *("despina_predict", "despina_openai", "despina_function", "despina_sklearn", "despina_huggingface"),
    "despina.builtin.grpc",
)


def parser():
    flags = argparse.ArgumentParser("python -m stress.fuzz.run", description=__doc__.splitlines()[0])
    flags.add_argument("targets", nargs="*", metavar="TARGET", help=f"by default all: {', '.join(TARGETS)}")
    flags.add_argument("--seconds", type=float, default=300, help="for each target")
    flags.add_argument("--runs", type=int, help="stop after this many inputs instead")
    flags.add_argument("--seed", type=int, default=0, help="0 picks one")
    flags.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="keeps the corpus and the faults")
    flags.add_argument("--replay", type=Path, metavar="FILE", help="run this one input")
    flags.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    return flags


def load(name):
    return importlib.import_module(f"stress.fuzz.targets.{name}")


class Campaign:
    """Goes on past a fault, and keeps the shortest input for each place that raises."""

    def __init__(self, name, target, flags):
        self.name, self.target, self.flags = name, target, flags
        self.outcomes, self.faults = collections.Counter(), {}
        self.runs, self.deadline = 0, time.monotonic() + flags.seconds

    def one(self, data):
        try:
            self.outcomes[self.target.check(data)] += 1
        except Exception as error:
            self.note(data, error)
        self.runs += 1
        if self.runs >= self.flags.runs if self.flags.runs else time.monotonic() > self.deadline:
            self.finish()

    def note(self, data, error):
        last = traceback.extract_tb(error.__traceback__)[-1]
        file = self.flags.folder / f"{self.name}-{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if file not in self.faults or len(data) < self.faults[file][0]:
            self.faults[file] = len(data), f"{file}: {data[:1000]!r}\n{traceback.format_exc(-4)[-2500:]}"
            file.write_bytes(data)

    def finish(self):
        for _, text in self.faults.values():
            print(text, file=sys.stderr, flush=True)
        report = {"target": self.name, "runs": self.runs, "faults": len(self.faults), "outcomes": self.outcomes}
        print(json.dumps(report, sort_keys=True), flush=True)
        # libFuzzer never returns.
        os._exit(bool(self.faults))


def fuzz(name, flags):
    import atheris

    target = load(name)
    corpus = flags.folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds := list(target.seeds())):
        (corpus / f"seed-{number}").write_bytes(seed)
        target.check(seed)
    instrument(atheris)

    def mutate(data, longest, seed):
        chance = random.Random(seed)
        # Most of a corpus is refused early, since each refusal is new coverage.
        data = chance.choice(seeds) if chance.random() < 0.35 else data
        changed = target.mutate(data, chance) if hasattr(target, "mutate") and chance.random() < 0.75 else None
        return atheris.Mutate(data, longest) if changed is None else changed[:longest]

    options = {"seed": flags.seed, "max_len": LONGEST, "len_control": 0, "timeout": HANG_SECS, "verbosity": 0}
    options["artifact_prefix"] = f"{corpus}-"
    arguments = [name, str(corpus), *(f"-{key}={value}" for key, value in options.items())]
    atheris.Setup(arguments, Campaign(name, target, flags).one, custom_mutator=mutate)
    atheris.Fuzz()


def instrument(atheris):
    """The import hook takes whole distributions only, so this goes through the functions that are loaded."""
    import gc
    import types

    prefixes = (*(f"despina.{part}" for part in WATCHED), *WATCHED_PLUGINS)
    for each in gc.get_objects():
        if type(each) is types.FunctionType and str(each.__globals__.get("__name__")).startswith(prefixes):
            atheris.instrument_func(each)


def main():
    flags = parser().parse_args()
    if unknown := set(flags.targets) - set(TARGETS):
        sys.exit(f"there is no target {unknown.pop()}, only {', '.join(TARGETS)}")
    if flags.child:
        fuzz(flags.targets[0], flags)
    failed = False
    for name in flags.targets or TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            if flags.replay:
                tempfile.tempdir = scratch
                print(load(name).check(flags.replay.read_bytes()))
                tempfile.tempdir = None
                continue
            limit = f"--runs={flags.runs}" if flags.runs else f"--seconds={flags.seconds}"
            options = ["--child", limit, f"--seed={flags.seed}", f"--folder={flags.folder}"]
            variables = {**os.environ, "TMPDIR": scratch, "PYTHONHASHSEED": "0", "ORT_DISABLE_TELEMETRY": "1"}
            failed |= subprocess.call([sys.executable, "-m", "stress.fuzz.run", name, *options], env=variables) != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
