"""Where each field sits in a config's text, which protobuf's parser does not keep. Used only to report faults."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_COMMENT = r"\#[^\n]*"
_STRING = r""" "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' """
# The placeholders of template languages. None of them is valid protobuf text.
PLACEHOLDER = r"\$\{[^}\n]{0,80}\} | \{\{[^}\n]{0,80}\}\} | \{%[^\n]{0,200}?%\} | \$\w+ | \{\w+\} | <\w+> | %[sd]\b"
_TOKEN = re.compile(
    rf"""(?P<skip>\s+|{_COMMENT}) | (?P<string>{_STRING}) | (?P<placeholder>{PLACEHOLDER}) | (?P<word>[\w.+-]+)
    | (?P<mark>[][{{}}<>:,;]) | (?P<stray>["'][^\n]*|//|/\*|.)""",
    re.VERBOSE,
)
_TRAILING_COMMA = re.compile(rf"""({_COMMENT} | {_STRING} | ["'][^\n]*) | ,(?=(?:\s|{_COMMENT}\n)*\])""", re.VERBOSE)
_CLOSERS = {"{": "}", "<": ">"}
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Token:
    kind: str
    text: str
    line: int


@dataclass
class Node:
    """One value of a field: a list gives a node for each item. A block has `children`, and a scalar has `value`."""

    name: str
    line: int
    value: Token | None = None
    children: list["Node"] | None = None
    listed: bool = False
    """Whether it was written inside a list's brackets."""

    def named(self, name: str) -> list["Node"]:
        return [child for child in self.children or () if child.name == name]


@dataclass
class SyntaxFault(Exception):
    """The text cannot be parsed from `token` on."""

    token: Token
    expected: str


@dataclass
class Outline:
    """A config's text as a tree, as far as it could be parsed. `stop` says why it could not be parsed further."""

    root: Node = field(default_factory=lambda: Node("", 0, children=[]))
    stop: SyntaxFault | None = None

    def line_of(self, path: str) -> int:
        """The line of a field such as `input[0].dims`, else of the nearest block around it, else 0."""
        node = self.root
        while step := re.match(r"\.?(\w+)", path):
            path = path[step.end() :]
            nodes = node.named(step[1])
            if path.startswith("["):
                items = _by_subscript(nodes)
                subscript = max((text for text in items if path.startswith(text)), key=len, default="")
                path = path[len(subscript) :]
                nodes = [items[subscript]] if subscript else []
            if not nodes:
                break
            node = nodes[0]
            if path and node.named("key") and node.named("value"):
                node = node.named("value")[0]
        return node.line


def _by_subscript(nodes: list[Node]) -> dict[str, Node]:
    keys = {key.value.text: node for node in nodes for key in node.named("key") if key.value}
    if keys:
        return {"[" + key.strip("\"'") + "]": node for key, node in keys.items()}
    return {f"[{index}]": node for index, node in enumerate(nodes)}


def drop_trailing_commas(text: str) -> str:
    return _TRAILING_COMMA.sub(lambda match: match[1] or " ", text)


def tokens(text: str) -> Iterator[Token]:
    line = 1
    for match in _TOKEN.finditer(text):
        if match.lastgroup != "skip":
            yield Token(match.lastgroup or "", match[0], line)
        line += match[0].count("\n")
    yield Token("end", "", text.rstrip().count("\n") + 1)


def outline(text: str) -> Outline:
    """Read as far as the text makes sense."""
    result = Outline()
    try:
        _Parser(text).block(result.root, "", 0)
    except SyntaxFault as stop:
        result.stop = stop
    return result


class _Parser:
    """Fills in a tree of nodes by recursive descent, with one token of look-ahead."""

    def __init__(self, text: str) -> None:
        self._tokens = tokens(text)
        self._next = next(self._tokens)

    def _take(self) -> Token:
        token = self._next
        self._next = next(self._tokens, token)
        return token

    def _skip(self, *marks: str) -> bool:
        """Take the next token if it is one of these."""
        if self._next.text not in marks:
            return False
        self._take()
        return True

    def block(self, node: Node, closer: str, depth: int) -> None:
        while not self._skip(closer):
            if self._next.kind != "word":
                closing = f" or the '{closer}' that closes '{node.name}' of line {node.line}" if closer else ""
                raise SyntaxFault(self._next, f"a field name{closing}")
            self._field(node, self._take(), depth)
            self._skip(",", ";")

    def _field(self, parent: Node, name: Token, depth: int) -> None:
        if not self._skip(":") and self._next.text not in ("[", *_CLOSERS):
            raise SyntaxFault(self._next, f"':' or '{{' after '{name.text}'")
        if not self._skip("["):
            self._value(parent, Node(name.text, name.line), depth)
            return
        more = self._next.text != "]"
        while more:
            self._value(parent, Node(name.text, self._next.line, listed=True), depth)
            more = self._skip(",")
        if not self._skip("]"):
            raise SyntaxFault(self._next, f"',' or the ']' that closes '{name.text}' of line {name.line}")

    def _value(self, parent: Node, node: Node, depth: int) -> None:
        assert parent.children is not None
        parent.children.append(node)
        token = self._take()
        if token.text in _CLOSERS and depth < _MAX_DEPTH:
            node.children = []
            self.block(node, _CLOSERS[token.text], depth + 1)
        elif token.kind == "word" and self._next.text in (":", "[", "{"):
            # That word is the next field's name.
            raise SyntaxFault(Token("word", token.text, node.line), f"a value for '{node.name}'")
        elif token.kind in ("word", "string"):
            node.value = token
            while token.kind == self._next.kind == "string":
                self._take()
        else:
            raise SyntaxFault(token, f"a value for '{node.name}'")
