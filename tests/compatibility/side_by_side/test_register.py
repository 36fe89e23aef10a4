"""The register and the manual name the same differences, and the harness fails on any other. No server is needed."""

import ast
from pathlib import Path

import pytest
from compatibility.side_by_side.harness import Differs, compare, documented

HERE = Path(__file__).parent
REGISTER = ast.parse((HERE / "differences.py").read_text(encoding="utf-8"))

COMPARED = ("Errors", "Refused here", "Accepted here", "Answers", "Headers", "Metadata and counters")
"""The headings of docs/from-triton/triton.md whose every row is shown against a running Triton."""


def test_every_compared_row_is_in_the_register():
    texts = {node.value for node in ast.walk(REGISTER) if isinstance(node, ast.Constant)}
    rows = {name: row for name, row in documented().items() if row.heading in COMPARED}
    assert {row.heading for row in rows.values()} == set(COMPARED)
    assert rows.keys() - texts == set()


MISTAKE = Differs("A client's mistake", {"status": 500}, {"status": 400})


@pytest.mark.parametrize(
    ("theirs", "ours", "differs", "complaint"),
    [
        ({"status": 500}, {"status": 400}, None, "does not list"),
        ({"status": 400}, {"status": 400}, MISTAKE, "no longer a difference"),
        ({"status": 503}, {"status": 400}, MISTAKE, "Triton does not answer"),
        ({"status": 500}, {"status": 404}, MISTAKE, "Despina does not answer"),
        ({"status": 500, "error": "a"}, {"status": 400, "error": "b"}, MISTAKE, "'error' differs too"),
    ],
)
def test_what_the_comparison_refuses(theirs, ours, differs, complaint):
    with pytest.raises(AssertionError, match=complaint):
        compare(theirs, ours, differs)


def test_a_difference_needs_its_row():
    with pytest.raises(AssertionError, match="has no row"):
        Differs("An unlisted difference", 1, 2)
