"""Reads the file in which a pipeline's author says what it takes, where its fitted steps do not show that."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import pandas as pd

from despina.backend import InvalidArgument, read_text
from despina_sklearn.columns import Column, of_pandas_categories


def how_to_declare(file: Path) -> str:
    return f'save the training frame\'s types beside the model: X.dtypes.astype(str).to_json("{file.name}")'


def read_declared(file: Path) -> dict[str, Any] | int | str | None:
    """Types by column, the width of an array of numbers, "text" for a list of strings, or None if there is no file."""
    if not file.exists():
        return None
    try:
        declared = json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{file}:{error.lineno}: it is not JSON: {error.msg}") from None
    if declared == "text" or (type(declared) is int and declared > 0) or (isinstance(declared, dict) and declared):
        found: dict[str, Any] | int | str = declared
        return found
    raise InvalidArgument(f'{file} must hold an object of columns and their dtypes, a number of columns, or "text"')


def with_declared_type(shown: Column, declared: Any, hidden: bool) -> Column:
    """`shown` is what the pipeline itself shows, and `hidden` whether code of its own reads the column."""
    name = shown.name
    if shown.kind == "dropped":
        return shown
    if isinstance(declared, list) and declared:
        return of_pandas_categories(name, declared)
    if declared == "category" and hidden:
        raise InvalidArgument(f"list the categories of column '{name}', in the order of their codes")
    if declared in ("object", "category") or isinstance(shown.dtype, pd.CategoricalDtype):
        return shown
    try:
        dtype = pd.api.types.pandas_dtype(str(declared))
    except (TypeError, ImportError):
        raise InvalidArgument(f"column '{name}' has the type {declared!r}, which is no pandas dtype") from None
    nullable = isinstance(dtype, pd.api.extensions.ExtensionDtype)
    if pd.api.types.is_string_dtype(dtype):
        text = shown if shown.kind == "text" else Column(name, "text")
        return dataclasses.replace(text, dtype=dtype if nullable else None)
    if dtype.kind == "M":
        return Column(name, "datetime", dtype, known=shown.known)
    if dtype.kind == "b":
        return Column(name, "boolean", dtype, nullable)
    if dtype.kind in "iu" and not nullable:
        return Column(name, "integer", dtype, False, known=shown.known)
    if dtype.kind in "iuf":
        return Column(name, "number", dtype, known=shown.known)
    raise InvalidArgument(f"column '{name}' has the type {declared!r}, which cannot be served")
