import json
import subprocess
import sys

import pytest

from despina.backend import InvalidArgument, Unavailable
from despina_huggingface import inspection, packages
from despina_huggingface.inspection import GeneratesText, plan_model

ROUTED = [{"type": "sentence_transformers.models.Router", "path": ""}]
POOLED = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "own.Pooling", "path": "1_Pooling"},
]


def plan(architecture, config=(), files=(), **arguments):
    """In `files`, None removes a usual one."""
    usual = {"config.json": {"architectures": [architecture], **dict(config)}, "vocab.txt": "", "model.safetensors": ""}
    held = {name: content for name, content in (usual | dict(files)).items() if content is not None}

    def read(name):
        assert name.endswith(".json")
        return held[name] if isinstance(held[name], bytes) else json.dumps(held[name]).encode()

    return plan_model(held, read, **arguments)


@pytest.mark.parametrize(
    ("architecture", "config", "hub_task", "task"),
    [
        ("BertModel", {}, "", "embedding"),
        ("Qwen3ForCausalLM", {}, "feature-extraction", "embedding"),
        ("BertForSequenceClassification", {}, "", "text-classification"),
        ("BertForSequenceClassification", {"id2label": {"0": "LABEL_0"}}, "text-classification", "rerank"),
        ("BertForSequenceClassification", {"num_labels": 1, "problem_type": "regression"}, "", "text-classification"),
        ("BartForSequenceClassification", {"id2label": {"0": "no", "1": "ENTAILMENT"}}, "", "zero-shot-classification"),
        ("HubertForCTC", {}, "", "transcription"),
    ],
)
def test_the_task(architecture, config, hub_task, task):
    assert plan(architecture, config, hub_task=hub_task).task == task


@pytest.mark.parametrize(
    ("architecture", "config", "files", "words"),
    [
        ("DetrForObjectDetection", {}, {}, "it is a DetrForObjectDetection, and the tasks"),
        ("Dinov2Model", {}, {"preprocessor_config.json": {}}, "it is a Dinov2Model, and the tasks"),
        ("BertModel", {}, {"vocab.txt": None}, "it has no tokenizer"),
        ("BertModel", {}, {"model.safetensors": None}, "it has no weights"),
        ("BertModel", {}, {"config.json": b"{"}, "config.json that is not valid JSON"),
        ("BertModel", {}, {"config.json": []}, "config.json that is not a JSON object"),
        ("BertModel", {}, {"adapter_config.json": {}}, "merge it into its base model"),
        ("BertModel", {}, {"modules.json": [{"type": "x", "path": "../y"}]}, "leaves its folder"),
        ("BertModel", {}, {"modules.json": ROUTED, "router_config.json": {"types": 4}}, "'types' is not a JSON object"),
        ("BertModel", {}, {"modules.json": POOLED}, r"code of its own \(the module own.Pooling\)"),
        ("BertModel", {"auto_map": {"AutoModel": "own.Model"}}, {}, "auto_map in config.json"),
        ("BertModel", {"_attn_implementation": "someone/kernel"}, {}, "code of its own"),
        ("BertModel", {"sentence_transformers": {"activation_fn": "os.abort"}}, {}, "code of its own"),
        ("BertModel", {}, {"tokenizer_config.json": {"auto_map": ["own.Words"]}}, "auto_map in tokenizer_config"),
        ("BertForSequenceClassification", {"id2label": {"1": "a"}}, {}, "does not number its labels from 0"),
    ],
)
def test_a_refusal(architecture, config, files, words):
    with pytest.raises(InvalidArgument, match=words):
        plan(architecture, config, files)


def test_a_chosen_task_must_suit_the_model():
    with pytest.raises(GeneratesText):
        plan("LlamaForCausalLM")
    assert plan("LlamaForCausalLM", task="rerank").task == "rerank"
    with pytest.raises(InvalidArgument, match="it is a BertModel, which cannot do token-classification"):
        plan("BertModel", task="token-classification")
    with pytest.raises(InvalidArgument, match="it gives 2 scores for a pair"):
        plan("BertForSequenceClassification", task="rerank")


def test_only_what_runs_is_downloaded(monkeypatch):
    others = (
        "pytorch_model.bin",
        "tf_model.h5",
        "onnx/model.onnx",
        "onnx/model_O4.onnx",
        "own.py",
        "runs/1/config.json",
    )
    files = dict.fromkeys(others, "")
    assert plan("BertModel", files=files).files == ("config.json", "model.safetensors", "vocab.txt")
    assert "own.py" in plan("BertModel", files=files, trust_remote_code=True).files
    for module in (packages, inspection):
        monkeypatch.setattr(module, "installed", lambda *modules: set(modules) <= {"onnxruntime"})
    assert plan("BertModel", files=files).files == ("config.json", "model.safetensors", "onnx/model.onnx", "vocab.txt")
    with pytest.raises(Unavailable, match=r"run: pip install torch sentence-transformers$"):
        plan("BertModel")


def test_serving_a_converted_model_imports_neither_pytorch_nor_transformers():
    script = "import sys, despina_huggingface.model; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
