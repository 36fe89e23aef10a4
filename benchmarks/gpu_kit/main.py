"""The kit's work once `run` has installed it: the tests, then the benchmark, which needs the GPU to itself."""

import json
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu_kit import sections
from benchmarks.gpu_kit.jobs import Job, run_jobs
from benchmarks.gpu_kit.testing import FAILED, PASSED, UNFINISHED, TestRun
from benchmarks.gpu_runtimes import RUNTIMES
from despina.builtin.cuda.nvml import discover_gpus
from tests.support.gpu_requirements import lack

# Of the whole time, when both parts run. The benchmark gets all that the tests leave.
_TESTS_SHARE = 0.5
_CLOSING_SECONDS = 10


class Kit:
    def __init__(self, orders: dict[str, Any]) -> None:
        """`orders` has the arguments of `run`."""
        self._orders = orders
        self._gpu: bool = orders["device"] == "gpu"
        self._manifest = json.loads(Path(orders["kit"], "manifest.json").read_text())
        self._deadline: float = orders["started"] + 60 * orders["minutes"] - _CLOSING_SECONDS
        self._summary: list[str] = []
        self._sections: list[str] = []
        self._faulty = self._did_work = False

    def run(self) -> bool:
        """Whether something ran, and all that could run has passed."""
        verdict = "interrupted"
        try:
            self._write("not finished")
            if self._gpu and not discover_gpus():
                self._note("No NVIDIA GPU was found. `--device=cpu` tries the kit out without one.")
            else:
                if self._orders["part"] != "benchmark":
                    self._test()
                if self._orders["part"] != "tests":
                    self._measure()
            verdict = "failed" if self._faulty else "passed" if self._did_work else "nothing ran"
        except KeyboardInterrupt:
            pass
        finally:
            self._write(verdict)
        print(f"Result: {verdict}. The report is {self._orders['report']}")
        return verdict == "passed"

    def _chosen(self, *names: str) -> bool:
        return not self._orders["only"] or any(text in name for text in self._orders["only"] for name in names)

    def _test(self) -> None:
        tests = [test for test in self._manifest["tests"] if self._chosen(test["id"], *test["runtimes"])]
        share, now = 1 if self._orders["part"] else _TESTS_SHARE, time.monotonic()
        run = TestRun(tests, self._gpu)
        try:
            run.run(now + (self._deadline - now) * share)
        finally:
            outcomes = run.outcomes()
            states = {outcome.state for outcome in outcomes.values()}
            self._faulty |= bool(states & {FAILED, UNFINISHED})
            self._did_work |= PASSED in states
            self._note(f"Tests: {sections.tally(outcomes.values())}", sections.tests(outcomes))

    def _measure(self) -> None:
        pace = ["--rounds=3", "--seconds=1.5"] if self._gpu else ["--rounds=1", "--seconds=0.2", "--device=cpu"]
        for backend in filter(self._chosen, RUNTIMES):
            needs_gpu = "it needs a GPU" if backend == "tensorrt" and not self._gpu else ""
            if reason := lack(backend, self._gpu) or needs_gpu:
                self._note(f"Benchmark of {backend}: skipped, because {reason}")
                continue
            job = Job([sys.executable, "-m", "benchmarks.gpu", backend, *pace], Path(tempfile.mkdtemp()))
            try:
                run_jobs([job], 1, self._deadline)
            finally:
                self._faulty |= job.status != 0
                self._did_work = True
                state = {0: "measured", None: "unfinished"}.get(job.status, "failed")
                self._note(f"Benchmark of {backend}: {state}", sections.benchmark(backend, job))

    def _note(self, line: str, *section: str) -> None:
        """The report is written after each step, so that it survives a kit that is killed."""
        print(line)
        self._summary.append(f"- {line}")
        self._sections += section
        self._write("not finished")

    def _write(self, verdict: str) -> None:
        head = f"# Despina's GPU kit: {verdict}, after {time.monotonic() - self._orders['started']:.0f} s"
        parts = [head, "\n".join(self._summary), "## Machine", sections.machine(self._manifest["commit"], self._gpu)]
        Path(self._orders["report"]).write_text("\n\n".join(filter(None, [*parts, *self._sections])) + "\n")


def _interrupt(number: int, frame: object) -> None:
    """Only once, since Ctrl-C arrives both directly and through `run`, and the report must still be written."""
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    sys.exit(0 if Kit(json.loads(sys.argv[1])).run() else 1)
