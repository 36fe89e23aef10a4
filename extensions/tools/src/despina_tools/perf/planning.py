"""From flags to a workload that the server is known to accept."""

import argparse
import itertools
import random
import secrets

from despina.plugins.errors import Error, InvalidArgument, error_for, quote
from despina_predict.model import Model
from despina_tools.client.remote import Remote
from despina_tools.client.wire import Query, sequence_step
from despina_tools.inputs.batches import batches_of
from despina_tools.inputs.flags import GENERATED, load_rows, parameters_of, reading_of
from despina_tools.load.generator import Script
from despina_tools.load.workload import Workload
from despina_tools.terminal import bounded, note

DATA_HELP = "random (the default), zero, a file that `infer` reads, or perf_analyzer's JSON file or folder"

_SEQUENCE_LENGTH = 20


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-b", "--batch-size", type=bounded(int, 1), default=1, metavar="N", help="rows in a request")
    parser.add_argument(
        "--sequence-length",
        type=bounded(int, 1),
        metavar="N",
        help=f"requests in a sequence, give or take 20%% (default: as in the input data, or {_SEQUENCE_LENGTH})",
    )


def plan(
    remote: Remote, model: Model, flags: argparse.Namespace, *, streaming: bool = False, binary: bool = True
) -> Workload:
    streams = load_rows(flags.input_data, model, reading_of(flags, model))
    parameters, scripts = parameters_of(flags), []
    rows = list(itertools.chain(*streams))
    if remote.keeps_state(model):
        if flags.batch_size > 1:
            raise InvalidArgument(f"-b is {flags.batch_size}, but each request of a sequence has one row")
        starts = itertools.accumulate(map(len, streams), initial=0)
        spans = [range(start, start + len(stream)) for start, stream in zip(starts, streams, strict=False)]
        scripts = _scripts(spans, flags.sequence_length, made_up=set(flags.input_data) <= set(GENERATED))
    elif flags.sequence_length:
        note(f"--sequence-length has no effect: {quote(model.name)} keeps no state.")
    queries = [Query(inputs, {}, parameters) for inputs in batches_of(model, rows, flags.batch_size)]
    workload = Workload(remote.endpoint, model, queries, scripts, streaming or model.decoupled, binary)
    try:
        _try_once(remote, workload)
    except Error as error:
        made_up = "" if flags.input_data else "; the inputs were made up, so try real ones with --input-data"
        raise error_for(error.code, f"the first request failed: {error.message.rstrip()}{made_up}") from None
    return workload


def _scripts(spans: list[range], length: int | None, made_up: bool) -> list[Script]:
    if length is None and not made_up:
        return [Script(span, len(span)) for span in spans]
    # Sequences of one length would all start and end together.
    vary, mean = random.Random(0), length or _SEQUENCE_LENGTH
    return [Script(span, max(1, round(mean * vary.uniform(0.8, 1.2)))) for _ in range(32) for span in spans]


def _try_once(remote: Remote, workload: Workload) -> None:
    query, number = workload.queries[0], 1 + secrets.randbelow(2**31 - 1)
    if workload.scripts:
        step = sequence_step(str(number) if workload.model.text_sequence_ids else number, True, True)
        query = Query(query.inputs, {}, {**query.parameters, **step})
    for _ in remote.answers(workload.model, query):
        pass
