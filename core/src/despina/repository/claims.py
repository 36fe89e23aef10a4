"""A work folder for each running server, in a cache that several share."""

import contextlib
import fcntl
import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path


def first_free_folder(parent: Path, prefix: str = "") -> Path:
    """Make a numbered folder. Its path recurs from one start to the next, since compilers key their caches by path."""
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"{prefix}{number}").mkdir(0o700)
            break
    return folder


def claim_folder(parent: Path, salvage: Callable[[Path], None] | None = None) -> tuple[Path, int]:
    """A new folder, and a descriptor that locks it. The folders of killed servers are salvaged, then removed."""
    parent.mkdir(exist_ok=True)
    with (parent.parent / "lock").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for other in parent.iterdir():
            with contextlib.suppress(OSError), (other / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if salvage is not None:
                    salvage(other)
                shutil.rmtree(other)
        folder = first_free_folder(parent)
        claim = os.open(folder / "lock", os.O_CREAT | os.O_WRONLY, 0o600)
        fcntl.flock(claim, fcntl.LOCK_EX)
    return folder, claim
