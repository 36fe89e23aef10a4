"""The built kit, on a stand-in for a GPU host: another Python with nothing of Despina, no network, and no GPU.

`make test-gpu-kit` runs this file. Its name keeps it out of the other suites.
"""

import io
import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import psutil
import pytest
from support.cluster.network import exposure
from support.triton import wait_until

ROOT = Path(__file__).parents[3]
KIT = ROOT / "build/gpu-kit"
PLANTED = """
import os, subprocess, sys, time
import pytest

def test_passes():
    pass

def test_fails():
    assert 6 * 7 == 43

class TestCrash:
    def test_before(self):
        pass

    def test_aborts(self):
        os.abort()

class TestHang:
    def test_hangs(self):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"])
        open(os.environ["MARK"], "w").write(str(child.pid))
        time.sleep(3600)
"""
PLANTED_IDS = ("test_passes", "test_fails", "TestCrash::test_before", "TestCrash::test_aborts", "TestHang::test_hangs")


def start(kit, folder, *arguments):
    assert not exposure(), "use `make test-gpu-kit`"
    (folder / "tmp").mkdir()
    # No compiler and no other program can be found.
    variables = {"PATH": f"{folder}/bin", "HOME": folder, "TMPDIR": folder / "tmp", "MARK": folder / "mark"}
    (folder / "bin").mkdir()
    (folder / "bin/python3").symlink_to(Path(os.environ["KIT_HOST"], "bin/python3"))
    command = [kit / "run", folder / "out", *arguments]
    return subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(process, folder):
    print(process.communicate()[0].decode())
    assert [file.name for file in (folder / "out").iterdir()] == ["report.md"]
    assert not list((folder / "tmp").iterdir())
    print(report := (folder / "out/report.md").read_text())
    return process.returncode, report


def run(kit, folder, *arguments):
    return finish(start(kit, folder, *arguments), folder)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A copy of the kit with tests that go wrong in each way."""
    kit = shutil.copytree(KIT, tmp_path_factory.mktemp("planted") / "kit")
    files = {"tests/test_planted.py": PLANTED, "tests/test_planted_import.py": "import no_such_package"}
    with tarfile.open(KIT / "source.tar.gz") as old, tarfile.open(kit / "source.tar.gz", "w:gz") as new:
        for member in old:
            new.addfile(member, old.extractfile(member))
        for name, text in files.items():
            (member := tarfile.TarInfo(name)).size = len(text)
            new.addfile(member, io.BytesIO(text.encode()))
    ids = ["tests/test_planted_import.py::test_any", *(f"tests/test_planted.py::{name}" for name in PLANTED_IDS)]
    manifest = json.loads((kit / "manifest.json").read_text())
    manifest["tests"] += [{"id": id, "runtimes": [], "twin": None} for id in ids]
    (kit / "manifest.json").write_text(json.dumps(manifest))
    return kit


def has_ended(folder):
    pid = int((folder / "mark").read_text())
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_kit_is_small_and_knows_every_file_that_marks_a_test():
    assert sum(file.stat().st_size for file in KIT.rglob("*") if file.is_file()) <= 50 << 20
    known = {test["id"].partition("::")[0] for test in json.loads((KIT / "manifest.json").read_text())["tests"]}
    search = ["git", "grep", "--untracked", "-lE", r"mark\.gpu|(params=|, )HARDWARE\)", "--", "*/test_*.py"]
    marking = set(subprocess.check_output(search, cwd=ROOT, text=True).split())
    assert len(marking) > 10 and marking <= known


@pytest.mark.timeout(1800)
def test_a_whole_run_passes_and_a_missing_runtime_costs_only_its_own_tests(tmp_path):
    status, report = run(KIT, tmp_path, "--device=cpu", "--minutes=25")
    assert status == 0 and report.startswith("# Despina's GPU kit: passed")
    assert "says nothing about a GPU" in report and "torch 2.10" in report
    assert re.search(r"\| tests/integration/gpu/test_serving.py \| \d+ \|  \|", report)
    assert re.search(r"\| tests/conformance/test_pytorch.py \|.*\| needs an NVIDIA GPU \|", report)
    assert re.search(r"\| tests/conformance/test_tensorrt.py \|.*\| tensorrt is not installed \|", report)
    assert "Benchmark of fil: skipped, because nvforest is not installed" in report
    for words in ("ResNet-50", "BERT-base", "MLP, cut down, on onnxruntime", "Gain from batching", "Three-step"):
        assert words in report


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    status, report = run(KIT, tmp_path)
    assert status == 1 and "nothing ran" in report and "No NVIDIA GPU was found" in report


def test_a_failure_a_crash_and_a_missing_package_each_cost_only_their_own_tests(planted, tmp_path):
    chosen = ("test_passes", "test_fails", "TestCrash", "planted_import")
    status, report = run(planted, tmp_path, "tests", "--device=cpu", *(f"--only={text}" for text in chosen))
    assert status == 1 and "Tests: 2 passed, 3 failed, 0 skipped, 0 unfinished" in report and "Benchmark" not in report
    assert all(words in report for words in ("assert (6 * 7) == 43", "status -6", "No module named 'no_such_package'"))


def test_the_deadline_ends_a_test_that_hangs(planted, tmp_path):
    status, report = run(planted, tmp_path, "tests", "--device=cpu", "--only=TestHang", "--minutes=1.5")
    assert status == 1 and "Not finished in time\n\n- `tests/test_planted.py::TestHang::test_hangs`" in report
    wait_until(lambda: has_ended(tmp_path))


def test_a_kit_that_is_stopped_still_reports(planted, tmp_path):
    process = start(planted, tmp_path, "tests", "--device=cpu", "--only=TestHang")
    wait_until(lambda: (tmp_path / "mark").exists() and (tmp_path / "mark").read_text(), 300)
    process.terminate()
    status, report = finish(process, tmp_path)
    assert status == 1 and "interrupted" in report and "1 unfinished" in report
    wait_until(lambda: has_ended(tmp_path))


def test_another_python_is_refused(tmp_path):
    kit = shutil.copytree(KIT, tmp_path / "kit", ignore=shutil.ignore_patterns("wheels"))
    manifest = json.loads((kit / "manifest.json").read_text())
    (kit / "manifest.json").write_text(json.dumps(manifest | {"python": "3.99"}))
    process = start(kit, tmp_path)
    assert "this kit is for Python 3.99" in process.communicate()[0].decode() and process.returncode == 2
