"""`despina build-c-api`: compiles `libtritonserver.so` for the Python environment that it runs in."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from despina.plugins.errors import Error, Unavailable, Unsupported
from despina_embed.c_api import sources

_NAME = "libtritonserver.so"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "despina build-c-api",
        description=f"Write DIR/include and DIR/lib/{_NAME}, which runs Despina from this Python environment. "
        "Run it again after moving the environment or upgrading Despina. $CC names the compiler.",
    )
    parser.add_argument("folder", metavar="DIR", type=Path)
    folder: Path = parser.parse_args(arguments).folder.absolute()
    try:
        build(folder)
    except OSError as error:
        raise Unavailable(f"cannot write {error.filename or folder}: {error.strerror}") from None
    flags = [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-ltritonserver"]
    print(f"Wrote {folder}/lib/{_NAME}. Build a program with:\n  cc program.c {shlex.join(flags)}")
    return 0


def build(folder: Path) -> None:
    if sys.platform != "linux":
        raise Unsupported("the C API is built only on Linux")
    compiler, python_library, python_headers = _compiler(), _python_library(), _python_headers()
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    # It is moved into place whole, so a program that has the old one loaded is not disturbed.
    with tempfile.TemporaryDirectory(dir=folder / "lib", prefix=".building-") as scratch:
        known = {"PYTHON_EXECUTABLE": sys.executable, "PYTHON_LIBRARY": python_library}
        known["SOURCE_DIGEST"] = sources.digest()
        defines = [f"#define {name} {_c_string(value)}\n" for name, value in known.items()]
        Path(scratch, "environment.h").write_text("".join(defines))
        command = [
            *compiler,
            *("-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"),
            *(f"-I{each}" for each in (sources.INCLUDE, scratch, python_headers)),
            *map(str, sorted(sources.LIBRARY.glob("*.c"))),
            *(python_library, "-ldl", "-o", f"{scratch}/{_NAME}"),
            # Python's threads outlive a dlclose. An old-style run path comes before LD_LIBRARY_PATH, where another
            # Python's library of the same name may be.
            f"-Wl,-soname,{_NAME},-z,nodelete,--disable-new-dtags",
            *("-Xlinker", f"-rpath={os.path.dirname(python_library)}"),
        ]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        if result.returncode:
            print(result.stdout, file=sys.stderr, end="")
            raise Error(f"{compiler[0]} could not compile the library")
        os.replace(f"{scratch}/{_NAME}", folder / "lib" / _NAME)
    shutil.copytree(sources.INCLUDE, folder / "include", dirs_exist_ok=True)


def _compiler() -> list[str]:
    words = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(words[0]) is None:
        raise Unavailable(
            f"there is no C compiler '{words[0]}'; install one, as with `apt install gcc libc6-dev` or "
            "`dnf install gcc`, or name one in $CC"
        )
    return words


def _python_library() -> str:
    # conda's interpreter is linked statically, so its config names no shared library, though it has one.
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    path = os.path.join(sysconfig.get_config_var("LIBDIR"), name)
    if not os.path.exists(path):
        version = sysconfig.get_python_version()
        raise Unavailable(
            f"this Python has no shared library, {path}; install it, as with `apt install libpython{version}`, or use "
            "a Python that was configured with --enable-shared"
        )
    return path


def _python_headers() -> str:
    folder = sysconfig.get_path("include")
    if not os.path.exists(os.path.join(folder, "Python.h")):
        version = sysconfig.get_python_version()
        raise Unavailable(
            f"this Python has no headers in {folder}; install them, as with `apt install python{version}-dev` or "
            f"`dnf install python{version}-devel`"
        )
    return folder


def _c_string(path: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'
