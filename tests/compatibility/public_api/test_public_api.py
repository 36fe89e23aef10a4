"""What is released keeps working, and nothing becomes public by accident."""

import pytest
from compatibility.public_api import facts, snapshot


def test_the_public_api_is_the_recorded_one():
    changes = facts.compare(snapshot.recorded(), snapshot.current())
    if any(changes):
        pytest.fail(f"The public API differs from {snapshot.FILE.name}.\n\n{changes}", pytrace=False)


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("(a)", "(a, b=1)", False),
        ("(a)", "(a, *, b=None)", False),
        ("(a)", "(a=1)", False),
        ("(*, a=1)", "(a=1)", False),
        ("(*, a=1, b=2)", "(*, c=3, b=2, a=1)", False),
        ("(a)", "(a, **options)", False),
        ("async (a)", "async (a, b=1)", False),
        ("(a)", "(a, b)", True),
        ("(a)", "(a, *, b)", True),
        ("(a)", "(b)", True),
        ("(a)", "(a, /)", True),
        ("(a=1)", "(a)", True),
        ("(a=1)", "(a=2)", True),
        ("(a=1)", "(*, a=1)", True),
        ("(a=1, b=2)", "(b=2, a=1)", True),
        ("(*paths)", "(a=1, *paths)", True),
        ("(a, **options)", "(a)", True),
        ("(a)", "async (a)", True),
        ("default 8000", "default 8080", True),
        ("counter by model", "counter by model, version", True),
    ],
)
def test_a_change_is_a_break_unless_old_callers_still_work(old, new, breaks):
    changes = facts.compare({"it": old}, {"it": new})
    assert (len(changes.breaks), len(changes.additions)) == (breaks, not breaks)


def test_the_message_sets_breaks_apart_from_additions():
    old = facts.read(facts.write({"metric kept": "gauge", "variable GONE": ""}))
    breaks, additions = str(facts.compare(old, {"metric kept": "gauge", "metric fresh": "gauge"})).split("\n\n")
    assert breaks.startswith("BREAKS") and breaks.splitlines()[1:] == ["  gone: variable GONE"]
    assert additions.startswith("ADDITIONS") and additions.splitlines()[1:] == ["  new: metric fresh :: gauge"]


def test_regenerating_refuses_a_break(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "FILE", tmp_path / "snapshot.txt")
    monkeypatch.setattr(snapshot, "current", lambda: {"variable NEW": ""})
    snapshot.FILE.write_text("variable OLD\n")
    assert "Nothing was written" in snapshot.main([])
    assert snapshot.recorded() == {"variable OLD": ""}
    assert snapshot.main(["--allow-breaks"]) == 0
    assert snapshot.recorded() == {"variable NEW": ""}
