"""A cached environment for each peer: the versions in pins/, and Despina's own release of ONNX Runtime."""

import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.baseline import cache_folder
from benchmarks.method import BenchmarkError


def _pins(package: str) -> Path:
    return Path(__file__).with_name("pins") / f"{package}.txt"


def version(package: str) -> str:
    return dict(line.split("==") for line in _pins(package).read_text().split())[package]


def install(package: str) -> Path:
    """Return the environment's `python`. The first call installs it; later ones return at once."""
    pins, runtime = _pins(package), f"onnxruntime=={importlib.metadata.version('onnxruntime')}"
    key = hashlib.sha256(repr((pins.read_text(), runtime, sys.base_prefix, sys.version)).encode()).hexdigest()[:12]
    home = cache_folder() / f"{package}-{key}"
    python, complete = home / "bin/python", home / "complete"
    home.parent.mkdir(parents=True, exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"Installing {package} in {home}", file=sys.stderr)
            shutil.rmtree(home, ignore_errors=True)
            _uv("venv", f"--python={sys.executable}", str(home))
            # pip reads this variable by itself. It can name a folder that has a CPU build of PyTorch.
            links = [f"--find-links={each}" for each in os.environ.get("PIP_FIND_LINKS", "").split()]
            _uv("pip", "install", f"--python={python}", *links, f"--requirements={pins}", runtime)
            complete.touch()
    return python


def _uv(*arguments: str) -> None:
    result = subprocess.run([sys.executable, "-m", "uv", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise BenchmarkError(f"uv {' '.join(arguments)} failed:\n{result.stderr}")
