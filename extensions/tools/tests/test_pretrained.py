"""Hugging Face's ids and saved folders, in `serve`, `add` and `tune`."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import psutil
import pytest
from huggingface_hub import snapshot_download
from support import minilm_reference, pretrained

from despina import Error, Server
from despina.plugins.commands import load_plugins
from despina.plugins.repository import find_backends
from despina.plugins.settings import HostingSettings
from despina.testing import ServerProcess, load_config, write_model
from despina_tools.add import hub, serving
from despina_tools.tune.trials import Bench, Probe

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BACKENDS = find_backends(load_plugins())
TEXT = "The weather is lovely today."


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def saved(folder):
    """As a trainer leaves it, with a checkpoint beside the model."""
    shutil.copytree(snapshot_download(MINILM, ignore_patterns=["*.bin", "*.h5", "*.ot", "o*/*"]), folder / "tuned")
    (folder / "tuned/checkpoint-500").mkdir()
    (folder / "tuned/checkpoint-500/optimizer.pt").touch()
    return folder / "tuned"


def embedding(server, model):
    reply = httpx.post(f"http://{server.http}/v1/embeddings", json={"model": model, "input": TEXT}, timeout=120)
    return reply.json()["data"][0]["embedding"]


def test_an_id_and_a_folder_serve_together_and_the_id_needs_no_network_again(saved):
    serving.model_path(MINILM, HostingSettings(), BACKENDS)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "no_proxy": "127.0.0.1"}
        with ServerProcess(MINILM, "tuned", env=offline) as server:
            for model in ("all-MiniLM-L6-v2", "tuned"):
                np.testing.assert_allclose(embedding(server, model), minilm_reference.embed(TEXT), atol=1e-5)
    assert f"{MINILM} is held at commit" in server.log and "fetching" not in server.log


def test_files_that_were_cleared_come_again_from_the_same_commit(folder, monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE", str(folder / "cache"))
    asked, repository = [], hub.HubRepository
    monkeypatch.setattr(hub, "HubRepository", lambda source: asked.append(source.revision) or repository(source))
    link = serving.model_path(MINILM, HostingSettings(), BACKENDS) / "1/config.json"
    commit = link.readlink().parent.name
    link.unlink()
    link.symlink_to("gone")
    serving.model_path(MINILM, HostingSettings(), BACKENDS)
    assert asked == [None, commit] and link.exists()


def test_a_cache_that_was_filled_with_pytorch_gains_the_onnx_file_without_it(folder, monkeypatch):
    def files():
        model = serving.model_path(MINILM, HostingSettings(), BACKENDS)
        return {path.name for path in model.rglob("model.*")}

    class WithOnnx(hub.HubRepository):
        """A mirror of the hub may leave that file out."""

        def __init__(self, source):
            super().__init__(source)
            self.files = [*{*self.files, "onnx/model.onnx"}]

        def download(self, name):
            return pretrained.minilm_onnx() if name == "onnx/model.onnx" else super().download(name)

    monkeypatch.setenv("DESPINA_CACHE", str(folder / "cache"))
    monkeypatch.setattr(hub, "HubRepository", WithOnnx)
    assert files() == {"model.safetensors"}
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert files() == {"model.safetensors", "model.onnx"}
    monkeypatch.setattr(hub, "HubRepository", lambda source: pytest.fail("it asked the hub again"))
    assert files() == {"model.safetensors", "model.onnx"}


def test_no_connection_to_the_hub_outlasts_the_download(folder, monkeypatch):
    def connections():
        return {each.laddr for each in psutil.Process().net_connections("tcp")}

    monkeypatch.setenv("DESPINA_CACHE", str(folder / "cache"))
    huggingface_hub.close_session()
    before = connections()
    serving.model_path(MINILM, HostingSettings(), BACKENDS)
    assert connections() <= before


def test_a_refusal_comes_before_the_weights(folder):
    command = [sys.executable, "-m", "despina", "add", "facebook/detr-resnet-50"]
    result = subprocess.run(command, env={**os.environ, "HF_HUB_CACHE": "hub"}, capture_output=True, text=True)
    assert result.returncode == 1 and "it is for object-detection" in result.stderr
    assert {path.suffix for path in folder.glob("hub/*/snapshots/*/*")} == {".json"} and not Path("models").exists()


def test_a_models_own_code_is_refused_with_the_flag_that_allows_it(run, saved):
    config = json.loads((saved / "config.json").read_text()) | {"auto_map": {"AutoModel": "ours.Model"}}
    (saved / "config.json").write_text(json.dumps(config))
    (saved / "ours.py").touch()
    assert "--backend-config=huggingface,trust-remote-code=true" in run("add", "tuned").err
    with pytest.raises(Error, match="cannot serve tuned: it comes with code of its own"):
        Server("tuned").start()
    trusting = HostingSettings(backend_config=("huggingface,trust-remote-code=true",))
    assert (serving.model_path("tuned", trusting, BACKENDS) / "1/ours.py").exists()


def test_a_missing_backend_is_named_with_its_command():
    with pytest.raises(Error, match=r"backend 'huggingface' is not installed.*pip install '\./backends/huggingface"):
        serving.model_path(f"{MINILM}@main", HostingSettings(), type(BACKENDS)())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a/b.c-v1.5", ("a/b.c-v1.5", None)),
        ("a/b@refs/pr/3", ("a/b", "refs/pr/3")),
        ("https://huggingface.co/a/b/", ("a/b", None)),
        ("hf://here/b@v2", ("here/b", "v2")),
        ("here/b", None),
        ("a/b.onnx", None),
        ("./a/b", None),
        ("a/b/c", None),
        ("s3://a/b", None),
    ],
)
def test_a_mistyped_path_is_not_sent_out_as_an_id(source, expected):
    os.mkdir("here")
    assert hub.hub_id(source, BACKENDS) == expected


def test_an_id_is_added_and_a_fine_tune_becomes_its_next_version(run, saved):
    assert run("add", MINILM, "--name=m").status == 0
    assert Path("models/m/1/SOURCE.txt").read_text().startswith(f"{MINILM}@")
    assert "version 2" in run("add", "tuned", "--name=m").out
    assert Path("models/m/2/1_Pooling/config.json").exists() and not Path("models/m/2/checkpoint-500").exists()
    refused = run("add", "cross-encoder/ms-marco-MiniLM-L6-v2", "--name=m")
    assert "the task of models/m is embedding" in refused.err and not Path("models/m/3").exists()


def test_an_onnx_file_can_still_be_taken_alone(run):
    assert run("add", "Xenova/all-MiniLM-L6-v2", "--file=onnx/model.onnx", "--name=m").status == 0
    assert Path("models/m/1/model.onnx").read_bytes() == pretrained.minilm_onnx().read_bytes()


def test_a_model_that_generates_text_goes_to_vllm(run, folder):
    assert run("add", "distilbert/distilgpt2").status == 0
    settings = json.loads(Path("models/distilgpt2/1/model.json").read_text())
    assert settings["model"] == "distilbert/distilgpt2" and len(settings["revision"]) == 40
    (folder / "chat").mkdir()
    (folder / "chat/config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}')
    assert run("add", "chat").status == 0 and load_config("models/chat")["backend"] == "vllm"
    assert json.loads(Path("models/chat/1/model.json").read_text()) == {"model": "weights"}
    assert Path("models/chat/1/weights/config.json").exists()


def test_what_the_earlier_add_wrote_still_serves_but_gives_no_embeddings_of_a_classifier(run):
    config = (
        'backend: "python"\nmax_batch_size: 32\ndynamic_batching { }\n'
        'input { name: "text" data_type: TYPE_STRING dims: [ 1 ] }\n'
        'output { name: "scores" data_type: TYPE_FP32 dims: [ 2 ] label_filename: "labels.txt" }\n'
    )
    files = {
        "1/model.py": Path(__file__).with_name("data") / "earlier_model.py.in",
        "labels.txt": "NEGATIVE\nPOSITIVE\n",
    }
    model = write_model(Path("models"), "old", config, files)
    (model / "1/weights").symlink_to(snapshot_download(SENTIMENT, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    with ServerProcess("models", "--load-in-place=true") as server:
        lines = run("infer", "old", "What a wonderful film", "Dull", "--json", "-u", server.http).out.splitlines()
        assert [json.loads(line)["scores"][0]["label"] for line in lines] == ["POSITIVE", "NEGATIVE"]
        reply = httpx.post(f"http://{server.http}/v1/embeddings", json={"model": "old", "input": TEXT})
        assert reply.status_code == 400 and "not a classifier's scores" in reply.text
    assert f"despina add {MINILM} --name=old" in run("add", MINILM, "--name=old").err


def test_tune_sets_int8_within_the_tolerance(run, saved, monkeypatch):
    async def measure(bench, clients, seconds, limit):
        return Probe(clients, 200 if bench.loader.loaded.variant == "int8" else 100, 1, 19)

    monkeypatch.setattr(Bench, "_measure", measure)
    assert run("add", "tuned", "--name=m").status == 0
    Path("texts.json").write_text(json.dumps([{"text": TEXT}, {"text": "Grüße aus Köln"}]))
    # So short a budget leaves time for only the first variant.
    flags = ("--latency-budget=20ms", "--time-budget=1s", "--input-data=texts.json", "--int8", "--tolerance=0.1")
    result = run("tune", "m", *flags, "--apply")
    assert "Best: int8." in result.out and "on 2 samples, values moved by at most 0.0" in result.out, result
    assert load_config("models/m")["parameters"]["precision"] == {"string_value": "int8"}
    assert "runs every version in int8" in run("add", "tuned", "--name=m").err
