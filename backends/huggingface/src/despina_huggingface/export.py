"""Exports a model of Transformers to ONNX."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from despina_huggingface.agreement import TEXTS
from despina_huggingface.graphs import output_names
from despina_huggingface.pytorch import call_model
from despina_huggingface.tokens import TextTokenizer


class _Positional(torch.nn.Module):
    """The model with tensors in and out by position, as the exporter wants them."""

    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self._inputs, self._outputs = model, inputs, outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = call_model(self.model, dict(zip(self._inputs, tensors, strict=True)))
        return tuple(result[name] for name in self._outputs)


def export(model: Any, tokenizer: TextTokenizer, task: str, file: Path, *, first_token_only: bool) -> None:
    """The result must be checked: tracing follows one sample, and `first_token_only` does not suit every model.

    Most classifiers read only their first token. After the last attention no other token can affect that one, so
    `first_token_only` drops them there, which saves two thirds of a layer.
    """
    sample = tokenizer.pad([tokenizer.row(ids)[0] for ids in tokenizer.ids(TEXTS[:2])])
    outputs = output_names(task, ("last_hidden_state", "logits", "start_logits", "end_logits"))
    with contextlib.ExitStack() as stack:
        if first_token_only:
            # A layer has one norm after its attention, and one after its feed-forward network.
            *_, after_attention, _ = (
                each for each in model.base_model.modules() if isinstance(each, torch.nn.LayerNorm)
            )
            stack.enter_context(after_attention.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1]))
        # The tracing exporter takes seconds, and needs no further package.
        torch.onnx.export(
            _Positional(model, list(sample), outputs).eval(),
            tuple(map(torch.from_numpy, sample.values())),
            str(file),
            input_names=list(sample),
            output_names=outputs,
            dynamic_axes={name: {0: "rows", 1: "tokens"} for name in sample},
            opset_version=17,
            dynamo=False,
        )
