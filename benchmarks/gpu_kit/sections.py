"""The sections of the kit's report, in Markdown."""

import collections
import importlib.metadata
from collections.abc import Iterable, Mapping, Sequence

from benchmarks import report
from benchmarks.gpu_kit.jobs import Job
from benchmarks.gpu_kit.testing import FAILED, SKIPPED, STATES, UNFINISHED, Outcome
from despina.builtin.cuda.nvml import discover_gpus

_PACKAGES = ("torch", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorflow", "cuda-bindings", "numpy")
_MAX_DETAIL = 6000


def machine(commit: str, gpu: bool) -> str:
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    device = "none. This run only tries the kit out, and says nothing about a GPU"
    if gpu:
        device = ", ".join(each.name for each in discover_gpus()) or "**none was found**"
    if gpu and discover_gpus():
        import pynvml

        device += f", with driver {pynvml.nvmlSystemGetDriverVersion()}"
    facts = {"Despina": f"commit {commit}", "GPU": device}
    facts |= {name: text for name, text in report.machine().items() if name in ("Hardware", "System")}
    facts["Packages"] = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return "\n".join(f"- {name}: {text}" for name, text in facts.items())


def tally(outcomes: Iterable[Outcome]) -> str:
    counts = collections.Counter(outcome.state for outcome in outcomes)
    return ", ".join(f"{counts[state]} {state}" for state in STATES)


def tests(outcomes: Mapping[str, Outcome]) -> str:
    files: dict[str, list[Outcome]] = collections.defaultdict(list)
    failures: dict[str, list[str]] = collections.defaultdict(list)
    for id, outcome in outcomes.items():
        files[id.partition("::")[0]].append(outcome)
        if outcome.state == FAILED:
            # A fixture's failure is that of all its tests, and is shown once.
            failures[outcome.detail].append(id)
    rows = [["File", *map(str.capitalize, STATES), "Skipped because"], ["---"] * (len(STATES) + 2)]
    for file, found in files.items():
        counts = [str(sum(outcome.state == state for outcome in found) or "") for state in STATES]
        rows.append([file, *counts, "; ".join(sorted({it.detail for it in found if it.state == SKIPPED}))])
    parts = ["## Tests", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    for detail, ids in failures.items():
        parts += ["### Failed", _listed(ids), _quoted(detail)]
    if unfinished := [id for id, outcome in outcomes.items() if outcome.state == UNFINISHED]:
        parts += ["### Not finished in time", _listed(unfinished)]
    return "\n\n".join(parts)


def benchmark(backend: str, job: Job) -> str:
    parts = [f"## Benchmark of {backend}", job.output("stdout").strip()]
    if job.status is None:
        parts.append(f"**It did not finish in time.** `run FOLDER benchmark --only={backend}` gives it all the time.")
    elif job.status:
        parts.append(f"**It failed with status {job.status}.**")
    if job.status != 0 and job.output("stderr"):
        parts.append(_quoted(job.output("stderr")))
    return "\n\n".join(filter(None, parts))


def _listed(ids: Sequence[str]) -> str:
    return "\n".join(f"- `{id}`" for id in ids)


def _quoted(text: str) -> str:
    if len(text) > _MAX_DETAIL:
        text = f"{text[: _MAX_DETAIL // 3]}\n[...]\n{text[-_MAX_DETAIL * 2 // 3 :]}"
    return "\n".join(f"    {line}" for line in text.strip().splitlines())
