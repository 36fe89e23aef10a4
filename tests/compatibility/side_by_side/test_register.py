"""The register and the manual name the same differences, and the harness fails on any other. No server is needed."""

import ast
import re
from pathlib import Path

import pytest
from compatibility.side_by_side.harness import Differs, compare, documented
from tritonclient.grpc import service_pb2

HERE = Path(__file__).parent
REGISTER = ast.parse((HERE / "differences.py").read_text(encoding="utf-8"))
TESTS = "".join(path.read_text(encoding="utf-8") for path in HERE.glob("test_*.py") if path.name != "test_register.py")

COMPARED = ("Errors", "Refused here", "Accepted here", "Answers", "Headers", "Metadata and counters")
"""The headings of docs/triton.md whose every row is shown against a running Triton."""


def test_every_compared_row_is_in_the_register():
    texts = {node.value for node in ast.walk(REGISTER) if isinstance(node, ast.Constant)}
    rows = {name: row for name, row in documented().items() if row.heading in COMPARED}
    assert {row.heading for row in rows.values()} == set(COMPARED)
    assert rows.keys() - texts == set()


def test_every_entry_of_the_register_is_used():
    names = [node.name if isinstance(node, ast.FunctionDef) else node.targets[0].id for node in _definitions()]
    inner = [node.id for node in ast.walk(REGISTER) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    assert set(names) - set(inner) - set(re.findall(r"known\.(\w+)", TESTS)) == {"HEADERS"}


def _definitions():
    return [node for node in REGISTER.body if isinstance(node, (ast.FunctionDef, ast.Assign))]


def test_every_grpc_method_is_compared():
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    # These two have helpers of their own, `infer_call` and `Stream`.
    assert {name for name in methods if f'"{name}"' not in TESTS} <= {"ModelInfer", "ModelStreamInfer"}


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
