#!/usr/bin/env python3
"""Tests and measures Despina on this machine's GPU, and writes FOLDER/report.md. It needs no network."""

# This file is the kit's `run`. It comes before the installation, so it imports only the standard library.

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import venv
from importlib.util import find_spec
from pathlib import Path

KIT = Path(__file__).resolve().parent
# The tests' models and the doubles are made with these.
_NEEDED = ("numpy", "onnx", "onnxruntime")


def install(work: Path) -> Path:
    """An environment with the kit's wheels, and behind them whatever this Python can import. Returns its Python."""
    venv.create(work / "env", symlinks=True)
    python, wheels = work / "env/bin/python", sorted(KIT.glob("wheels/*.whl"))
    (pip,) = KIT.glob("wheels/pip-*.whl")
    options = ["--isolated", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    subprocess.run([python, "-I", pip / "pip", *options, "--disable-pip-version-check", *wheels], check=True)
    # `--system-site-packages` would not reach the packages of a Python that is itself a virtual environment.
    folders = [folder for folder in sys.path[1:] if os.path.isdir(folder)]
    (packages,) = work.glob("env/lib/python*/site-packages")
    (packages / "host.pth").write_text("".join(f"import site; site.addsitedir({it!r})\n" for it in folders))
    with tarfile.open(KIT / "source.tar.gz") as archive:
        archive.extractall(work / "source", filter="data")
    # Without this file, a stray package of that name on the host would win.
    (work / "source/tests/__init__.py").touch()
    shutil.copytree(KIT / "programs", work / "cache/despina")
    for program in (work / "cache/despina").iterdir():
        program.chmod(0o755)
    return python


def environment(work: Path) -> dict[str, str]:
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTEST_", "DESPINA_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return kept | {
        "PATH": f"{work / 'env/bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "XDG_CACHE_HOME": str(work / "cache"),
        "TMPDIR": str(work / "tmp"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1,localhost",
    }


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser("run", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="where the report goes")
    parser.add_argument("part", nargs="?", choices=("tests", "benchmark"), help="do only this (default: both)")
    parser.add_argument(
        "--only", action="append", default=[], metavar="TEXT", help="a part of a test's id, or a backend"
    )
    parser.add_argument("--minutes", type=float, default=8, help="when to end, whatever is left (default: 8)")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu", help="cpu only tries the kit out")
    arguments = parser.parse_intermixed_args()
    if not 0 < arguments.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    manifest = json.loads((KIT / "manifest.json").read_text())
    here, meant = (".".join(platform.python_version_tuple()[:2]), platform.machine()), manifest["python"]
    if here != (meant, manifest["machine"]):
        parser.error(
            f"this kit is for Python {meant} on {manifest['machine']}, and this is Python {here[0]} on {here[1]}; "
            f"start it with that Python, or make another with `make gpu-kit KIT_PYTHON={here[0]}`"
        )
    if absent := [name for name in _NEEDED if find_spec(name) is None]:
        parser.error(
            f"{sys.executable} has no {', '.join(absent)}; start the kit with the Python that has the runtimes"
        )
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        (report := arguments.folder.resolve() / "report.md").write_text("The kit did not get past its installation.\n")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")

    orders = vars(arguments) | {"folder": None, "report": str(report), "kit": str(KIT), "started": started}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kit-", ignore_cleanup_errors=True) as folder:
        (Path(folder) / "tmp").mkdir()
        command = [str(install(Path(folder))), "-m", "benchmarks.gpu_kit.main", json.dumps(orders)]
        with subprocess.Popen(command, cwd=Path(folder, "source"), env=environment(Path(folder))) as process:
            try:
                return process.wait()
            except KeyboardInterrupt:
                process.terminate()
                return process.wait() or 1


if __name__ == "__main__":
    sys.exit(main())
