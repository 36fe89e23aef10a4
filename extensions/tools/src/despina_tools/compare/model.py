"""Sends one model's requests to both servers."""

import argparse
import secrets
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from despina.plugins.errors import Error
from despina_predict.model import Model, Tensors
from despina_tools.client.remote import Remote
from despina_tools.client.wire import Query, sequence_step
from despina_tools.compare.differences import ConfigDifference, OutputDifference, Outputs, config_differences
from despina_tools.inputs.batches import fullest_batch
from despina_tools.inputs.flags import load_rows, parameters_of, reading_of
from despina_tools.terminal import progress

FREE_SIZE = 8
"""The size of a variable dimension in made-up inputs."""


@dataclass
class Comparison:
    """One model's part of the report. Its fields are those of the JSON."""

    model: str
    version: str
    requests: int = 0
    """Those that both servers answered."""
    refused_by_both: int = 0
    outputs: dict[str, OutputDifference] = field(default_factory=dict)
    config: list[ConfigDifference] = field(default_factory=list)
    median_latency_ms: tuple[float, float] | None = None
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        differs = any(each.example for each in self.outputs.values()) or any(each.breaking for each in self.config)
        return not differs and not self.faults


def compare_model(
    remotes: Sequence[Remote], name: str, version: str, sources: Sequence[str], flags: argparse.Namespace
) -> Comparison:
    result, models = Comparison(name, version), []
    for side, remote in zip("AB", remotes, strict=True):
        try:
            models.append(remote.model(name, version))
        except Error as error:
            result.faults.append(f"{side} does not serve it: {error}")
    if result.faults:
        return result
    if all(model.config for model in models):
        result.config = config_differences(models[0].config, models[1].config)
    else:
        result.notes.append("the configs were not compared: a server does not show its own")
    if flags.strict_config and (result.config or result.notes):
        result.faults.append("--strict-config needs equal configs")
    try:
        streams = load_rows(sources, models[0], reading_of(flags, models[0], shared=True), flags.samples, FREE_SIZE)
    except Error as error:
        result.faults.append(f"not compared: {error}")
        return result
    _exchange(remotes, models, streams, flags, result)
    if not result.requests and not sources and result.refused_by_both:
        result.faults[-1] += f"; give real inputs, as --input-data {name}=FILE"
    return result


def _queries(remote: Remote, model: Model, streams: list[list[Tensors]], flags: argparse.Namespace) -> Iterator[Query]:
    parameters, stateful = parameters_of(flags), remote.keeps_state(model)
    for rows in streams:
        number = 1 + secrets.randbelow(2**31 - 1)
        for index, row in enumerate(rows):
            step = sequence_step(str(number) if model.text_sequence_ids else number, index == 0, index == len(rows) - 1)
            yield Query(row, {}, {**parameters, **(step if stateful else {})})
        if model.max_batch_size > 1 and len(rows) > 1 and not stateful:
            # A fault may show only in a request of several rows.
            yield Query(fullest_batch(rows, model.max_batch_size), {}, parameters)


def _ask(remote: Remote, model: Model, query: Query) -> tuple[list[Tensors] | Error, float]:
    start = time.perf_counter()
    try:
        answers = list(remote.answers(model, query))
    except Error as error:
        return error, 0
    elapsed = (time.perf_counter() - start) * 1000
    if model.decoupled:
        # A stream over HTTP has no shapes.
        answers = [{name: array.ravel() for name, array in answer.items()} for answer in answers]
    return answers, elapsed


def _exchange(
    remotes: Sequence[Remote],
    models: Sequence[Model],
    streams: list[list[Tensors]],
    flags: argparse.Namespace,
    result: Comparison,
) -> None:
    queries = list(_queries(remotes[0], models[0], streams, flags))
    outputs, times, refusals = Outputs(flags.rtol, flags.atol), [], dict[str, str]()
    with progress(len(queries), result.model, unit="request") as bar:
        for number, query in enumerate(queries, 1):
            # They take turns at going first.
            order = (0, 1) if number % 2 else (1, 0)
            asked = {side: _ask(remotes[side], models[side], query) for side in order}
            (a, a_time), (b, b_time) = asked[0], asked[1]
            if isinstance(a, Error) and isinstance(b, Error):
                result.refused_by_both += 1
                refusals.setdefault("both", f"request {number} fails on both: {a}")
            elif isinstance(a, Error) or isinstance(b, Error):
                side, error = ("A", a) if isinstance(a, Error) else ("B", b)
                refusals.setdefault(side, f"request {number} fails only on {side}: {error}")
            else:
                agreed = outputs.agree
                outputs.add(f"request {number}", a, b)
                times.append((a_time, b_time))
                if agreed and not outputs.agree and "sequence_id" not in query.parameters:
                    _check_repeatable(remotes[0], models[0], query, a, flags, result)
            bar.update()
    result.requests, result.outputs = len(times), outputs.by_name
    both = refusals.pop("both", "")
    result.faults += refusals.values()
    if both and times:
        result.notes.append(both)
    elif both:
        result.faults.append(f"not compared: {both}")
    if times:
        a_median, b_median = (statistics.median(column) for column in zip(*times, strict=True))
        result.median_latency_ms = a_median, b_median
        if flags.max_slowdown and b_median > a_median * flags.max_slowdown:
            result.faults.append(f"B takes more than {flags.max_slowdown:g} times as long as A")


def _check_repeatable(
    remote: Remote, model: Model, query: Query, before: list[Tensors], flags: argparse.Namespace, result: Comparison
) -> None:
    again, itself = _ask(remote, model, query)[0], Outputs(flags.rtol, flags.atol)
    if not isinstance(again, Error):
        itself.add("", before, again)
    if not itself.agree:
        result.notes.append("A also differs from itself when asked twice, so the model is not deterministic")
