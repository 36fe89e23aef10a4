"""A tokenizer and a network, whichever runtime has that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from despina.backend import Array
from despina_huggingface.tokens import Row, TextTokenizer

Network = Callable[[dict[str, Array]], Array]
"""From a padded batch to its logits or hidden states, in FP32. Start and end logits share the last axis."""


@dataclass(frozen=True)
class Encoder:
    tokenizer: TextTokenizer
    network: Network
    runtime: str

    def run(self, rows: Sequence[Row]) -> list[Array]:
        """Each row's result, without its padding."""
        results = self.network(self.tokenizer.pad(rows))
        if results.ndim == 2:
            return list(results)
        return [result[: len(row.ids)] for row, result in zip(rows, results, strict=True)]
