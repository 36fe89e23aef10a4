"""Matches columns to a model's features by name, and turns categories into their codes."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from despina.backend import Feature
from despina.plugins.errors import InvalidArgument, quote, suggest
from despina_predict.model import Slot
from despina_predict.numbers import is_missing, is_number, read_number


def fold(name: str) -> str:
    """LightGBM writes a space in a name as an underscore, and numpy starts a header with `# `."""
    return _as_seen(name.removeprefix("# ").replace("_", " ")).casefold()


def _as_seen(text: str) -> str:
    """The same for texts that differ only in their spaces, or in how their accents are stored."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def some(names: Iterable[object]) -> str:
    listed = list(names)
    return ", ".join(quote(name, 30) for name in listed[:12]) + (", ..." if len(listed) > 12 else "")


def find_names(wanted: Sequence[str], titles: Sequence[str], kind: str) -> list[int | None]:
    """The place of each name among the titles of columns or keys. An exact match comes before a folded one."""
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    claimed = set(wanted)
    for index, title in enumerate(titles):
        exact.setdefault(title, []).append(index)
        if title not in claimed:
            folded.setdefault(fold(title), []).append(index)
    places: list[int | None] = []
    for name in wanted:
        matches = exact.get(name) or folded.get(fold(name), [])
        if len(matches) > 1:
            raise InvalidArgument(f"{len(matches)} {kind}s are named {quote(name)}")
        places.append(matches[0] if matches else None)
    return places


def match_features(slot: Slot, titles: Sequence[str], kind: str) -> list[int]:
    """The place of each of the input's features among the titles. Other titles are passed over."""
    names = slot.feature_names
    places = find_names(names, titles, kind)
    if missing := [name for name, place in zip(names, places, strict=True) if place is None]:
        others = [title for index, title in enumerate(titles) if index not in places]
        hint = suggest(missing[0], others) or f"; it has {some(titles)}"
        raise InvalidArgument(f"it has no {kind} for the model's features {some(missing)}{hint}")
    return [place for place in places if place is not None]


def category_code(value: object, feature: Feature, mark: str = ".") -> float:
    """What the tensor holds for a category, which is given as text or as a JSON value."""
    categories: Sequence[Any] = feature.categories
    if isinstance(value, str) and value not in categories:
        alike = [each for each in categories if isinstance(each, str) and _as_seen(each) == _as_seen(value)]
        value = alike[0] if len(alike) == 1 else value
        if value not in categories and (is_missing(value) or (is_number(value) and not isinstance(categories[0], str))):
            value = read_number(value, mark)
    if value in categories:
        return categories.index(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return math.nan
    hint = suggest(value, map(str, categories)) if isinstance(value, str) else ""
    raise InvalidArgument(
        f"{quote(value)} is not a category of feature {quote(feature.name)}{hint or f'; it has {some(categories)}'}"
    )


def with_codes(values: Any, slot: Slot) -> Any:
    """A row or a list of rows, with codes in place of categories. Anything of another shape comes back as it is."""
    if not isinstance(values, list) or not any(feature.categories for feature in slot.features):
        return values
    if values and all(isinstance(row, list) for row in values):
        return [with_codes(row, slot) for row in values]
    if len(values) != len(slot.features):
        raise InvalidArgument(f"input {slot} takes {len(slot.features)} values a row, not {len(values)}")
    pairs = zip(values, slot.features, strict=True)
    return [category_code(value, feature) if feature.categories else value for value, feature in pairs]
