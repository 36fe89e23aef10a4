"""Reads LightGBM's text format, and restores the rules for zeros that treelite's form leaves out."""

import re
import tempfile
from pathlib import Path

import numpy as np
import treelite

from despina.backend import Array
from despina_fil.lightgbm_names import read_traits
from despina_fil.source import Source

# LightGBM takes any value this small for zero, and puts thresholds on this very number.
_ZERO = np.float32(1e-35)

# The bits of a split's `decision_type`.
_CATEGORICAL = 0b0001
_MISSING = 0b1100
_MISSING_IS_ZERO = 0b0100
_MISSING_IS_NAN = 0b1000


def read_lightgbm(file: Path, content: str) -> Source:
    text = "\n".join(line.rstrip() for line in content.split("\n"))
    trees, end, _ = text.partition("\nend of trees")
    # Treelite would serve the trees that it found. Files from before version 2.1 end with their importances.
    if not end and "\nfeature importances:" not in text:
        raise ValueError("the file is cut short: it has no line 'end of trees'")
    for left, right in zip(_lists(trees, "left_child"), _lists(trees, "right_child"), strict=True):
        # Treelite never returns from a tree with a loop. Splits count up from 0, and leaves down from -1.
        if left and sorted(left + right) != [*range(-len(left) - 1, 0), *range(1, len(left))]:
            raise ValueError("the nodes of one of its trees do not form a tree")
    model = _parse(file, re.sub(r"(?<=\ndecision_type=).*", _zero_as_nan, text).encode())

    features, decisions = (
        np.array([item for items in _lists(trees, key) for item in items], np.int64)
        for key in ("split_feature", "decision_type")
    )
    categorical = decisions & _CATEGORICAL != 0
    zero_is_missing = ~categorical & (decisions & _MISSING == _MISSING_IS_ZERO)
    if len(mixed := np.intersect1d(features[zero_is_missing], features[~zero_is_missing])):
        raise ValueError(f"only some of its splits on feature {mixed[0]} treat zero as missing, which is not supported")
    zeros = np.zeros(model.num_feature, np.float32)
    zeros[features[zero_is_missing]] = np.nan
    # Categories are rounded towards zero, so -0.5 is category 0.
    limits = np.full(model.num_feature, _ZERO, np.float64)
    limits[features[categorical]] = np.nextafter(1, 0)

    def prepare(rows: Array) -> Array:
        return np.where(np.abs(rows) <= limits, zeros, rows)

    return Source(model, prepare, double=True, traits=read_traits(text))


def _zero_as_nan(line: re.Match[str]) -> str:
    """Treelite keeps a split's side for missing values only if they are NaNs, which `prepare` makes of such zeros."""
    decisions = map(int, line[0].split())
    return " ".join(str(d & ~_MISSING | _MISSING_IS_NAN if d & _MISSING == _MISSING_IS_ZERO else d) for d in decisions)


def _lists(text: str, key: str) -> list[list[int]]:
    return [list(map(int, line.split())) for line in re.findall(rf"\n{key}=(.*)", text)]


def _parse(file: Path, clean: bytes) -> treelite.Model:
    # Without LightGBM installed, treelite reads only files. An ordinary one needs no writable disk.
    if file.read_bytes() == clean:
        return treelite.frontend.load_lightgbm_model(file)
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(clean)
        copy.flush()
        return treelite.frontend.load_lightgbm_model(copy.name)
