"""Runs a soak and prints its figures. The exit status is 1 if it found anything."""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from stress.soak.models import all_models, tensorflow_model
from stress.soak.run import Soak

from benchmarks.neighbours import NEIGHBOURS

_ROOT = Path(__file__).parents[3]


def _tally(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def summary(soak):
    ledger = soak.ledger
    yield f"{ledger.outcomes.total():,} requests and {ledger.responses:,} responses: {_tally(ledger.outcomes)}"
    yield f"answered by: {_tally(ledger.answered)}"
    yield f"faults: {_tally(collections.Counter(fault.kind for fault in ledger.faults))}"
    for name, levels in soak.watch.trends().items() if len(soak.watch.readings) > 1 else ():
        yield f"{name}: " + ", ".join(f"{early:.1f} to {late:.1f} {what}" for what, (early, late) in levels.items())
    for kind, examples in ledger.findings.items():
        yield from (f"FOUND, {kind}: {example}" for example in examples)


def main():
    parser = argparse.ArgumentParser("python -m stress.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="time under traffic")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tensorflow", type=Path, metavar="ENVIRONMENT", help="add a model that runs in this venv")
    parser.add_argument("--log", type=Path, help="keep the server's log here")
    options = parser.parse_args()
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        models, environment = all_models(), {}
        if options.tensorflow:
            models.append(tensorflow_model(options.tensorflow.resolve()))
            # The server needs the backend's package, though not TensorFlow.
            site = f"{folder}/site"
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", site]
            subprocess.run([*install, _ROOT / "backends/tensorflow"], check=True)
        soak = Soak(Path(folder), models, neighbours=list(NEIGHBOURS), seed=options.seed, environment=environment)
        rounds = max(4, round(options.minutes / 2.5))
        try:
            found = soak.run(options.minutes * 60, rounds, lambda line: print(line, flush=True))
        finally:
            if options.log and hasattr(soak, "server"):
                options.log.write_text(soak.server.log)
    print(*summary(soak), sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
