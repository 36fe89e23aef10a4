"""The kit's side inside pytest. It lists the GPU tests, or runs some of them and records each outcome at once."""

import json
import re
from pathlib import Path

import pytest

from tests.support.gpu_requirements import runtimes_of


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--list-gpu-tests", type=Path, help="write the tests that are marked gpu to this file")
    parser.addoption("--kit-job", type=Path, help="run the tests in this folder's `ids`, and write its `outcomes`")


def pytest_configure(config: pytest.Config) -> None:
    if folder := config.getoption("--kit-job"):
        config.pluginmanager.register(Recorder(folder))


def pytest_collection_finish(session: pytest.Session) -> None:
    if listing := session.config.getoption("--list-gpu-tests"):
        ids, tests = {item.nodeid for item in session.items}, []
        for item in session.items:
            if item.get_closest_marker("gpu"):
                # A test's twin is the same test on the doubles.
                twin = re.sub(r"(?<=[\[-])real(?=[\]-])", "doubles", item.nodeid, count=1)
                has_twin = twin != item.nodeid and twin in ids
                tests.append({"id": item.nodeid, "runtimes": runtimes_of(item), "twin": twin if has_twin else None})
        listing.write_text(json.dumps(tests))


class Recorder:
    """A job may be killed at any time, and what it has recorded by then still counts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """A file's name stands for its tests that are marked gpu."""
        ids = set(json.loads((self._folder / "ids").read_text()))
        items[:] = [
            item
            for item in items
            if item.nodeid in ids or (item.nodeid.partition("::")[0] in ids and item.get_closest_marker("gpu"))
        ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        detail = ""
        if report.skipped:
            detail = report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else "expected"
        elif report.failed:
            detail = "\n".join(filter(None, [report.longreprtext, report.capstderr[-2000:]]))
        with (self._folder / "outcomes").open("a") as file:
            print(json.dumps([report.nodeid, report.outcome, detail]), file=file)
