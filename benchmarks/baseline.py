"""Installs the Triton that Despina is compared with: the one inside NVIDIA's nvidia-pytriton wheel."""

import fcntl
import hashlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

WHEEL = "nvidia-pytriton==0.7.0"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "despina"


def install() -> Path:
    """Return a `tritonserver` that listens on loopback and has the python and ensemble backends.

    Its Python models can import numpy and onnxruntime. The first call installs it; later ones return at once.
    """
    if sys.platform != "linux":
        raise RuntimeError("the baseline Triton runs only on Linux")
    # Triton's Python backend garbles tensors under numpy 2.
    packages = ["numpy<2", _onnxruntime()]
    key = hashlib.sha256(repr((WHEEL, packages, sys.base_prefix, sys.version)).encode()).hexdigest()[:12]
    home = cache_folder() / f"triton-{key}"
    launcher = home / "tritonserver"
    home.parent.mkdir(parents=True, exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The launcher appears last and whole, so a folder without one is what an interrupted install left.
        if not launcher.exists():
            print(f"Installing the baseline Triton in {home}", file=sys.stderr)
            shutil.rmtree(home, ignore_errors=True)
            _build(home / "venv", packages)
            draft = launcher.with_suffix(".draft")
            draft.write_text(_launcher(home / "venv"))
            draft.chmod(0o755)
            draft.rename(launcher)
    return launcher


def library() -> tuple[Path, Path, dict[str, str]]:
    """Its folder of backends, its C library, and the variables that a program needs in order to use them."""
    venv = install().parent / "venv"
    libraries = _triton(venv).parents[1] / "nvidia_pytriton.libs"
    variables = {
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{libraries}:{sysconfig.get_config_var('LIBDIR')}",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    return _triton(venv) / "backends", next(libraries.glob("libtritonserver-*.so")), variables


def _onnxruntime() -> str:
    """Both servers run the same release, or a ratio would compare runtimes."""
    try:
        return f"onnxruntime=={importlib.metadata.version('onnxruntime')}"
    except importlib.metadata.PackageNotFoundError:
        return "onnxruntime"


def _triton(venv: Path) -> Path:
    return venv / f"lib/python{sysconfig.get_python_version()}/site-packages/pytriton/tritonserver"


def _build(venv: Path, packages: list[str]) -> None:
    _run(sys.executable, "-m", "venv", venv)
    _run(venv / "bin/python", "-m", "pip", "install", *packages)
    # The wheel's dependencies serve PyTriton's own Python API, which is not used.
    _run(venv / "bin/python", "-m", "pip", "install", "--no-deps", WHEEL)
    triton, version = _triton(venv), sysconfig.get_python_version()
    stub = triton / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.exists():
        raise RuntimeError(f"{WHEEL} has no Python backend for Python {version}")
    for program in (shutil.copy(stub, triton / "backends/python"), triton / "bin/tritonserver"):
        Path(program).chmod(0o755)


def _launcher(venv: Path) -> str:
    triton = _triton(venv)
    command = [
        f"{triton}/bin/tritonserver",
        f"--backend-directory={triton}/backends",
        f"--cache-directory={triton}/caches",
        *(f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")),
    ]
    # The stub links to libpython, and takes its packages from the first `python` on PATH.
    return f"""#!/bin/sh
export PATH={shlex.quote(str(venv / "bin"))}:"$PATH"
export LD_LIBRARY_PATH={shlex.quote(sysconfig.get_config_var("LIBDIR"))}
export ORT_DISABLE_TELEMETRY=1
exec {shlex.join(command)} "$@"
"""


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(f"could not install the baseline Triton: {shlex.join(map(str, command))}\n{result.stdout}")


if __name__ == "__main__":
    print(install())
