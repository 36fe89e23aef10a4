"""Loads a model by running `despina check` on it, and reads the report."""

import contextlib
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.backend import Names
from despina.plugins.commands import run_command
from despina.plugins.engine import from_properties


@dataclass
class Checked:
    """What `add` reads of one model in the report of `despina check --json`."""

    backend: str
    faults: list[str]
    config: dict[str, Any] | None
    """Completed, if the model loaded."""
    names: Names
    rows: str
    """Whether its rows are `independent`, `dependent` or `unknown`. Empty if that does not matter."""
    rows_reason: str


def check(folder: Path, server_flags: Sequence[str]) -> Checked:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        # With ./ before it, no relative path can be taken for a flag.
        run_command("check", [os.path.join(os.curdir, folder), "--json", *server_flags])
    # The flags may have it load other models too.
    model = next(each for each in json.loads(printed.getvalue())["models"] if each["name"] == folder.name)
    names = from_properties(model["names"])
    return Checked(model["backend"], model["faults"], model["config"], names, model["rows"], model["rows_reason"])
