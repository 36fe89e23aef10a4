"""Finds, unpacks or builds the Python environment that a model asks for. It blocks, so call it in a thread."""

import fcntl
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tarfile
import urllib.parse
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from despina.builtin.environments.pip_settings import settings_for_uv
from despina.plugins.engine import Environment
from despina.plugins.errors import ConfigError, Error
from despina.plugins.repository import cache_root, is_lfs_pointer, read_text

log = logging.getLogger("despina")

_SERVERS_NUMPY = np.__version__.partition(".")[0]
_NUMPY = {"": "numpy", "1": "numpy>=1.26,<2", "2": "numpy>=2,<3"}
_PARAMETER = "EXECUTION_ENV_PATH"
# Written last, so a folder without it is what an interrupted server left.
_COMPLETE = ".despina-complete"
_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD", "PS1")
_INCLUDE = re.compile(r"\s*(-r|--requirement|-c|--constraint)[\s=]*(\S+)")

# Triton sources a conda-pack's activation script, and users add their variables to it.
_ACTIVATE = """
if [ -d "$1/conda-meta" ]; then
    if [ -f "$1/bin/activate" ]; then . "$1/bin/activate" "$1"
    else for script in "$1"/etc/conda/activate.d/*.sh; do [ -f "$script" ] && . "$script"; done
    fi
    export LD_LIBRARY_PATH="$1/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
fi
exec "$2" -I -c "$3"
"""
_PROBE = """
import json, os, sys
variables, fault = dict(os.environ), ""
try:
    import numpy
except Exception as error:
    fault = "%s: %s" % (type(error).__name__, error)
print("\\0" + json.dumps([list(sys.version_info[:2]), fault, variables]))
"""


def find_environment(
    parameters: Mapping[str, str],
    model_folder: Path,
    version_folder: Path,
    *,
    allow_requirements: bool,
    numpy: str = "",
) -> Environment | None:
    """The model's own environment, or None if it runs in the server's.

    `numpy` is the major version that it should have. An archive or a folder that the config names keeps its own.
    """
    if (setting := parameters.get(_PARAMETER)) is not None:
        path = Path(setting.replace("$$TRITON_MODEL_DIRECTORY", str(model_folder.absolute()))).absolute()
        try:
            if not setting or not (path.is_dir() or path.is_file()):
                raise Error("it is neither an archive nor a folder" if setting else "it is empty")
            if path.is_dir():
                return _inspect(path)
            if is_lfs_pointer(path):
                raise Error("it is a Git LFS pointer, not the archive; run `git lfs pull`")
            return _inspect(_cached(_digest(path), functools.partial(_unpack, path)))
        except (Error, OSError) as error:
            raise ConfigError(
                f"cannot use {_PARAMETER} '{setting and path}': {error}", f"parameters[{_PARAMETER}]"
            ) from None
    for folder in (version_folder, model_folder):
        if not (file := folder.absolute() / "requirements.txt").is_file():
            continue
        if not allow_requirements:
            log.info("%s is not installed; start the server with --allow-requirements to build its environment", file)
            break
        try:
            lines = list(_requirements(file, ()))
            key = repr((lines, _local_files(lines, file.parent), sys.base_prefix, sys.version)) + numpy
            build = functools.partial(_install, file, lines, numpy)
            return _inspect(_cached(hashlib.sha256(key.encode()).hexdigest(), build))
        except (Error, OSError) as error:
            raise Error(f"cannot build the environment of {file}: {error}") from None
    return None if numpy in ("", _SERVERS_NUMPY) else _with_numpy(numpy)


def _with_numpy(major: str) -> Environment:
    """The server's own environment, with another numpy ahead of its packages."""
    if major == "1" and sys.version_info >= (3, 13):
        raise Error(
            "--numpy=1 needs Python 3.12 or older, since numpy 1 was never released for a later one; "
            f"install Despina on Python 3.12, or give the model such an environment with {_PARAMETER}"
        )
    key = hashlib.sha256(repr((_NUMPY[major], sys.base_prefix, sys.version)).encode()).hexdigest()
    try:
        folder = _cached(key, functools.partial(_install_numpy, _NUMPY[major]))
    except (Error, OSError) as error:
        raise Error(
            f"--numpy={major} needs to reach an index once, or '{_NUMPY[major]}' in the server's own environment: "
            f"{error}"
        ) from None
    # Whatever else decides where the server finds its packages holds for the worker too. Empty means unset.
    variables = {name: os.environ.get(name, "") for name in ("PYTHONHOME", "PYTHONNOUSERSITE")}
    path = filter(None, (str(folder / "packages"), os.environ.get("PYTHONPATH")))
    return Environment(sys.executable, variables | {"PYTHONPATH": os.pathsep.join(path)})


def _inspect(prefix: Path) -> Environment:
    """Activate an environment once, to learn its variables and whether a worker can run in it."""
    python = next(filter(Path.exists, (prefix / "bin/python", prefix / "bin/python3")), None)
    if python is None:
        raise Error("it has no working bin/python at its top level")
    kind = "CONDA_PREFIX" if (prefix / "conda-meta").is_dir() else "VIRTUAL_ENV"
    start = {"PATH": f"{prefix}/bin:{os.environ.get('PATH', os.defpath)}", kind: str(prefix)}
    shell = shutil.which("bash") or "/bin/sh"
    output = _run("its Python", [shell, "-c", _ACTIVATE, shell, prefix, python, _PROBE], start)
    try:
        (major, minor), fault, variables = json.loads(output.rpartition("\0")[2].partition("\n")[0])
    except ValueError:
        raise Error(f"{python} did not answer like a Python interpreter") from None
    if (major, minor) < (3, 10):
        raise Error(f"it has Python {major}.{minor}, and a model needs 3.10 or newer")
    if fault:
        raise Error(f"it needs numpy, which its Python cannot import ({fault.strip().splitlines()[0]})")
    changed = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    return Environment(str(python), {name: value for name, value in changed.items() if name not in _SHELLS_OWN})


def _cached(key: str, build: Callable[[Path, int], None]) -> Path:
    """A folder that `build` has filled once. It is built in place, since an environment records its own path."""
    folder = cache_root().absolute() / "environments" / "v1" / key[:24]
    if (folder / _COMPLETE).exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("w")
    except OSError as error:
        raise Error(
            f"cannot write to {folder.parent} ({error.strerror}); set DESPINA_CACHE to another folder"
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / _COMPLETE).exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                # A child inherits the lock, so that one that outlives a killed server still keeps others out.
                build(folder, lock.fileno())
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            (folder / _COMPLETE).touch()
    return folder


def _digest(file: Path) -> str:
    status = file.stat()
    return _digest_once(file, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(256)
def _digest_once(file: Path, *identity: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _unpack(archive: Path, folder: Path, lock: int) -> None:
    log.info("unpacking %s into %s", archive, folder)
    root = folder.resolve()
    try:
        with tarfile.open(archive) as members:
            # The standard filters are missing before Python 3.11.4, and refuse a venv's link to its interpreter.
            members.extraction_filter = lambda member, _: member
            for member in members:
                targets = (member.name, member.linkname) if member.islnk() else (member.name,)
                if member.isdev() or not all(
                    Path(os.path.realpath(root / name)).is_relative_to(root) for name in targets
                ):
                    raise Error(f"its member '{member.name}' is a device or leads out of the environment's folder")
                if member.name != _COMPLETE:
                    member.uid, member.gid = os.geteuid(), os.getegid()
                    member.mode = member.mode & 0o755 | (0o700 if member.isdir() else 0o600)
                    members.extract(member, root, numeric_owner=True)
    except (tarfile.TarError, EOFError, KeyError, zlib.error) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise Error(f"it is not a complete tar archive, such as conda-pack writes ({reason})") from None
    if (folder / "bin/conda-unpack").is_file():
        try:
            _run("conda-unpack", [folder / "bin/python", "-I", folder / "bin/conda-unpack"], {}, lock=lock)
        except (Error, OSError) as error:
            # Triton never runs it, so an archive may well work without.
            log.warning("paths inside %s were not adjusted to its new folder: %s", archive, error)


def _requirements(file: Path, parents: tuple[Path, ...]) -> Iterator[str]:
    """The file's lines with those that it includes, and without comments.

    They identify its environment, which a server must be able to find again with no index to resolve them against.
    """
    if file.resolve() in parents:
        raise Error(f"{file} includes itself")
    for raw in read_text(file, comments=True).splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        include = _INCLUDE.fullmatch(line)
        if include is None or "://" in line:
            yield from filter(None, [line])
        elif include[1] in ("-c", "--constraint"):
            yield f'-c "{file.parent / include[2]}"'
        else:
            yield from _requirements(file.parent / include[2], (*parents, file.resolve()))


def _local_files(lines: Sequence[str], folder: Path) -> list[str]:
    """What the wheels, projects and constraints that the lines name hold now, so that a change rebuilds."""
    digests = []
    for word in re.findall(r'"([^"]+)"|([^\s=\[]+)', "\n".join(lines)):
        name = "".join(word)
        if name.startswith("file:"):  # As `pip freeze` writes it.
            name = urllib.parse.unquote(urllib.parse.urlsplit(name).path)
        if ("/" in name or "." in name) and os.path.exists(path := folder / name):
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                parts = file.relative_to(path).parts
                # Building a project leaves these behind in it.
                if file.is_file() and not any(p in ("build", "__pycache__") or p.endswith(".egg-info") for p in parts):
                    digests.append(f"{file} {_digest(file)}")
    return digests


def _install(file: Path, lines: Sequence[str], numpy: str, folder: Path, lock: int) -> None:
    log.info("installing %s into %s", file, folder)
    _uv(["venv", "--no-project", "--python", sys.executable, folder], folder, lock)
    python: list[str | Path] = ["--python", folder / "bin/python"]
    if numpy:
        (folder / "constraints.txt").write_text(_NUMPY[numpy])
        lines = [*lines, f'-c "{folder / "constraints.txt"}"']
    # Without --reinstall, uv would reuse its build of a local project whose code has changed.
    _uv_install(lines, [*python, "--reinstall"], file.parent, lock)
    # On its own, since the file may name an index that lacks numpy. This keeps a numpy that is there.
    _uv_install([_NUMPY[numpy]], python, folder, lock)


def _install_numpy(requirement: str, folder: Path, lock: int) -> None:
    log.info("installing %s into %s", requirement, folder)
    options: list[str | Path] = ["--python", sys.executable, "--only-binary=:all:", "--target", folder / "packages"]
    _uv_install([requirement], options, folder, lock)


def _uv_install(lines: Sequence[str], options: Sequence[str | Path], folder: Path, lock: int) -> None:
    """Paths in the lines are relative to `folder`. They go through a pipe, since an index's URL may hold a password."""
    index_lines, variables = settings_for_uv(lines)
    arguments = ["pip", "install", "--compile-bytecode", "--requirement", "-", *options]
    _uv(arguments, folder, lock, variables, "\n".join([*index_lines, *lines]))


def _uv(
    arguments: Sequence[str | Path], folder: Path, lock: int, variables: Mapping[str, str] = {}, stdin: str = ""
) -> None:
    """`variables` are only defaults: those of the server come first."""
    # Only here, so that a server which builds no environment runs without it, as the GPU kit's does.
    import uv

    # uv would obey the uv.toml or pyproject.toml of any project that the model's folder happens to lie in.
    defaults = {"UV_CACHE_DIR": str(cache_root().absolute() / "uv"), "UV_NO_CONFIG": "1", **variables}
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    _run("uv", [uv.find_uv_bin(), "--no-python-downloads", "--color=never", *arguments], unset, folder, lock, stdin)


def _run(
    name: str,
    command: Sequence[str | Path],
    variables: Mapping[str, str],
    folder: Path | None = None,
    lock: int | None = None,
    stdin: str = "",
) -> str:
    inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
    result = subprocess.run(
        command,
        cwd=folder,
        env={**inherited, **variables},
        pass_fds=() if lock is None else (lock,),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if result.returncode:
        tail = "\n".join((result.stderr.strip() or result.stdout.strip()).splitlines()[-15:])
        raise Error(f"{name} failed with status {result.returncode}:\n{tail}")
    return result.stdout
