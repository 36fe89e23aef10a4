"""Says where a forest may run. No value can crash a walk of its trees or make it long, so only its load counts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from despina_fil import FILENAMES

# Parsing holds the GIL.
_MOST_BYTES = 4 << 20
# XGBoost's JSON and UBJSON, and LightGBM's text. A pickle runs any code, and binary readers trust the sizes they find.
_CHECKED_FORMATS = re.compile(rb"(\xef\xbb\xbf)?\s*(\{|tree\s)")


def hosting(file: Path, config: Mapping[str, Any]) -> str:
    """The backend's answer to where a model may run."""
    # `model_type` may choose another of the usual files.
    usual = (file.with_name(name) for names in FILENAMES.values() for name in names)
    return "thread" if all(map(_loads_safely, {file, *filter(Path.exists, usual)})) else "shared"


def _loads_safely(file: Path) -> bool:
    if not file.is_file() or file.stat().st_size > _MOST_BYTES:
        return False
    with file.open("rb") as stream:
        return _CHECKED_FORMATS.match(stream.read(64)) is not None
