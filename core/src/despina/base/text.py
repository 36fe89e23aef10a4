"""Reads the text files that users write."""

import codecs
import contextlib
import os
import re
import stat
from pathlib import Path

from despina.base.errors import InvalidArgument, suggest

MIB = 1 << 20
LFS_POINTER = "version https://git-lfs"
"""How the stand-in that Git leaves for a large file begins."""

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# What `surrogateescape` makes of a byte that it cannot decode.
_UNDECODED = re.compile("[\udc80-\udcff]")
_COMMENT = re.compile(r"""("[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'|["'].*)|#.*""")


class EncodingError(InvalidArgument):
    """A file is in another encoding than the one that it was read in."""


def is_lfs_pointer(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(LFS_POINTER)) == LFS_POINTER.encode()
    return False


def read_text(path: Path, *, limit: int = 64 * MIB, encoding: str = "UTF-8", comments: bool = False) -> str:
    """A file's text, with no byte-order mark and with `\\n` line ends. A mark for UTF-16 overrides `encoding`.

    With `comments`, bytes after a `#` need not decode. They come back as the lone surrogates of `surrogateescape`.
    """
    try:
        # Opening a pipe would block for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidArgument(f"{path} is not a regular file")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {_reason(path, error)}") from None
    if len(data) > limit:
        raise InvalidArgument(f"{path} is larger than the limit of {limit // MIB} MiB")
    encoding = "UTF-16" if data.startswith(_UTF16_MARKS) else encoding
    try:
        text = data.decode(encoding, "surrogateescape")
    except UnicodeError:
        raise InvalidArgument(f"{path} is not text: it is damaged {encoding}") from None
    if "\0" in text:
        raise EncodingError(f"{path} is not text: it holds NUL bytes; if it is text, save it as UTF-8")
    # Joining two files leaves a mark in the middle.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if _UNDECODED.search(text):
        meant = _COMMENT.sub(r"\1", text) if comments else text
        if fault := _UNDECODED.search(meant):
            line = meant.count("\n", 0, fault.start()) + 1
            raise EncodingError(f"{path}:{line}: this line is not {encoding}; save the file as UTF-8")
    return text


def without_surrogates(text: str) -> str:
    """Text that was read with `comments`, made fit to print. Each byte that did not decode becomes a `?`."""
    return _UNDECODED.sub("?", text)


def _reason(path: Path, error: OSError) -> str:
    if os.path.islink(path) and not os.path.exists(path):
        return "it is a broken link"
    with contextlib.suppress(OSError):
        if isinstance(error, FileNotFoundError):
            # Windows and macOS find a file whose name differs in case or in how its accents are written.
            return f"{error.strerror}{suggest(path.name, os.listdir(path.parent))}"
    return str(error.strerror)
