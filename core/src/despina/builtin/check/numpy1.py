"""Finds the lines of a Python model that work on numpy 1 and fail on the installed numpy, without running it."""

import ast
import functools
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from despina.plugins.inspection import REMOVED_FROM_NUMPY
from despina.plugins.tensors import model_shape

_SHOWN = 3


def numpy_warning(scripts: Mapping[Path, ast.Module], config: Mapping[str, Any]) -> str:
    """One warning for all such lines of a model, or nothing."""
    batched = config["max_batch_size"] > 0
    ranks = {entry["name"]: len(model_shape(entry, batched)) for entry in config["input"]}
    found = sorted({(file, *use) for file, tree in scripts.items() for use in _uses(tree, ranks)})
    if not found:
        return ""
    (file, line, what), *others = found
    places = [f"{path.name}:{number}" for path, number, _ in others[:_SHOWN]]
    if len(others) > _SHOWN:
        places.append("more")
    also = f" (see also {', '.join(places)})" if others else ""
    return (
        f"{file}:{line}: {what} works on numpy 1, which Triton has, and fails on numpy {np.__version__}{also}; "
        "start the server with --numpy=1, or change the code"
    )


def _uses(tree: ast.Module, ranks: Mapping[str, int]) -> Iterator[tuple[int, str]]:
    imports = (alias for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names)
    aliases = {alias.asname or alias.name for alias in imports if alias.name == "numpy"}
    for node in _unguarded(tree):
        match node:
            case ast.Attribute(value=ast.Name(id=module), attr=name, ctx=ast.Load()) if module in aliases:
                if _is_gone(name):
                    yield node.lineno, f"{module}.{name}"
            case ast.ImportFrom(module="numpy"):
                yield from ((node.lineno, f"numpy.{alias.name}") for alias in node.names if _is_gone(alias.name))
            case ast.Call(func=ast.Attribute(attr="tostring" | "ptp" as method), args=[]):
                if not hasattr(np.zeros(1), method):
                    yield node.lineno, f"an array's {method}()"
            case ast.FunctionDef() | ast.AsyncFunctionDef() if not _converts_arrays():
                yield from _conversions(node, ranks)


def _is_gone(name: str) -> bool:
    return name in REMOVED_FROM_NUMPY and name not in dir(np)


def _unguarded(node: ast.AST) -> Iterator[ast.AST]:
    """Every node but those that ask which numpy they have, or that are ready for a name to be missing."""
    guarded = False
    if isinstance(node, (ast.If, ast.IfExp)):
        guarded = any(sign in ast.unparse(node.test) for sign in ("hasattr(", "__version__"))
    elif isinstance(node, ast.Try):
        caught = " ".join(ast.unparse(handler.type) for handler in node.handlers if handler.type)
        guarded = "AttributeError" in caught or "ImportError" in caught
    if not guarded:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _unguarded(child)


@functools.cache
def _converts_arrays() -> bool:
    """Whether `int(array)` takes an array that has one element and any number of dimensions."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(int(np.ones(1)))
    except TypeError:
        return False


def _conversions(function: ast.AST, ranks: Mapping[str, int]) -> Iterator[tuple[int, str]]:
    """Each `int(...)` or `float(...)` of an input that, going by the config, still has a dimension."""
    stores = [node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    values = {}
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]) if stores.count(name) == 1:
                values[name] = node.value
    for node in _unguarded(function):
        match node:
            case ast.Call(func=ast.Name(id="int" | "float" as kind), args=[value]) if _rank(value, values, ranks) > 0:
                yield node.lineno, f"{kind}() of an array"


def _rank(node: ast.expr, values: Mapping[str, ast.expr], ranks: Mapping[str, int]) -> int:
    """How many dimensions an expression has, if it is an input or a row of one. Otherwise 0 or less."""
    match node:
        case ast.Name(id=name) if name in values:
            return _rank(values[name], {key: value for key, value in values.items() if key != name}, ranks)
        case ast.Call(func=ast.Attribute(attr="get_input_tensor_by_name"), args=[_, ast.Constant(value=str(name))]):
            return ranks.get(name, 0)
        case ast.Call(func=ast.Attribute(attr="as_numpy" | "astype" | "copy", value=array)):
            return _rank(array, values, ranks)
        case ast.Subscript(value=array, slice=ast.Constant(value=int())):
            return _rank(array, values, ranks) - 1
    return 0
