"""Builds the C API, the Java library and programs for them. The tests of those two use this as well."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import baseline
from benchmarks.method import BenchmarkError
from tests.support.programs import install_from_debian

HERE = Path(__file__).parent
JNA = Path("/usr/share/java/jna.jar")

Command = Sequence[str | Path]


def checked(command: Command, **variables: str) -> str:
    """Run a program to its end, and return what it printed.

    Its output goes to files, since the children of a program that has crashed would keep a pipe open.
    """
    with tempfile.TemporaryFile("a+") as output, tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=log, process_group=0)
        try:
            process.wait(timeout=300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        log.seek(0)
        if process.returncode:
            raise BenchmarkError(f"{command[0]} ended with {process.returncode}:\n{output.read()}{log.read()}")
        return output.read()


def build_c_api(folder: Path) -> Path:
    if not shutil.which("cc"):
        install_from_debian("gcc", "libc6-dev")
    checked([sys.executable, "-m", "despina", "build-c-api", folder], CC="cc -Wall -Wextra -Werror")
    return folder


def compile_c(source: Path, c_api: Path) -> Path:
    """The program runs on Despina's library, unless LD_LIBRARY_PATH has another."""
    program = c_api / source.stem
    paths = [f"-I{c_api}/include", f"-L{c_api}/lib", f"-Wl,--enable-new-dtags,-rpath,{c_api}/lib"]
    checked(["cc", "-O1", "-Wall", "-Werror", source, *paths, "-ltritonserver", "-pthread", "-o", program])
    return program


def on_triton(folder: Path) -> tuple[Path, dict[str, str]]:
    """The baseline's folder of backends, and the variables that make a C program run on its library."""
    backends, library, variables = baseline.library()
    folder.mkdir()
    (folder / "libtritonserver.so").symlink_to(library)
    return backends, variables | {"LD_LIBRARY_PATH": f"{folder}:{variables['LD_LIBRARY_PATH']}"}


def compile_java(sources: Sequence[Path], c_api: Path) -> list[str]:
    """Build the library and these programs, and return the command that runs one, up to its class."""
    if not (shutil.which("javac") and JNA.exists()):
        install_from_debian("libjna-java", *([] if shutil.which("javac") else ["default-jdk-headless"]))
    folder = c_api / "java"
    checked(["make", "-C", HERE.parents[1], "java", f"JAVA_BUILD={folder}"])
    classes = f"{folder}/despina.jar:{JNA}"
    checked(["javac", "-encoding", "UTF-8", "-cp", classes, "-d", folder / "programs", *sources])
    # With its heap fixed and touched, a growth of the process is a leak and not the collector's choice.
    heap = ["-Xms32m", "-Xmx32m", "-XX:+AlwaysPreTouch", "-XX:+UseSerialGC"]
    return ["java", *heap, f"-Djna.library.path={c_api}/lib", "-cp", f"{classes}:{folder}/programs"]


class Run(NamedTuple):
    requests: float
    seconds: float
    resident_bytes: float


@contextlib.contextmanager
def loader(command: Command, variables: Mapping[str, str] = {}) -> Iterator[Callable[[int, float], Run]]:
    """Start load.c or one of its twins. The result makes a run of at most so many requests and seconds."""
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )

        def failure() -> BenchmarkError:
            log.seek(0)
            return BenchmarkError(f"{command[0]} ended with {process.wait()}:\n{log.read()}")

        def run(requests: int, seconds: float) -> Run:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(requests, seconds, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise failure()
            return Run(*map(float, line.split()))

        try:
            yield run
            process.communicate(timeout=120)
            if process.returncode:
                raise failure()
        finally:
            process.kill()
            process.wait()
