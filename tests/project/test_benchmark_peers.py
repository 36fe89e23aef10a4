"""The comparison with other servers: how it chooses, what a failure costs, and what it prints."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from benchmarks.generator import Stuck
from benchmarks.method import BenchmarkError, pinned
from benchmarks.peers import chart, tasks
from benchmarks.peers.contender import Setting
from benchmarks.peers.processes import Family
from benchmarks.peers.race import Race
from benchmarks.peers.results import BARE, Cell, Results, Row

SVG = "{http://www.w3.org/2000/svg}"


def peers(*arguments):
    command = [sys.executable, "-m", "benchmarks.peers", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def steady(label, rate):
    return Setting(label, lambda requests, limit: rate)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def echo(tmp_path):
    return tasks.prepare("echo", tmp_path)


@pytest.fixture
def results():
    cells = {
        "Despina": Cell("gRPC", [400, 500, 900]),
        "Mosec": Cell("JSON", [200, 250, 300]),
        "LitServe": Cell(errors=["no"]),
        BARE: Cell("batches of 64", [1000, 1000, 1000]),
    }
    return Results({"Hardware": "<a & b>"}, ["Despina", "Mosec", "LitServe"], [Row("mlp", "layers", 64, cells)])


def test_the_best_setting_that_works_is_measured_and_a_stuck_server_is_given_up(echo):
    calls = []

    def hang(requests, limit):
        calls.append(requests)
        raise Stuck("no answer")

    contenders = {
        "a": {"echo": [steady("slow", 100), Setting("broken", lambda *_: 1 / 0), steady("fast", 300)]},
        "b": {"echo": [Setting(str(n), hang) for n in range(4)]},
    }
    cells = Race(contenders, 3, 1, 0.3).row(echo).cells
    assert (cells["a"].setting, cells["a"].rates) == ("fast", [300] * 3)
    assert cells["a"].errors == ["broken: division by zero"]
    assert (cells["b"].rates, len(calls)) == ([], 2)


def test_a_run_that_ends_too_soon_does_not_count(echo):
    rates = iter([100, 5000, 6000, 6100])
    cell = Race({"a": {"echo": [Setting("x", lambda *_: next(rates))]}}, 1, 1, 1).row(echo).cells["a"]
    assert (cell.trial, cell.rates) == ({"x": 6000}, [6100])


def test_one_failed_round_leaves_no_figure(echo):
    rates = iter([640, 640, 640])
    cell = Race({"a": {"echo": [Setting("x", lambda *_: next(rates))]}}, 2, 1, 1).row(echo).cells["a"]
    assert (cell.trial, cell.rates, len(cell.errors)) == ({"x": 640}, [], 1)


def test_the_table_has_medians_shares_and_failures(results):
    assert results.markdown().splitlines()[-1] == (
        "| `mlp`<br><sub>64 connections</sub> | **500** (50%)<br><sub>gRPC</sub> | 250 (25%)<br><sub>JSON</sub> "
        "| failed | 1,000<br><sub>batches of 64</sub> | 2.00x |"
    )
    assert not results.complete


def test_bars_are_in_proportion_and_text_stays_text(results):
    root = ElementTree.fromstring(chart.draw(results))
    bars = {rect.get("class"): float(rect.get("width")) for rect in root.iter(f"{SVG}rect")}
    assert bars["ours"] == 2 * bars["bar"]
    assert {"<a & b>", "failed"} <= {text.text for text in root.iter(f"{SVG}text")}


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "rows": [3]}'])
def test_other_files_are_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(BenchmarkError, match=r"other\.json"):
        Results.load(tmp_path / "other.json")


def test_a_family_is_suspended_checked_and_ended_whole():
    core = min(os.sched_getaffinity(0))
    with pinned(core), subprocess.Popen(["sh", "-c", "sleep 600 & wait"]) as parent:
        family = Family(parent.pid)
        try:
            until(lambda: len(family.members()) == 2)
            (child,) = (member for member in family.members() if member.pid != parent.pid)
            family.check(core)
            with pytest.raises(BenchmarkError, match="left core"):
                family.check(core + 1)
            with family.awake(but=[child.pid]):
                until(lambda: child.status() == psutil.STATUS_STOPPED)
                assert psutil.Process(parent.pid).status() != psutil.STATUS_STOPPED
            until(lambda: all(member.status() == psutil.STATUS_STOPPED for member in family.members()))
        finally:
            family.end()
    until(lambda: all(member.status() == psutil.STATUS_ZOMBIE for member in family.members()))


def test_a_real_run_can_be_redrawn_from_its_figures(tmp_path):
    saved, first, second = tmp_path / "figures.json", tmp_path / "first.svg", tmp_path / "second.svg"
    short = ["--servers", "Despina", "Mosec", "--models", "tiny", "--rounds=1", "--seconds=0.02", "--trial=0.01"]
    run = peers(*short, "--json", saved, "--svg", first)
    assert run.returncode == 0, run.stderr
    cells = json.loads(saved.read_text())["rows"][0]["cells"]
    assert {name: len(cell["trial"]) for name, cell in cells.items()} == {"Despina": 6, "Mosec": 6, BARE: 3}
    assert peers("--redraw", saved, "--svg", second).stdout == run.stdout
    assert second.read_bytes() == first.read_bytes()
