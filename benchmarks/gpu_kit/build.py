"""Writes the GPU kit: Despina's wheels and those that it needs, the source tree, and the list of its GPU tests."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import generator
from tests.support.gpu_requirements import runtimes_at

ROOT = Path(__file__).parents[2]
HERE = Path(__file__).parent
MAX_BYTES = 50 << 20

# The host's numpy suits its runtimes, and uv only builds models' own environments.
_NOT_CARRIED = ("numpy", "uv")
_NEWEST_GLIBC = 34


def _run(*command: str | Path, **variables: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True)


def source_files() -> list[str]:
    """With those that are not committed yet, so that a new test can be tried first."""
    names = _run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return sorted({name for name in names if (ROOT / name).is_file()})


def list_tests(scratch: Path) -> list[dict[str, Any]]:
    """pytest is asked, since a mark may come from a class, a parameter or a fixture."""
    listing = scratch / "tests.json"
    command = [sys.executable, "-m", "pytest", "--collect-only", "-qqq", "-p", "benchmarks.gpu_kit.pytest_plugin"]
    result = subprocess.run([*command, f"--list-gpu-tests={listing}"], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(f"The tests could not be listed:\n{result.stdout[-4000:]}")
    tests: list[dict[str, Any]] = json.loads(listing.read_text())
    # Some packages have an environment of their own, and cannot be imported in this one. Their files stand for them.
    listed = {test["id"].partition("::")[0] for test in tests}
    for name in source_files():
        own_environment = name.startswith(("backends/tensorflow/tests/", "backends/vllm/tests/"))
        if own_environment and name not in listed and b"mark.gpu" in (ROOT / name).read_bytes():
            tests.append({"id": name, "runtimes": runtimes_at(name), "twin": None})
    return tests


def gather_wheels(folder: Path, packages: list[str], python: str, scratch: Path) -> None:
    uv, machine, pins = Path(sys.executable).with_name("uv"), platform.machine(), scratch / "pins.txt"
    for package in packages:
        _run(uv, "build", "--quiet", "--wheel", "--no-create-gitignore", "--out-dir", folder, package)
    resolve = [f"--python-version={python}", f"--python-platform={machine}-manylinux_2_{_NEWEST_GLIBC}"]
    resolve += ["--constraints=constraints.txt", *(f"--no-emit-package={name}" for name in (*_NOT_CARRIED, "despina"))]
    (wanted := scratch / "wanted.txt").write_text(f"{ROOT / 'core'}[testing]\n")
    _run(uv, "pip", "compile", "--quiet", *resolve, f"--output-file={pins}", wanted, HERE / "requirements.txt")
    tags = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 4, -1)] + ["manylinux2014"]
    download = ["--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--requirement={pins}"]
    download += [f"--platform={tag}_{machine}" for tag in tags]
    _run(sys.executable, "-m", "pip", "download", "-qq", "--disable-pip-version-check", "--dest", folder, *download)


def compile_generator(folder: Path) -> None:
    """Linked statically, since the host may have neither libnghttp2 nor a compiler."""
    folder.mkdir()
    program, source = folder / generator.build().name, ROOT / "benchmarks/generator.c"
    _run(os.environ.get("CC", "cc"), "-O2", "-s", "-static", "-o", program, source, "-lnghttp2")


def build(kit: Path, python: str, scratch: Path) -> None:
    kit.mkdir()
    tests = list_tests(scratch)
    extensions = {"/".join(test["id"].split("/")[:2]) for test in tests if test["id"].startswith("extensions/")}
    backends = [str(file.parent.relative_to(ROOT)) for file in ROOT.glob("backends/*/pyproject.toml")]
    gather_wheels(kit / "wheels", ["core", *sorted({*backends, *extensions})], python, scratch)
    compile_generator(kit / "programs")
    with tarfile.open(kit / "source.tar.gz", "w:gz") as archive:
        for name in source_files():
            archive.add(ROOT / name, name)
    commit = _run("git", "describe", "--always", "--dirty").strip()
    manifest = {"commit": commit, "python": python, "machine": platform.machine(), "tests": tests}
    (kit / "manifest.json").write_text(json.dumps(manifest, indent=1))
    shutil.copyfile(HERE / "run.py", kit / "run")
    (kit / "run").chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_kit.build", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the kit goes; an earlier kit there is replaced")
    parser.add_argument("--python", default="3.12", help="the host's version of Python (default: 3.12)")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    if folder.exists() and any(folder.iterdir()) and not (folder / "manifest.json").exists():
        parser.error(f"{folder} holds something other than a kit")
    with tempfile.TemporaryDirectory(prefix="despina-gpu-kit-") as scratch:
        build(draft := Path(scratch, "kit"), arguments.python, Path(scratch))
        sizes = {file.name: file.stat().st_size for file in draft.rglob("*") if file.is_file()}
        size = f"{sum(sizes.values()) / 2**20:.1f} MiB"
        if sum(sizes.values()) > MAX_BYTES:
            largest = ", ".join(sorted(sizes, key=sizes.__getitem__)[:-4:-1])
            sys.exit(f"The kit would have {size}, and may have {MAX_BYTES >> 20}. Its largest files are {largest}.")
        if folder.exists():
            shutil.rmtree(folder)
        shutil.copytree(draft, folder)
    print(f"{folder} has {size}. Copy it to the GPU host, and there call: {folder.name}/run FOLDER")


if __name__ == "__main__":
    main()
