"""Reads a model's Python files without running them."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from despina.builtin.check.numpy1 import numpy_warning
from despina.plugins.inspection import Inspection
from despina.plugins.settings import Options, for_model

_PROVIDED = ("triton_python_backend_utils", "despina")


@dataclass
class Scripts:
    trees: dict[Path, ast.Module] = field(default_factory=dict)
    """The model's script, and the modules beside it that it imports."""
    imports: set[str] = field(default_factory=set)
    """What they import from elsewhere. An import that may fail is left out."""
    numpy: str = ""
    """The major version of the numpy that a Python model gets, unless its own environment decides."""
    warnings: list[str] = field(default_factory=list)


def review_scripts(model: Inspection, options: Options) -> Scripts:
    files, config = [resolved.file for resolved in model.resolved], model.file.config
    scripts = _read_scripts(model.source.folder, files)
    folders = [model.source.folder, *(file.parent for file in files)]
    requirements = any((folder / "requirements.txt").exists() for folder in folders)
    if "EXECUTION_ENV_PATH" in config["parameters"] or (requirements and options.get("allow_requirements", False)):
        return scripts
    scripts.numpy = for_model(options.get("numpy", ()), model.source.name) or np.__version__.partition(".")[0]
    if scripts.numpy == "2" and (warning := numpy_warning(scripts.trees, config)):
        scripts.warnings.append(warning)
    return scripts


def _read_scripts(model_folder: Path, files: Sequence[Path]) -> Scripts:
    """`files` are the model files of its versions, of which only Python files count."""
    pending = [file for file in files if file.suffix == ".py"]
    roots, scripts = [model_folder, *(file.parent for file in pending)], Scripts()
    while pending:
        if (file := pending.pop()) in scripts.trees:
            continue
        try:
            tree = scripts.trees[file] = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
        for name, relative in _imported(tree):
            near = [root / name for root in ([file.parent] if relative else roots)]
            own = [each for path in near for each in (*path.rglob("*.py"), *path.parent.glob(f"{name}.py"))]
            pending += own
            if not (own or relative or name in sys.stdlib_module_names or name in _PROVIDED):
                scripts.imports.add(name)
    return scripts


def _imported(node: ast.AST) -> Iterator[tuple[str, bool]]:
    if isinstance(node, ast.Import):
        yield from ((alias.name.partition(".")[0], False) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        names = [node.module] if node.module else [alias.name for alias in node.names]
        yield from ((name.partition(".")[0], node.level > 0) for name in names if name != "*")
    elif not (isinstance(node, ast.Try) and any(map(_catches_missing, node.handlers))):
        for child in ast.iter_child_nodes(node):
            yield from _imported(child)


def _catches_missing(handler: ast.ExceptHandler) -> bool:
    return handler.type is not None and re.search("ImportError|ModuleNotFound", ast.unparse(handler.type)) is not None
