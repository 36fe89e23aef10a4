"""Numbers as spreadsheets write them: with either decimal mark, and perhaps with separators of thousands."""

import math
import re
from collections.abc import Iterable

from despina.plugins.errors import InvalidArgument, quote

_WORDS = {"true": True, "false": False}
_SPECIAL = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
# As pandas, R, spreadsheets and databases write a missing value.
_MISSING = re.compile(r"|#?n/?a|#n/a n/a|<na>|null|none|\\N|-?1\.#(ind|qnan)", re.IGNORECASE)
_SPACES = " \u00a0\u202f\u2009'\u2019"
_PLAIN = re.compile(r"-?\d{1,30}\.\d{1,30}([eE][+-]?\d\d?)?", re.ASCII)
_OTHER = {".": ",", ",": "."}
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}(?:[{_OTHER[mark]}{_SPACES}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark in ".,"
}


def _tidy(cell: str) -> str:
    return cell.strip().replace("\u2212", "-")


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell.strip()) is not None


def is_number(cell: str) -> bool:
    cell = _tidy(cell)
    return cell.lower() in _WORDS or any(form.fullmatch(cell) for form in (*_FORMS.values(), _SPECIAL))


def decimal_mark(cells: Iterable[tuple[int, str]], delimiter: str) -> str:
    """The mark that these numbered cells use. 1,234 alone does not tell."""
    doubtful, seen = None, dict[str, tuple[int, str]]()
    for line, cell in cells:
        if "." in seen and _PLAIN.fullmatch(cell):
            continue
        if "." in cell or "," in cell:
            marks = [mark for mark, form in _FORMS.items() if form.fullmatch(_tidy(cell))]
            if len(marks) == 1:
                seen.setdefault(marks[0], (line, cell))
            elif marks and ("," in cell or delimiter == ";"):
                doubtful = doubtful or (line, cell)
    if len(seen) > 1:
        (first, a), (second, b) = sorted(seen.values())
        raise InvalidArgument(f"line {first} has {quote(a)} but line {second} has {quote(b)}; use one decimal mark")
    if doubtful and not seen:
        raise InvalidArgument(
            f"line {doubtful[0]}: {quote(doubtful[1])} could be a fraction or thousands; "
            "name the decimal mark with --decimal=. or --decimal=,"
        )
    return next(iter(seen), ".")


def read_number(cell: str, mark: str = ".") -> bool | int | float:
    if mark == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    text = _tidy(cell)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _SPECIAL.fullmatch(text):
        return float(text)
    if is_missing(text):
        return math.nan
    if len(text) > 400 or not _FORMS[mark].fullmatch(text):
        hint = f" with the decimal mark '{mark}'" if is_number(text) else ""
        if re.search(r"\d", text) and re.search(r"[%$€£¥()]", text):
            hint = "; format the cells as plain numbers"
        raise InvalidArgument(f"{quote(cell)} is not a number{hint}")
    digits = re.sub(f"[{_OTHER[mark]}{_SPACES}]", "", text).replace(",", ".")
    if digits.lstrip("+-").isdecimal():
        return int(digits)
    if abs(value := float(digits)) == float("inf"):
        raise InvalidArgument(f"{quote(cell)} is too large a number")
    return value
