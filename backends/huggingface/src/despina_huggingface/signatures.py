"""Each task's tensors, and how they look as plain JSON."""

from dataclasses import dataclass
from typing import Any

from despina.backend import TensorSpec


@dataclass(frozen=True)
class Signature:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    max_batch_size: int
    plain: dict[str, Any]
    """For the `predict` route."""


_LIST = {"encoding": "json", "schema": {"type": "array", "items": {"type": "object"}}}


def _text(example: Any) -> dict[str, Any]:
    return {"encoding": "text", "example": example}


def signature_of(task: str, labels: int) -> Signature:
    counts = {"tokens": "INT32", "truncated": "BOOL"}
    sentence, question = _text("Ada Lovelace was born in London."), _text("Where was Ada born?")
    inputs: dict[str, dict[str, Any]] = {"text": sentence}
    widths, rows = {"embedding": -1, "labels": -1}, 256
    outputs: dict[str, Any]
    if task == "embedding":
        description, outputs = "Embeds a text.", {"embedding": "FP32", **counts}
    elif task == "rerank":
        description, outputs = "Scores how well a document answers a query.", {"score": "FP32", **counts}
        inputs = {"query": question, "document": sentence}
    elif task == "text-classification":
        description, outputs = "Classifies a text, or a pair of texts.", {"scores": "FP32", **counts}
        inputs["text_pair"], widths["scores"] = {"encoding": "text"}, labels
    elif task == "zero-shot-classification":
        description, outputs = "Scores a text for labels of your choice.", {"scores": _LIST, **counts}
        inputs["labels"] = _text(["history", "sport"])
    elif task == "token-classification":
        description, outputs = "Finds the entities in a text.", {"entities": _LIST, "tokens": "INT32"}
    elif task == "question-answering":
        description = "Finds the words in a context that answer a question."
        inputs = {"question": question, "context": sentence}
        outputs = {"answer": {"encoding": "text"}, "score": "FP32", "start": "INT32", "end": "INT32", "tokens": "INT32"}
    elif task == "image-classification":
        description, outputs = "Classifies an image.", {"scores": "FP32"}
        inputs, widths["scores"], rows = {"image": {"encoding": "file", "media_type": "image/*"}}, labels, 32
    else:
        description = "Writes down the speech in a recording."
        inputs, rows = {"audio": {"encoding": "file", "media_type": "audio/*"}}, 8
        outputs = {
            "text": {"encoding": "text"},
            "language": {"encoding": "text"},
            "duration": "FP32",
            "segments": _LIST,
        }
    encoded = {name: plain for name, plain in outputs.items() if isinstance(plain, dict)}
    return Signature(
        [TensorSpec(name, "BYTES", (-1, widths.get(name, 1)), optional=name == "text_pair") for name in inputs],
        [
            TensorSpec(name, "BYTES" if name in encoded else datatype, (-1, widths.get(name, 1)))
            for name, datatype in outputs.items()
        ],
        rows,
        {"description": description, "inputs": inputs, "outputs": encoded},
    )
