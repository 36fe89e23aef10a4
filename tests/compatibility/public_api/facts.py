"""The public API as facts, each a name with its details, and what a difference between two sets of them means."""

import ast
from typing import NamedTuple

HEADER = """\
# Despina's public API, written by `make api`. Each line is a promise: see docs/reference/api.md.
# A new line is an addition. A line that goes or changes is a break, but for a new optional argument.
"""
_SEPARATOR = " :: "


def write(facts):
    lines, group = [HEADER], None
    for name in sorted(facts):
        lines += ["\n"] * (name.split()[0] != group)
        group = name.split()[0]
        lines.append(_line(name, facts) + "\n")
    return "".join(lines)


def read(text):
    return dict(line.partition(_SEPARATOR)[::2] for line in text.splitlines() if line and not line.startswith("#"))


def _line(name, facts):
    return name + (facts[name] and _SEPARATOR + facts[name])


class Changes(NamedTuple):
    breaks: list[str]
    additions: list[str]

    def __str__(self):
        titles = (
            "BREAKS, which stop what users have written. Keep the old form working:",
            "ADDITIONS, which are permanent once released. Document them and run `make api`, or make them private:",
        )
        return "\n\n".join("\n  ".join([title, *lines]) for title, lines in zip(titles, self, strict=True) if lines)


def compare(old, new):
    changes = Changes([], [])
    for name in sorted(old.keys() | new.keys()):
        if name not in new:
            changes.breaks.append(f"gone: {_line(name, old)}")
        elif name not in old:
            changes.additions.append(f"new: {_line(name, new)}")
        elif old[name] != new[name]:
            side = changes.additions if _extends(old[name], new[name]) else changes.breaks
            side.append(f"changed: {name}\n      from {old[name] or 'nothing'}\n      to   {new[name] or 'nothing'}")
    return changes


def _extends(old, new):
    """Whether both are signatures, and every call that fitted the old one means the same to the new one."""
    if old.startswith("async ") and new.startswith("async "):
        old, new = old.removeprefix("async "), new.removeprefix("async ")
    if not (old.startswith("(") and new.startswith("(")):
        return False
    before, after = _arguments(old), _arguments(new)
    for name, (place, default) in before.items():
        if name not in after or place not in (None, after[name][0]) or default not in (None, after[name][1]):
            return False
    return all(after[name][1] is not None for name in after.keys() - before.keys())


def _arguments(signature):
    """Each one's position, or None if it is only a keyword, and its default, or None if it is required."""
    node = ast.parse(f"def function{signature}: ...").body[0].args
    positional = [*node.posonlyargs, *node.args]
    defaults = [None] * (len(positional) - len(node.defaults)) + node.defaults
    found = {}
    for place, (argument, default) in enumerate(zip(positional, defaults, strict=True)):
        found[place if argument in node.posonlyargs else argument.arg] = (place, default and ast.unparse(default))
    for argument, default in zip(node.kwonlyargs, node.kw_defaults, strict=True):
        found[argument.arg] = (None, default and ast.unparse(default))
    if node.vararg:
        found["*"] = (len(positional), "")
    if node.kwarg:
        found["**"] = (None, "")
    return found
