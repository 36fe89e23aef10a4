"""The feature names and the pandas categories in a LightGBM file."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from despina_fil.source import Traits


def read_traits(text: str) -> Traits:
    names = _line(text, "feature_names=").split(" ")
    if names == [f"Column_{column}" for column in range(len(names))]:
        names = []
    # One list for each column of the DataFrame that had the type `category`. The file does not say which they were.
    lists = json.loads(_line(text, "pandas_categorical:") or "null") or []
    seen = _line(text, "feature_infos=").split()
    columns = [int(column) for column in re.findall(r"\d+", _line(text, "[categorical_feature: "))]
    if len(columns) != len(lists) or not all(column < len(seen) for column in columns):
        columns = [column for column, values in enumerate(seen) if values != "none" and not values.startswith("[")]
    columns.sort()
    if len(columns) == len(lists) and all(map(_may_hold, (seen[column] for column in columns), lists)):
        return Traits(names, dict(zip(columns, lists, strict=True)))

    # Ordered categories are split as numbers. A list's column is certain if its earliest place is also its latest.
    earliest = _place(lists, range(len(seen)), seen)
    latest = _place(lists[::-1], reversed(range(len(seen))), seen)[::-1]
    categories = {
        first: values
        for first, last, values in zip(earliest, latest, lists, strict=True)
        if first is not None and first == last
    }
    warnings = []
    if len(categories) < len(lists):
        warnings.append(
            f"the file does not show which features {len(lists) - len(categories)} of its lists of pandas categories "
            "belong to, so those are not in the metadata; send their codes, also to `despina infer`"
        )
    return Traits(names, categories, warnings=warnings)


def _line(text: str, start: str) -> str:
    return text.partition(f"\n{start}")[2].partition("\n")[0]


def _may_hold(seen: str, categories: Sequence[Any]) -> bool:
    """Whether the values seen in training can be codes. They are `[least:most]`, a list with -1 for NaN, or `none`."""
    if seen == "none":
        return True
    least = 0 if seen.startswith("[") else -1
    values = map(float, seen.strip("[]").split(":"))
    return all(value.is_integer() and least <= value < len(categories) for value in values)


def _place(lists: Sequence[Sequence[Any]], columns: Iterable[int], seen: Sequence[str]) -> list[int | None]:
    """Give each list the next column that may hold its codes."""
    remaining = iter(columns)
    return [next((column for column in remaining if _may_hold(seen[column], values)), None) for values in lists]
