"""Where the library's C is, and how a built library tells whether it still matches this package."""

import hashlib
from pathlib import Path

INCLUDE = Path(__file__).with_name("include")
LIBRARY = Path(__file__).with_name("library")


def digest() -> str:
    files = sorted(LIBRARY.glob("*.[ch]"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
