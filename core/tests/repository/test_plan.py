"""The pure parts of changing a model: its plan, and its rollout."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.base.errors import Error
from despina.builtin.rollouts.rollout import Rollout, read_rollout
from despina.builtin.rollouts.selection import rolled_out
from despina.config import normalise
from despina.repository.plan import LoadPlan, Recipe, plan_load


def recipe(files="a", **config):
    return Recipe.of(normalise(config), files)


def test_each_version_gets_the_least_work_that_will_do():
    loaded = {version: recipe() for version in range(1, 6)} | {6: None}
    wanted = {
        1: recipe(version_policy={"all": {}}),
        2: recipe(instance_group=[{"count": 3}]),
        3: recipe("b", instance_group=[{"count": 3}]),
        4: recipe(max_batch_size=8),
        6: recipe(),
        7: recipe(),
    }
    assert plan_load(wanted, loaded) == LoadPlan(keep=[1], resize=[2], build=[3, 4, 6, 7], drop=[5])


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        (None, [3, 5]),
        ({"latest": {"num_versions": 2}}, [2, 3, 5]),
        ({"all": {}}, [1, 2, 3, 4, 5]),
        ({"specific": {"versions": [4]}}, [3, 4, 5]),
    ],
)
def test_a_policy_under_a_rollout(policy, versions):
    assert rolled_out(policy, range(1, 6), Rollout(3, staged=5)) == versions


@given(st.lists(st.tuples(st.sampled_from(["stage", "promote", "roll_back"]), st.integers(0, 3))))
def test_a_move_that_names_its_version_can_be_repeated_and_kept(tmp_path_factory, moves):
    rollout, path = Rollout(1), tmp_path_factory.getbasetemp() / "rollout.json"
    for move, version in moves:
        before = rollout
        with contextlib.suppress(Error):
            rollout = getattr(rollout, move)(version)
        if rollout != before:
            assert getattr(rollout, move)(version) == rollout
            assert (rollout.live == version) == (move == "promote")
    path.write_bytes(rollout.encode())
    assert read_rollout(path) == rollout


def test_a_rollout_file_as_other_tools_write_it(tmp_path):
    (path := tmp_path / "rollout.json").write_text('{"format": 1.0,\r\n"live": 2.0}', encoding="utf-16")
    assert read_rollout(path) == Rollout(2)


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ('{"format": 2, "live": 1, "new": 0}', "reads format 1"),
        ('{"live": 1}', "a rollout is an object such as"),
        ('{"format": 1}', "'live' is None"),
        ('{"format": 1, "live": true}', "takes a version's number"),
        ('{"format": 1, "live": 1, "stagde": 2}', "did you mean 'staged'"),
        ('{"format": 1, "live": 1, "share": 0.5}', "needs a staged version"),
        ('{"format": 1, "live": 1, "staged": 2, "share": NaN}', "from 0 to 1"),
        ('{"format": 1,\n<<<<<<< HEAD', ":2: not JSON"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:40],
)
def test_a_faulty_rollout_file_says_why(tmp_path, text, sentence):
    (path := tmp_path / "rollout.json").write_text(text)
    with pytest.raises(Error, match=sentence):
        read_rollout(path)
