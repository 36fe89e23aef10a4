"""Runs real Triton beside Despina, and compares their answers. The only differences allowed are those in the manual."""

import contextlib
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pprint import pformat
from typing import Any, NamedTuple

from support.triton import TritonProcess

from despina.testing import ServerProcess

ROOT = Path(__file__).parents[3]
PAGE = "docs/from-triton/triton.md"


class Pair(NamedTuple):
    triton: TritonProcess
    despina: ServerProcess


@contextlib.contextmanager
def start_pair(repository, *flags, triton=(), despina=()):
    """Both servers on one repository. `flags` go to both, and `triton` and `despina` to one each."""
    servers = (TritonProcess(repository, *flags, *triton), ServerProcess(repository, *flags, *despina))
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            starts = [pool.submit(stack.enter_context, server) for server in servers]
        yield Pair(*(start.result() for start in starts))


class Row(NamedTuple):
    heading: str
    triton: str
    despina: str
    reason: str


@functools.cache
def documented(page=PAGE):
    """The rows of a page's tables of differences, whose last column is `Why`, by their first cell."""
    rows, heading, inside = {}, "", False
    for line in (ROOT / page).read_text(encoding="utf-8").splitlines():
        cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        if not line.startswith("|"):
            heading, inside = line.lstrip("# ") if line.startswith("#") else heading, False
        elif not inside:
            inside = cells[-1] == "Why"
        elif not line.startswith("|-"):
            assert len(cells) == 4 and all(cells), f"{page}: a difference needs both sides and a reason: {line}"
            assert cells[0] not in rows, f"{page} has two rows for {cells[0]!r}"
            rows[cells[0]] = Row(heading, *cells[1:])
    return rows


@dataclass(frozen=True)
class Differs:
    """An allowed difference: the first cell of its row in the manual, and a pattern of each server's answer.

    A string matches its continuations, a regular expression is searched for, a function is a test, a dict matches the
    keys that it has, and any other value must be equal. Keys that neither dict has are compared as usual.
    """

    row: str
    triton: Any
    despina: Any
    page: str = PAGE

    def __post_init__(self):
        assert self.row in documented(self.page), f"{self.page} has no row {self.row!r} in a table with a Why column"


def matches(pattern, value):
    if isinstance(pattern, dict):
        return isinstance(value, dict) and all(matches(part, value.get(key)) for key, part in pattern.items())
    if isinstance(pattern, re.Pattern):
        return isinstance(value, str) and pattern.search(value) is not None
    if isinstance(pattern, str) and pattern:
        return isinstance(value, str) and value.startswith(pattern)
    return pattern(value) if callable(pattern) else pattern == value


def compare(theirs, ours, differs=None):
    """Triton's answer and Despina's must be equal, or differ as `differs` says and in no other way."""
    __tracebackhide__ = True
    if fault := _fault(theirs, ours, differs):
        raise AssertionError(f"{fault}\nTriton:  {pformat(theirs, width=160)}\nDespina: {pformat(ours, width=160)}")


def _fault(theirs, ours, differs):
    if differs is None:
        return "" if theirs == ours else f"a difference that {PAGE} does not list"
    if theirs == ours:
        return f"{differs.row!r} is no longer a difference"
    for name, pattern, answer in (("Triton", differs.triton, theirs), ("Despina", differs.despina, ours)):
        if not matches(pattern, answer):
            return f"{name} does not answer {pattern!r}, as {differs.row!r} has it"
    if isinstance(differs.triton, dict) and isinstance(differs.despina, dict):
        # An answer and a refusal have different keys.
        alike = "status" in theirs and theirs["status"] == ours.get("status")
        keys = theirs.keys() | ours.keys() if alike else theirs.keys() & ours.keys()
        for key in keys - differs.triton.keys() - differs.despina.keys():
            if theirs.get(key) != ours.get(key):
                return f"{key!r} differs too, which {differs.row!r} does not allow"
    return ""
