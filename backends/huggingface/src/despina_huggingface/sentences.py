"""What the embedding and rerank tasks need of a model, and the fast way to provide it."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from despina.backend import Array
from despina_huggingface import activations
from despina_huggingface.batching import Item
from despina_huggingface.encoder import Encoder
from despina_huggingface.recipe import Head, Recipe
from despina_huggingface.tokens import Row, TextTokenizer


class Reading(NamedTuple):
    """One row, ready to run."""

    item: Item
    tokens: int
    whole: int
    """How many tokens it had before it was cut."""


class SentenceModel(abc.ABC):
    """An embedding model or a reranker."""

    runtime: str
    prompts: dict[str, str]
    default_prompt: str
    limit: int | None
    truncate_dim: int | None
    activation: activations.Activation
    """What turns a reranker's logits into its scores."""

    @abc.abstractmethod
    def read_texts(self, texts: Sequence[str], prompt: str, route: str | None) -> list[Reading]:
        """`route` is `query` or `document` if the texts are known to be that."""

    @abc.abstractmethod
    def read_pairs(self, pairs: Sequence[tuple[str, str]], prompt: str, document_limit: int | None) -> list[Reading]:
        """The prompt goes before each query."""

    @abc.abstractmethod
    def run(self, items: Sequence[Item]) -> list[Array]:
        """Each text's embedding before `truncate_dim`, or each pair's logit."""


Forward = Callable[[Sequence[Row], int], list[Array]]
"""From rows and the length of their prompt to their results."""


def forward_with(encoder: Encoder, head: Head | None) -> Forward:
    if head is None:
        return lambda rows, prompt_length: encoder.run(rows)
    return lambda rows, prompt_length: [head(states, prompt_length) for states in encoder.run(rows)]


class TokenizedSentences(SentenceModel):
    """Tokenizes by itself, as the model's recipe says that the library would."""

    def __init__(self, tokenizer: TextTokenizer, recipe: Recipe, forward: Forward, runtime: str) -> None:
        self._tokenizer, self._forward = tokenizer, forward
        self.runtime, self.limit = runtime, tokenizer.limit
        self.prompts, self.default_prompt, self.truncate_dim = (
            recipe.prompts,
            recipe.default_prompt,
            recipe.truncate_dim,
        )
        self.activation = activations.named(recipe.activation) or activations.identity

    def read_texts(self, texts: Sequence[str], prompt: str, route: str | None) -> list[Reading]:
        prompt_length = self._prompt_length(prompt) if prompt else 0
        rows = map(self._tokenizer.row, self._tokenizer.ids([prompt + text for text in texts]))
        return [_reading(index, row, whole, prompt_length) for index, (row, whole) in enumerate(rows)]

    def read_pairs(self, pairs: Sequence[tuple[str, str]], prompt: str, document_limit: int | None) -> list[Reading]:
        queries = self._tokenizer.ids([prompt + query for query, _ in pairs])
        documents = self._tokenizer.ids([document for _, document in pairs])
        readings = []
        for index, (query, document) in enumerate(zip(queries, documents, strict=True)):
            kept = document[:document_limit]
            row, whole = self._tokenizer.row(query, kept)
            readings.append(_reading(index, row, whole + len(document) - len(kept), 0))
        return readings

    def run(self, items: Sequence[Item]) -> list[Array]:
        prompt_length: Any = items[0].kind
        return self._forward([item.data for item in items], prompt_length)

    def _prompt_length(self, prompt: str) -> int:
        ids = self._tokenizer.row(self._tokenizer.ids([prompt])[0])[0].ids
        return len(ids) - 1 if ids and ids[-1] in self._tokenizer.facts.special_ids else len(ids)


def _reading(index: int, row: Row, whole: int, prompt_length: int) -> Reading:
    return Reading(Item(max(len(row.ids), 1), row, index, prompt_length), len(row.ids), whole)
