"""Finds the models in a Python file by reading it. This runs in the server's process, where no user's code may run."""

import ast
import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from despina.backend import InvalidArgument
from despina.plugins import FileContents

_PACKAGES = ("despina", "despina_function")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PYTHON_MODEL = re.compile(rb"^class +TritonPythonModel\b", re.MULTILINE)
# Tells whose file it is when it does not parse.
_DECORATOR = re.compile(rb"@\s*(\w+\.)?model\b")
_FILE_NAME = re.compile(r"(?!.*\.\.)[\w-][\w./ -]{0,200}\.\w{1,12}")


class _Outline(NamedTuple):
    models: tuple[str, ...] = ()
    imports: tuple[tuple[int, str], ...] = ()
    """Each dotted name that may be a module, after the number of dots before it."""
    file_names: tuple[str, ...] = ()
    """The strings that look like a relative path."""
    fault: str = ""
    """As `LINE: message`."""


def find_models(file: Path) -> FileContents | None:
    """The decorated functions and classes of a file, or None if it has none."""
    if file.suffix.lower() != ".py":
        return None
    source = _read(file)
    if b"despina" not in source.replace(b"\0", b"") or _PYTHON_MODEL.search(source):
        return None
    if b"\0" in source:
        raise InvalidArgument(f"{file} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    outline = _outline(source)
    if outline.fault and _DECORATOR.search(source):
        raise InvalidArgument(f"{file}:{outline.fault}")
    if not outline.models:
        return None
    folder = file.parent
    outlines, pending = {file: outline}, [file]
    for importer in pending:
        for module in _modules_beside(importer, outlines[importer], folder):
            if module not in outlines:
                outlines[module] = _outline(_read(module))
                pending.append(module)
    names = {name for each in outlines.values() for name in each.file_names}
    return FileContents(
        outline.models,
        modules=tuple(sorted(str(module.relative_to(folder)) for module in pending[1:])),
        data=tuple(sorted(name for name in names if os.path.isfile(folder / name) and folder / name not in outlines)),
    )


def _read(file: Path) -> bytes:
    """Nothing if it cannot be read, which the load then reports."""
    with contextlib.suppress(OSError):
        if file.is_file():
            return file.read_bytes()
    return b""


def _modules_beside(importer: Path, outline: _Outline, folder: Path) -> Iterator[Path]:
    for dots, name in outline.imports:
        if dots > len(importer.relative_to(folder).parts):
            continue
        path = importer.parents[dots - 1] if dots else folder
        for part in name.split("."):
            path /= part
            yield from filter(os.path.isfile, (path.with_name(f"{part}.py"), path / "__init__.py"))


@functools.lru_cache(256)  # `--reload` looks several times a second.
def _outline(source: bytes) -> _Outline:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
        models = _models(tree)
    except SyntaxError as error:
        return _Outline(fault=f"{error.lineno or 1}: {error.msg}")
    except (ValueError, RecursionError, MemoryError) as error:
        return _Outline(fault=f"1: {str(error) or 'it is nested too deeply'}")
    imports, file_names = [], []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            imports += [(node.level, prefix + alias.name) for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # As in "./table.json", or f"{HERE}/table.json".
            name = node.value.removeprefix("./").removeprefix("/")
            if _FILE_NAME.fullmatch(name):
                file_names.append(name)
    return _Outline(models, tuple(imports), tuple(file_names))


def _models(tree: ast.Module) -> tuple[str, ...]:
    spellings: set[str] = set()
    models: list[str] = []
    for node in _top_level(tree):
        if isinstance(node, ast.Import):
            spellings |= {f"{a.asname or a.name.partition('.')[0]}.model" for a in node.names if _is_ours(a)}
        elif isinstance(node, ast.ImportFrom) and node.module in _PACKAGES:
            spellings |= {alias.asname or "model" for alias in node.names if alias.name in ("model", "*")}
        elif isinstance(node, _DEFINITIONS):
            for decorator in node.decorator_list:
                if ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator) in spellings:
                    name = _given_name(decorator) or node.name
                    if node not in tree.body:
                        raise _fault(decorator, f"model '{name}' must be defined at the top level, outside any block")
                    if name in models:
                        raise _fault(decorator, f"two models are named '{name}'")
                    models.append(name)
    return tuple(models)


def _is_ours(alias: ast.alias) -> bool:
    # `import despina.backend` binds the name `despina` too.
    return (alias.name if alias.asname else alias.name.partition(".")[0]) in _PACKAGES


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """The statements that run on import, those inside an `if`, a `try` or a `with` included."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*_DEFINITIONS, ast.expr)):
            yield from _top_level(child)


def _given_name(decorator: ast.expr) -> str:
    for keyword in getattr(decorator, "keywords", ()):
        if keyword.arg == "name":
            name = keyword.value.value if isinstance(keyword.value, ast.Constant) else None
            if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,60}", name):
                raise _fault(decorator, "name= must be a string literal of letters, digits, '_', '-' and '.'")
            return name
    return ""


def _fault(node: ast.expr, message: str) -> SyntaxError:
    return SyntaxError(message, (None, node.lineno, None, None))
