import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from despina.base.errors import Error
from despina.repository import ModelSource, fingerprint, read_labels, wanted_versions
from despina.repository.repositories import Repositories
from despina.repository.scanning import conflict, models_at
from despina.repository.versions import available_versions, versions_by_policy
from despina.server.plugins import load_plugins

MODEL = ModelSource("m", Path("r/m"), Path("r"))


def select_versions(source, config):
    available = available_versions(source, config)
    return {version: available[version] for version in versions_by_policy(source, config, available)}


def conflicts(paths, shorthand=()):
    listing = Repositories.open(paths, shorthand, load_plugins()).scan()
    return {name: conflict(name, [each.place for each in rivals]) for name, rivals in listing.models.items()}


def test_a_repository_is_its_visible_folders(lay_out):
    lay_out("r/a/1/", "r/b/config.pbtxt", "r/7/1/", "elsewhere/1/")
    lay_out("r/.git/", "r/..data/", "r/__pycache__/", "r/lost+found/", "r/README.md", "r/config.pbtxt.bak")
    Path("r/linked").symlink_to("../elsewhere")
    Path("r/broken").symlink_to("gone")
    found = {source.name: source for source in models_at(Path("r"))}
    assert list(found) == ["7", "a", "b", "linked"]
    assert found["a"] == ModelSource("a", Path("r/a"), Path("r"))
    assert found["linked"].versions() == {1: Path("r/linked/1")}


def test_a_name_in_two_repositories_costs_only_that_model(lay_out):
    lay_out("r/a/1/", "r/b/1/", "s/a/1/")
    assert conflicts(["r", "s"], [os.path.abspath("r")]) == {
        "b": "",
        "a": "model 'a' appears in two or more repositories (r/a and s/a); rename one, or set --model-namespacing=true",
    }


def test_a_name_that_no_client_could_send_is_reported(lay_out):
    lay_out(os.fsdecode(b"r/caf\xe9/1/"), "r/café/1/")
    found = conflicts(["r"])
    assert found["café"] == ""
    assert "'caf\ufffd' is not valid UTF-8" in found[os.fsdecode(b"caf\xe9")]


@pytest.mark.parametrize(
    ("files", "path", "name", "versions"),
    [
        (["r/m/2/model.bin", "r/config.pbtxt", "r/model.txt"], "r", "m", {2: "r/m/2"}),
        (["m/1/model.bin", "m/3/config.pbtxt", "m/warmup/x"], "m", "m", {1: "m/1", 3: "m/3"}),
        (["m/config.pbtxt", "m/2/"], "m/config.pbtxt", "m", {2: "m/2"}),
        (["m/config.pbtxt", "m/2/"], "m/2/..", "m", {2: "m/2/../2"}),
        (["m/config.pbtxt", "m/weights.bin"], "m", "m", {1: "m"}),
        (["m/model.bin", "m/tokenizer/vocab.txt"], "m", "m", {1: "m"}),
        (["d/ranker.v2.bin"], "d/ranker.v2.bin", "ranker.v2", {1: "d"}),
        (["m/model.bin"], "m/model.bin", "m", {1: "m"}),
        (["m/3/model.bin"], "m/3/model.bin", "m", {1: "m/3"}),
    ],
)
def test_shorthand(lay_out, files, path, name, versions):
    lay_out(*files)
    before = sorted(Path().rglob("*"))
    (source,) = models_at(Path(path), shorthand=True)
    assert source.name == name
    assert source.versions() == {version: Path(folder) for version, folder in versions.items()}
    assert sorted(Path().rglob("*")) == before


def test_a_bare_file_ignores_the_config_beside_it(lay_out):
    lay_out("d/a.bin", "d/config.pbtxt")
    assert not models_at(Path("d/a.bin"), shorthand=True)[0].config_path().exists()


def test_a_named_config_is_preferred_where_there_is_one(lay_out):
    lay_out("r/m/configs/gpu.pbtxt")
    assert MODEL.config_path("gpu") == Path("r/m/configs/gpu.pbtxt")
    assert MODEL.config_path("cpu") == MODEL.config_path() == Path("r/m/config.pbtxt")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("modles", "the model path modles does not exist; did you mean 'models'?"),
        ("models/m/1/model.bin/x", "does not exist"),
        ("s3://bucket/models", "s3:// repositories are not supported"),
        ("models/m", "is one model's folder, not a repository"),
        ("models/m/1/model.bin", "is a file"),
    ],
)
def test_a_bad_repository_path(lay_out, path, message):
    lay_out("models/m/1/model.bin")
    with pytest.raises(Error) as caught:
        models_at(Path(path))
    assert message in caught.value.message


@pytest.mark.parametrize(
    ("policy", "wanted"),
    [
        (None, [10]),
        ({}, [10]),
        ({"latest": {"num_versions": 2}}, [9, 10]),
        ({"latest": {"num_versions": 9}}, [0, 9, 10]),
        ({"latest": {"num_versions": 0}}, []),
        ({"all": {}}, [0, 9, 10]),
        ({"specific": {"versions": [10, 4, 0, 10]}}, [0, 10]),
    ],
)
def test_version_policies(policy, wanted):
    assert wanted_versions(policy, {9, 10, 0}) == wanted


def test_only_plain_numbers_are_versions(lay_out):
    lay_out("r/m/0/", "r/m/10/", "r/m/9/", "r/m/011/", "r/m/-1/", "r/m/\u0663/", "r/m/v12/", "r/m/13", f"r/m/{2**63}/")
    assert list(MODEL.versions()) == [0, 9, 10]
    assert select_versions(MODEL, {}) == {10: Path("r/m/10")}


def test_an_ensemble_needs_no_version_folder(lay_out):
    lay_out("r/m/config.pbtxt")
    assert select_versions(MODEL, {"ensemble_scheduling": {}}) == {1: Path("r/m")}


@pytest.mark.parametrize(
    ("file", "config", "message"),
    [
        ("model.onnx", {}, "r/m has no version folder; move model.onnx to r/m/1/model.onnx"),
        ("v2/model.onnx", {}, "rename v2/ to 2/"),
        ("01/model.onnx", {}, "rename 01/ to 1/"),
        ("1", {}, "1 is a file, not a folder"),
        ("inner/1/model.onnx", {}, "r/m may be the repository that was meant"),
        ("net.onnx", {}, "put the model's file in r/m/1/ (it holds net.onnx)"),
        ("1/", {"version_policy": {"specific": {"versions": [2]}}}, "asks for version 2, and r/m has 1"),
    ],
)
def test_no_version_gets_one_sentence(lay_out, file, config, message):
    lay_out(f"r/m/{file}")
    with pytest.raises(Error) as caught:
        select_versions(MODEL, config)
    assert message in caught.value.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ending", ["", "\n", " \n\n  \n"])
def test_labels_as_people_save_them(tmp_path, encoding, newline, ending):
    (tmp_path / "labels").write_text("café \n\ntabby,\x0ccat" + ending, encoding=encoding, newline=newline)
    assert read_labels(tmp_path / "labels") == ["café".encode(), b"", b"tabby,\x0ccat"]


@pytest.mark.parametrize(("word", "encoding"), [("кошка", "cp1251"), ("猫咪", "gbk"), ("# café", "cp1252")])
def test_labels_in_a_legacy_code_page_are_refused(tmp_path, word, encoding):
    (tmp_path / "labels").write_text(f"dog\n{word}\n", encoding=encoding)
    with pytest.raises(Error, match="labels:2: this line is not UTF-8; save the file as UTF-8"):
        read_labels(tmp_path / "labels")


def test_labels_that_are_not_there(lay_out):
    lay_out("pointer", content=b"version https://git-lfs.example/v1\n")
    with pytest.raises(Error, match="Git LFS pointer"):
        read_labels(Path("pointer"))
    with pytest.raises(Error, match="cannot read absent: No such file"):
        read_labels(Path("absent"))


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("1/model.bin", True),
        ("1/lib/new.py", True),
        ("labels.txt", True),
        ("2/model.bin", False),
        ("config.pbtxt", False),
        ("configs/gpu.pbtxt", False),
        ("1/__pycache__/model.pyc", False),
        ("1/.model.py.swp", False),
    ],
)
def test_what_changes_a_fingerprint(lay_out, file, changes):
    lay_out("r/m/1/model.bin", "r/m/2/model.bin", "r/m/labels.txt", "r/m/config.pbtxt")
    Path("r/m/1/loop").symlink_to(".")
    Path("r/m/1/broken").symlink_to("gone")
    before = fingerprint(MODEL, 1)
    lay_out(f"r/m/{file}", content=b"other weights")
    assert len({before, fingerprint(MODEL, 1)}) == 1 + changes


def test_a_bare_files_fingerprint_follows_its_weights_and_not_its_neighbours(lay_out):
    lay_out("d/a.xml", "d/a.bin")
    source = models_at(Path("d/a.xml"), shorthand=True)[0]
    before = fingerprint(source, 1)
    lay_out("d/notes.txt")
    assert fingerprint(source, 1) == before
    os.utime("d/a.bin", (0, 0))
    assert fingerprint(source, 1) != before


def test_a_bare_onnx_files_fingerprint_follows_the_weights_that_it_names(lay_out):
    lay_out("d/notes.txt")
    weights = onnx.numpy_helper.from_array(np.ones(4, np.float32), "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weights]))
    onnx.save(model, "d/net.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    source = models_at(Path("d/net.onnx"), shorthand=True)[0]
    assert [name for name, *_ in fingerprint(source, 1)] == ["net.onnx", "weights.bin"]


def test_pointing_a_link_at_another_of_the_models_folders_changes_its_fingerprint(lay_out):
    lay_out("r/m/1/checkpoint-1/weights", "r/m/1/checkpoint-2/weights")
    found = set()
    for target in ("checkpoint-1", "checkpoint-2", "checkpoint-1"):
        Path("r/m/1/latest").unlink(missing_ok=True)
        Path("r/m/1/latest").symlink_to(target)
        found.add(fingerprint(MODEL, 1))
    assert len(found) == 2
