"""The small files of a model on the hub, which strangers write, as one JSON object. Each is planned or refused."""

import json

from stress.fuzz.mutations import change_json

from despina.backend import InvalidArgument
from despina_huggingface.inspection import TASKS, plan_model

mutate = change_json


def seeds():
    files = {"tokenizer.json": {}, "model.safetensors": 0}
    labelled = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "no", "1": "entailment"}}
    modules = [{"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in (("", "A"), ("1", "Router"))]
    for more in (
        {"config.json": labelled},
        {"config.json": {"architectures": ["BertForSequenceClassification"], "num_labels": 1, "a": {"auto_map": {}}}},
        {"modules.json": modules, "1/router_config.json": {"types": {"q": "a"}}, "1/q/config.json": {}},
    ):
        yield json.dumps(files | more).encode()


def check(data):
    try:
        files = {name: json.dumps(content).encode() for name, content in json.loads(data).items()}
    except (AttributeError, RecursionError, ValueError):
        return "no files"
    try:
        plan = plan_model(files, files.__getitem__)
    except InvalidArgument:
        return "refused"
    assert plan.task in TASKS and set(plan.files) <= files.keys()
    assert not any(name.endswith(".py") or ".." in name.split("/") for name in plan.files)
    return "accepted"
