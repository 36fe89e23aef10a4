"""`despina add`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from benchmarks.workloads import dense, tiny
from despina import Error
from despina.testing import ServerProcess, load_config
from despina_tools.add import command
from despina_tools.add.sources import Parts
from despina_tools.add.staging import publish


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my ranker.onnx").write_bytes(tiny.model)
    return tmp_path


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_file_becomes_a_model_and_then_its_next_version(run, folder):
    (folder / "names.txt").write_bytes("".join(f"é{n}\r\n" for n in range(16)).encode("utf-16"))
    assert run("add", "my ranker.onnx", "--labels=names.txt").status == 0
    model = folder / "models/my ranker"
    config, first = load_config(model), contents(model)
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (32, [16])
    assert config["output"][0]["label_filename"] == "labels.txt" and first["labels.txt"].startswith("é0\né1\n".encode())
    assert "dynamic_batching" in config and config["model_warmup"]
    assert run("check", "models", "--strict").status == 0
    assert model.stat().st_mode == (folder / "models").stat().st_mode

    assert "version 2" in run("add", "my ranker.onnx").out
    assert contents(model) == {**first, "2": False, "2/model.onnx": tiny.model}
    assert os.listdir(folder / "models") == ["my ranker"]


def test_a_version_that_does_not_fit_the_config_changes_nothing(run, folder):
    run("add", "my ranker.onnx", "--name=m")
    before = contents(folder / "models")
    (folder / "wider.onnx").write_bytes(dense("wider", (32, 16)).model)
    result = run("add", "wider.onnx", "--name=m")
    assert result.status == 1 and "models/m/config.pbtxt:8: input 'x' has shape [-1,16] by the config" in result.err
    assert contents(folder / "models") == before


def test_a_pinned_model_still_has_its_new_version_tried(run, folder):
    run("add", "my ranker.onnx", "--name=m")
    with (folder / "models/m/config.pbtxt").open("a") as config:
        config.write("version_policy { specific { versions: 1 } }")
    (folder / "junk.onnx").write_text("junk")
    assert run("add", "junk.onnx", "--name=m").status == 1
    assert "does not select version 2" in run("add", "my ranker.onnx", "--name=m").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["junk.onnx"], "nothing was added, because the model does not load"),
        (["my rankr.onnx"], "did you mean 'my ranker.onnx'?"),
        (["exports/ranker.onnx"], "exports/ranker.onnx does not exist"),
        (["my ranker.onnx", "--name=../out"], "cannot be a folder's name"),
        (["my ranker.onnx", "--labels=junk.onnx"], "has 1 labels, which fit no output"),
    ],
)
def test_a_refusal_leaves_nothing_behind(run, folder, arguments, message):
    (folder / "junk.onnx").write_text("junk")
    result = run("add", *arguments, "--model-repository=new/models")
    assert result.status == 1 and message in result.err
    assert sorted(os.listdir(folder)) == ["junk.onnx", "my ranker.onnx"]


def test_of_two_at_once_one_wins(folder):
    for name in "ab":
        (folder / name).mkdir()
        (folder / name / name).touch()
    with ThreadPoolExecutor() as pool:
        errors = [pool.submit(publish, folder / name, folder / "2").exception() for name in "ab"]
    assert [type(error) for error in errors] == [type(None), Error] and os.listdir(folder / "2") == ["a"]


def test_external_weights_come_along(run, folder):
    model = onnx.load_from_string(tiny.model)
    onnx.save(model, "big.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert run("add", "big.onnx", "--max-batch-size=0").status == 0
    assert sorted(os.listdir("models/big/1")) == ["model.onnx", "weights.bin"]
    assert load_config("models/big")["input"][0]["dims"] == [-1, 16]
    os.remove("weights.bin")
    assert "keeps its weights in 'weights.bin'" in run("add", "big.onnx").err


def test_a_script_needs_its_tensors_named(run, repository):
    script = repository / "double/1/model.py"
    assert "--input or --output" in run("add", script).err
    assert run("add", script, "--input=x:fp32:4", "--output=y:FP32:4", "--max-batch-size=8").status == 0
    assert load_config("models/double")["output"][0]["dims"] == [4]


def test_a_language_model_does_not_become_a_version_of_another_kind(run, folder, monkeypatch):
    monkeypatch.setattr(command, "_parts", lambda flags: Parts("chat", {"model.json": '{"model": "a/b"}'}, "vllm"))
    (folder / "models/ranker/1").mkdir(parents=True)
    (folder / "models/ranker/1/model.onnx").write_bytes(tiny.model)
    before = contents(folder / "models")
    result = run("add", "a/b", "--name=ranker")
    assert result.status == 1 and "is not a vLLM model" in result.err and contents(folder / "models") == before
    assert "its own config" in run("add", "a/b", "--max-batch-size=8").err
    assert run("add", "a/b").status == 0 and load_config("models/chat")["backend"] == "vllm"
    assert "version 2" in run("add", "a/b").out


def test_each_version_keeps_its_own_labels(run, folder):
    labels = [f"class {n}" for n in range(16)]
    (folder / "first.txt").write_text("\n".join(labels))
    (folder / "second.txt").write_text("\n".join(reversed(labels)))
    assert run("add", "my ranker.onnx", "--name=m", "--labels=first.txt").status == 0
    before = contents(folder / "models")
    refused = run("add", "my ranker.onnx", "--name=m", "--labels=second.txt")
    assert refused.status == 1 and "label 0 is 'class 15', not 'class 0'" in refused.err
    assert contents(folder / "models") == before
    assert run("add", "my ranker.onnx", "--name=m", "--labels=second.txt", "--allow-other-names").status == 0
    with open("models/m/config.pbtxt", "a") as config:
        config.write("version_policy { all {} }")
    with ServerProcess(folder / "models") as server:
        for version, expected in ((1, labels), (2, labels[::-1])):
            answer = run("infer", "m", ",".join("1" * 16), "-x", version, "-u", server.http, "--json", "--top=16")
            classes = json.loads(answer.out)["y"]
            assert [each["label"] for each in sorted(classes, key=lambda each: each["index"])] == expected


def test_a_folder_that_holds_the_repository_is_added_without_it(run, folder):
    (folder / "my ranker.onnx").rename("model.onnx")
    for version in "12":
        assert run("add", ".", "--name=m").status == 0
        assert os.listdir(f"models/m/{version}") == ["model.onnx"]


def test_a_bucket_is_not_taken_for_a_folder(run, folder):
    result = run("add", "my ranker.onnx", "--model-repository=s3://bucket/models")
    assert result.status == 1 and "a folder on this machine" in result.err
    assert os.listdir(folder) == ["my ranker.onnx"]


def test_a_version_can_join_those_that_are_pinned(run, folder):
    run("add", "my ranker.onnx", "--name=m")
    with (folder / "models/m/config.pbtxt").open("a") as config:
        config.write("version_policy { specific { versions: [1, 2] } }")
    for version in (2, 3):
        result = run("add", "my ranker.onnx", "--name=m")
        assert f"version {version}" in result.out, result.err
