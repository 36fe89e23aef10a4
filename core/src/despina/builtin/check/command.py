"""`despina check`: every fault of every model, without opening a port."""

import argparse
import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Sequence

from google.protobuf import text_format

from despina.builtin.check.report import Checked, Report, examine
from despina.plugins.commands import escaped, hide_gpus, parse_flags, table
from despina.plugins.config import to_message
from despina.plugins.errors import InvalidArgument

_PLACE = re.compile(r"\A.+?\.(pbtxt|py)(:\d+)?: ")
_NUMBER = re.compile(r"\b\d+(\.\d+)?\b")
_NAMES = 8  # Of the models that share a line of the report. The JSON has them all.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "despina check",
        usage="despina check PATH ... [--print-config] [--strict] [--json] [FLAG ...]",
        description="Load models as `despina serve` would, with no port open, and report their faults and the usual "
        "mistakes. PATH and the FLAGs are those of `serve`. The exit status is 1 if there is a fault.",
        allow_abbrev=False,
    )
    parser.add_argument("--print-config", action="store_true", help="show each model's completed config")
    parser.add_argument("--strict", action="store_true", help="let a warning fail the check too")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, completed configs included")
    return parser


def main(arguments: list[str]) -> int:
    flags, rest = _parser().parse_known_args(arguments)
    line = parse_flags(rest)
    if not line.paths and not line.values.get("model_repository"):
        raise InvalidArgument("nothing to check: give a model repository, a model's folder or a model file")
    if line.values.get("device") == "cpu":
        hide_gpus()
    report = examine(line.paths, line.values)
    report.warnings[:0] = line.warnings
    faults = sum(len(model.faults) for model in report.models)
    warnings = len(report.warnings) + sum(len(model.warnings) for model in report.models)
    if flags.json:
        print(json.dumps({"version": 1, **dataclasses.asdict(report)}, indent=2))
    else:
        for text in _lines(report, flags.print_config):
            print(escaped(text))
        print(f"{_count(len(report.models), 'model')}, {_count(faults, 'fault')}, {_count(warnings, 'warning')}")
    return int(bool(faults or (flags.strict and warnings)))


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _indented(kind: str, message: str) -> str:
    return f"  {kind}: " + message.strip().replace("\n", "\n      ")


def _repeated(report: Report) -> list[list[tuple[str, str]]]:
    """The warnings that several models have, give or take a place and some numbers, each with its model's name."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for model in report.models:
        for warning in model.warnings:
            gist = _PLACE.sub("", warning).replace(f"'{model.name}'", "")
            groups.setdefault(_NUMBER.sub("", gist), []).append((model.name, warning))
    return [group for group in groups.values() if len({name for name, _ in group}) > 1]


def _some(names: Sequence[str]) -> str:
    if len(names) <= _NAMES:
        return ", ".join(names)
    return f"{', '.join(names[:_NAMES])} and {len(names) - _NAMES} more"


def _model_lines(model: Checked, grouped: Collection[tuple[str, str]], configs: bool) -> Iterator[str]:
    noun = "versions" if len(model.versions) > 1 else "version"
    versions = f"{noun} {', '.join(model.versions)}" if model.versions else ""
    about = ", ".join(filter(None, (model.backend, versions)))
    title = f"{model.name}: {'FAILED' if model.faults else 'ok'}"
    yield f"{title} ({about})" if about else title
    yield from (_indented("fault", fault) for fault in model.faults)
    yield from (_indented("warning", warning) for warning in model.warnings if (model.name, warning) not in grouped)
    if configs and model.config:
        text = text_format.MessageToString(to_message(model.config), True, use_short_repeated_primitives=True)
        yield "\n" + "".join(f"    {line}\n" for line in text.splitlines())


def _lines(report: Report, configs: bool) -> Iterator[str]:
    """The faults come after the warnings, where a terminal leaves them in sight."""
    groups = _repeated(report)
    grouped = {each for group in groups for each in group}
    for model in report.models:
        if not model.faults:
            yield from _model_lines(model, grouped, configs)
    for group in groups:
        names = list(dict.fromkeys(name for name, _ in group))
        yield f"{len(names)} models have a warning like this one: {_some(names)}"
        yield _indented("warning", group[0][1])
    yield from (f"warning: {warning}" for warning in report.warnings)
    for model in report.models:
        if model.faults:
            yield from _model_lines(model, grouped, configs)
    if report.needs:
        rows = [(need.name, need.status, _some(need.models)) for need in report.needs]
        yield "\n" + table([("Needs", "Status", "Models"), *rows])
    yield ""
