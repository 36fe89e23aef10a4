"""Writes a reranker as ONNX files in FP32 and int8, as Infinity reads them. It runs in Infinity's environment."""

import importlib
import sys
from pathlib import Path

torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
quantization = importlib.import_module("onnxruntime.quantization")

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def export(source: str, target: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, attn_implementation="eager").eval()
    tokenizer.save_pretrained(target)
    model.config.save_pretrained(target)
    sample = tokenizer(["a query", "another"], ["a text", "a text that is longer"], padding=True, return_tensors="pt")
    (target / "onnx").mkdir()
    torch.onnx.export(
        model,
        tuple(sample[name] for name in INPUTS),
        target / "onnx/model.onnx",
        input_names=INPUTS,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch_size", 1: "sequence_length"} for name in INPUTS} | {"logits": {0: "batch_size"}},
        opset_version=14,
        dynamo=False,
    )
    quantization.quantize_dynamic(
        target / "onnx/model.onnx", target / "onnx/model_quantized.onnx", per_channel=True, reduce_range=True
    )


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
