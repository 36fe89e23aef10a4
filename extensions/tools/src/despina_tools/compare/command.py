"""The command line of `despina compare`, and its report."""

import argparse
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from despina.plugins.errors import Error, InvalidArgument, error_for, quote, suggest
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.flags import add_connection_flags
from despina_tools.client.remote import Remote, connect
from despina_tools.compare.model import Comparison, compare_model
from despina_tools.files import check_writable, write_json
from despina_tools.inputs.flags import GENERATED, add_input_flags
from despina_tools.terminal import bounded, counted, number, plain

Target = tuple[str, str]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "despina compare",
        description="Send the same requests to two KServe v2 servers, and compare outputs, configs and latency. "
        "The exit status is 1 if any model differs, or cannot be compared.",
    )
    parser.add_argument("a", metavar="URL_A", help="the reference, as HOST:PORT or an http, https, grpc or grpcs URL")
    parser.add_argument("b", metavar="URL_B", help="the server that should match it")
    parser.add_argument("-m", "--model", action="append", default=[], help="by default every model that A has ready")
    parser.add_argument("--samples", type=bounded(int, 1, 10**5), default=20, metavar="N", help="made-up requests")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    limits = parser.add_argument_group("the tolerance")
    limits.add_argument("--rtol", type=bounded(float, 0), default=1e-4, help="relative to A's value (default: 1e-4)")
    limits.add_argument("--atol", type=bounded(float, 0), default=1e-5, help="added to that (default: 1e-5)")
    limits.add_argument(
        "--max-slowdown", type=bounded(float, 1e-3), metavar="X", help="fail if B takes X times as long"
    )
    limits.add_argument("--strict-config", action="store_true", help="fail on any difference in the completed configs")
    add_input_flags(parser, "MODEL=FILE, with a file that `infer` or `perf` reads; other models get random inputs")
    servers = parser.add_argument_group("the servers")
    for side in "ab":
        text = f"send it with every request to {side.upper()}"
        servers.add_argument(f"--header-{side}", action="append", default=[], metavar="NAME:VALUE", help=text)
    add_connection_flags(servers)
    return parser


def main(arguments: list[str]) -> int:
    flags = _parser().parse_args(arguments)
    check_writable(flags.json, sources=[each.partition("=")[2] or each for each in flags.input_data])
    first, second = (
        Endpoint.parse(url, "", headers, flags.ca_file, flags.timeout)
        for url, headers in ((flags.a, flags.header_a), (flags.b, flags.header_b))
    )
    results = []
    with connect(first) as a, connect(second) as b:
        targets = _targets(a, flags.model)
        sources = _sources(flags.input_data, sorted({name for name, _ in targets}))
        print(f"A is {first}\nB is {second}")
        for name, version in targets:
            results.append(compare_model((a, b), name, version, sources.get(name, ()), flags))
            print("", *map(plain, _lines(results[-1])), sep="\n", flush=True)
    failed = [result for result in results if not result.passed]
    print(f"\n{len(results) - len(failed)} of {counted(len(results), 'model')} passed.")
    if flags.json:
        models = [
            {**dataclasses.asdict(each), "config": [item._asdict() for item in each.config], "passed": each.passed}
            for each in results
        ]
        write_json(flags.json, {"a": str(first), "b": str(second), "passed": not failed, "models": models})
    return int(bool(failed))


def _targets(remote: Remote, names: Sequence[str]) -> list[Target]:
    if names:
        return [(name, version) for name in names for version in remote.metadata(name).get("versions") or [""]]
    try:
        rows = remote.index()
    except Error as error:
        hint = "" if error.message.startswith("no answer") else "; name the models with -m"
        raise error_for(error.code, f"cannot list A's models: {error}{hint}") from None
    if not (ready := sorted((row["name"], row.get("version", "")) for row in rows if row.get("state") == "READY")):
        raise InvalidArgument(f"{remote.endpoint} has no model ready, so there is nothing to compare")
    return ready


def _sources(items: Sequence[str], names: Sequence[str]) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for item in items:
        name, equals, source = item.partition("=")
        if name not in names or not equals:
            if len(names) > 1 or not (item in GENERATED or os.path.exists(item) or not equals):
                hint = suggest(name, names) or f"; the models are {', '.join(names)}"
                raise InvalidArgument(f"--input-data is {quote(item)} but takes MODEL=FILE{hint}")
            name, source = names[0], item
        sources.setdefault(name, []).append(source)
    return sources


def _lines(result: Comparison) -> Iterator[str]:
    version = f" version {result.version}" if result.version else ""
    yield f"{'ok  ' if result.passed else 'FAIL'}  {result.model}{version}, {counted(result.requests, 'request')}"
    rows = [("fault", " ".join(fault.split())) for fault in result.faults]
    for name, found in result.outputs.items():
        distance = f"by at most {found.largest:.3g}"
        if found.differing:
            largest = f", {distance}" if found.largest else ""
            rows.append(("output", f"{name}: {found.differing:,} of {found.values:,} values differ{largest}"))
            rows.append(("", found.example))
        else:
            within = f"within the tolerance, apart {distance}" if found.largest else "identical"
            rows.append(("output", f"{name}: {found.example or within}"))
    for item in result.config:
        warning = " (this can break clients)" if item.breaking else ""
        rows.append(("config", f"{item.field}: {_setting(item.a)} on A, {_setting(item.b)} on B{warning}"))
    if result.median_latency_ms:
        rows.append(("latency", "{} ms on A, {} ms on B".format(*map(number, result.median_latency_ms))))
    rows += [("note", " ".join(note.split())) for note in result.notes]
    yield from (f"      {kind:<8} {text}" for kind, text in rows)


def _setting(value: object) -> str:
    if value is None:
        return "not set"
    return "set" if value == "set" else json.dumps(value)
