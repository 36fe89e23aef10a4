"""A served model, and what its tensors, parameters and properties say that it can do."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina import Call, Client, Error, Response
from despina.backend import Array, numpy_dtype
from despina.plugins.errors import NotFound, quote, suggest
from despina_openai.dialects import dialect_of
from despina_openai.errors import Refusal

_FLOATS = ("FP16", "BF16", "FP32", "FP64")
_COUNTS = {"num_input_tokens", "truncated"}
_CLASS_SCORES = ("scores", "probabilities")
_ROUTES = {"embedding": "/v1/embeddings", "rerank": "/v1/rerank", "transcription": "/v1/audio/transcriptions"}


class Target:
    """The model that a request names: it says what that model can do, and calls it.

    Making one blocks. Each request makes its own, so it is never stale after a reload.
    """

    def __init__(self, client: Client, name: str, trace: str = "") -> None:
        self._client = client
        self._trace = trace
        self.id = self.name = name
        self.adapter = ""
        try:
            metadata = client.metadata(name)
        except NotFound:
            self.name, _, self.adapter = name.partition(":")
            if not self.adapter:
                raise
            metadata = client.metadata(self.name)
        config = client.config(self.name)
        self.inputs = {tensor["name"]: tensor for tensor in metadata["inputs"]}
        self.outputs = {tensor["name"]: tensor for tensor in metadata["outputs"]}
        self.dialect = dialect_of(self.inputs)
        self.required = [entry["name"] for entry in config["input"] if not entry.get("optional")]
        self.max_rows: int = config["max_batch_size"]
        self.decoupled: bool = config.get("model_transaction_policy", {}).get("decoupled", False)
        self.properties: dict[str, Any] = metadata.get("properties", {})
        self.parameters: dict[str, str] = {key: it["string_value"] for key, it in config["parameters"].items()}
        self.is_hugging_face: bool = config["backend"] == "huggingface"
        self._task = self.parameters["task"] if self.is_hugging_face else ""
        self._labelled = {entry["name"] for entry in config["output"] if entry.get("label_filename")}
        self._labelled.update(self.properties.get("labels", ()))
        self.adapters: list[str] = self.properties.get("lora_adapters", [])
        if self.adapter and self.adapter not in self.adapters:
            hint = suggest(self.adapter, self.adapters)
            raise NotFound(f"model '{self.name}' has no LoRA adapter {quote(self.adapter)}{hint}")
        written = self.parameters.get("sampling_options")
        self._listed = self.properties.get("sampling_options") if written is None else written.replace(",", " ").split()

    @property
    def generates(self) -> bool:
        texts = _is_text(self.inputs.get("text_input")) and _is_text(self.outputs.get("text_output"))
        return texts and "generate" in self.properties.get("tasks", ["generate"])

    @property
    def takes_embedding_requests(self) -> bool:
        return "embedding_request" in self.inputs and "embed" in self.properties.get("tasks", ["embed"])

    @property
    def vector_output(self) -> str | None:
        """If the model maps one text to one vector, the name of the output that holds the vector."""
        if (
            self._task not in ("", "embedding")
            or len(self.required) != 1
            or not _is_text(self.inputs[self.required[0]])
        ):
            return None
        names = ["embedding"] if "embedding" in self.outputs else list(self.outputs.keys() - _COUNTS)
        if len(names) != 1 or self.outputs[names[0]]["datatype"] not in _FLOATS:
            return None
        shape = self.outputs[names[0]]["shape"]
        classifies = names[0] in self._labelled or names[0] in _CLASS_SCORES or shape[-1:] == [1]
        if classifies and names[0] != "embedding":
            return None
        leading = shape[1:-1] if self.max_rows > 0 else shape[:-1]
        return names[0] if all(size == 1 for size in leading) else None

    @property
    def reranks(self) -> bool:
        if set(self.required) != {"query", "document"} or "score" not in self.outputs:
            return False
        return (
            all(_is_text(self.inputs[name]) for name in self.required) and self.outputs["score"]["datatype"] in _FLOATS
        )

    @property
    def transcribes(self) -> bool:
        return self.required == ["audio"] and _is_text(self.inputs["audio"]) and _is_text(self.outputs.get("text"))

    @property
    def usable(self) -> bool:
        embeds = self.takes_embedding_requests or self.vector_output is not None
        return self.generates or embeds or self.reranks or self.transcribes

    def refuse_task(self, cannot: str, needs: str) -> Refusal:
        """For a route that is not this model's. `needs` says what the route asks of a model."""
        if self._task:
            route = _ROUTES.get(self._task, f"/v2/models/{self.name}/predict")
            needs = f"its task is {self._task}, which is served at {route}"
        return Refusal(f"model '{self.name}' {cannot}; {needs}", "model")

    def options(self, **fields: tuple[str, Any]) -> dict[str, Any]:
        """For each field of the request, the model's name for it and its value. Returns those that have a value."""
        for field, (name, value) in fields.items():
            if value is not None and not self.is_hugging_face and name not in self.inputs:
                raise Refusal(f"model '{self.name}' cannot honour '{field}': it has no input '{name}'", field)
        return {name: value for name, value in fields.values() if value is not None}

    def lists(self, option: str) -> bool:
        """Whether the model says that it acts on a sampling option."""
        return "sampling_parameters" in self.inputs and option in (self._listed or ())

    def takes(self, option: str) -> bool:
        """A model that lists no options gets them all, and must itself refuse those that it cannot honour."""
        unlisted = "sampling_parameters" in self.inputs and self._listed is None
        return unlisted or self.lists(option) or self.has_number_input(option)

    def has_number_input(self, option: str) -> bool:
        name = self.dialect.input_for(option)
        return name in self.inputs and not _is_text(self.inputs[name])

    def need_output(self, name: str, field: str) -> None:
        if name not in self.outputs:
            raise Refusal(f"model '{self.name}' cannot honour '{field}': it has no output '{name}'", field)

    def call(self, inputs: Mapping[str, Array], outputs: list[str], id: str = "") -> Call:
        return self._client.stream(self.name, inputs, outputs=outputs, id=id, trace=self._trace)

    async def infer(
        self, inputs: dict[str, Array], output: str, others: Sequence[str], options: Mapping[str, Any]
    ) -> Response:
        """The first response, which has `output`. Options are a Hugging Face model's parameters, or else inputs."""
        if options and not self.is_hugging_face:
            rows = len(next(iter(inputs.values())))
            inputs, options = inputs | {name: self.column(name, [it] * rows) for name, it in options.items()}, {}
        response = await self._client.stream(
            self.name, inputs, outputs=[output, *others], parameters=dict(options), trace=self._trace
        )
        if output not in response.outputs:
            raise Error(f"model '{self.name}' did not send its output '{output}'")
        return response

    def column(self, name: str, values: Sequence[Any]) -> Array:
        """A row for each value."""
        return self.tensor(name, list(values)).T

    def tensor(self, name: str, values: list[Any]) -> Array:
        """The values along the last axis of an input."""
        entry = self.inputs[name]
        dtype = numpy_dtype(entry["datatype"])
        try:
            if dtype.kind in "iu" and any(value != int(value) for value in values):
                raise ValueError("it is not a whole number")
            return np.array(values, dtype).reshape([1] * (len(entry["shape"]) - 1) + [len(values)])
        except (OverflowError, ValueError, TypeError):
            message = f"'{name}' is {quote(values[0])}, which does not fit the model's {entry['datatype']} input"
            raise Refusal(message, name) from None


def _is_text(tensor: Mapping[str, Any] | None) -> bool:
    return tensor is not None and tensor["datatype"] == "BYTES"
