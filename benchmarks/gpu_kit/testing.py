"""Runs the GPU tests, each class or file in a process of its own, so that a spoilt CUDA context costs only that one."""

import collections
import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_kit.jobs import Job, run_jobs
from tests.support.gpu_requirements import lack

PASSED, FAILED, SKIPPED, UNFINISHED = STATES = ("passed", "failed", "skipped", "unfinished")


class Outcome(NamedTuple):
    state: str
    detail: str = ""


class TestRun:
    """On a CPU, a test's twin on the doubles runs in its place. One with no twin is collected, and skips."""

    def __init__(self, tests: Sequence[Mapping[str, Any]], gpu: bool) -> None:
        self._skipped: dict[str, Outcome] = {}
        groups: dict[str, list[str]] = collections.defaultdict(list)
        for test in tests:
            id, runtimes = (test["twin"], ()) if test["twin"] and not gpu else (test["id"], test["runtimes"])
            if reason := next(filter(None, (lack(runtime, gpu) for runtime in runtimes)), ""):
                self._skipped[id] = Outcome(SKIPPED, reason)
            else:
                groups[id.partition("[")[0].rpartition("::")[0] or id].append(id)
        self._jobs = [(_job(ids), ids) for ids in groups.values()]

    def run(self, deadline: float) -> None:
        run_jobs([job for job, _ in self._jobs], max(len(os.sched_getaffinity(0)) // 2, 1), deadline)

    def outcomes(self) -> dict[str, Outcome]:
        outcomes = dict(self._skipped)
        for job, ids in self._jobs:
            # The last line is empty, or was cut off.
            recorded = [json.loads(line) for line in job.output("outcomes").split("\n")[:-1]]
            for id, state, detail in recorded:
                if id not in outcomes or outcomes[id].state != FAILED:
                    outcomes[id] = Outcome(state, detail)
            output = f"pytest ended with status {job.status}:\n{job.output('stdout')}{job.output('stderr')}"
            lost = Outcome(UNFINISHED) if job.status is None else Outcome(FAILED, output)
            for id in ids:
                is_whole_file = "::" not in id
                if id not in outcomes and not (is_whole_file and recorded and job.status in (0, 1)):
                    outcomes[id] = lost
        return dict(sorted(outcomes.items()))


def _job(ids: list[str]) -> Job:
    folder = Path(tempfile.mkdtemp())
    (folder / "ids").write_text(json.dumps(ids))
    plugins = ["-p", "pytest_timeout", "-p", "benchmarks.gpu_kit.pytest_plugin", "-p", "no:cacheprovider"]
    options = ["-q", "--tb=short", f"--kit-job={folder}", f"--basetemp={folder / 'tmp'}"]
    return Job([sys.executable, "-m", "pytest", *plugins, *options, ids[0].partition("::")[0]], folder)
