"""Checks that a test which is named as evidence exists, asserts something, and sets what it is evidence for."""

import ast
import functools
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def check(test, *patterns):
    """`test` is `path::name`. Each pattern must occur in it, or in the fixtures, tables and helpers that it uses."""
    path, name = test.split("::")
    definitions = _visible(ROOT / path)
    assert name.startswith("test_") and name in definitions, f"there is no {test}"
    own = definitions[name]
    assert re.search(r"\bassert|pytest\.raises", own), f"{test} asserts nothing"
    assert not re.search(r"^@pytest\.mark\.(gpu|skip|xfail)", own, re.MULTILINE), f"{test} does not always run"
    reached, waiting = {name}, [name]
    while waiting:
        words = set(re.findall(r"\w+", definitions[waiting.pop()]))
        # tests/integration/scheduling looks its servers' fixtures up by name, after an underscore.
        found = ((words | {f"_{word}" for word in words}) & definitions.keys()) - reached
        reached |= found
        waiting += found
    source = "\n".join(definitions[each] for each in reached).replace("\\n", " ")
    for pattern in patterns:
        assert re.search(pattern, source), f"{test} never sets {pattern}"


def table(text):
    """Reads lines of `path::test`, each followed by indented names. Gives each name its test."""
    tests = {}
    for test, names in re.findall(r"^(\S+::\S+)\n((?: +.*\n)+)", text, re.MULTILINE):
        for name in names.split():
            assert tests.setdefault(name, test) == test, f"{name} is listed twice"
    return tests


def _visible(path):
    conftest = path.with_name("conftest.py")
    return (_definitions(conftest) if conftest.exists() else {}) | _definitions(path)


@functools.cache
def _definitions(path):
    """The source of each name that a module defines or takes from tests/support, without comments."""
    found = {}
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("support."):
            stem = ROOT / "tests" / node.module.replace(".", "/")
            for module in filter(Path.exists, (stem.with_suffix(".py"), stem / "__init__.py")):
                found |= {each.name: _definitions(module).get(each.name, "") for each in node.names}
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            found[node.name] = ast.unparse(node)
        elif isinstance(node, (ast.Assign, ast.AugAssign)):
            for target in getattr(node, "targets", None) or [node.target]:
                for name in re.findall(r"\w+", ast.unparse(target)):
                    found[name] = f"{found.get(name, '')}\n{ast.unparse(node.value)}"
    return found
