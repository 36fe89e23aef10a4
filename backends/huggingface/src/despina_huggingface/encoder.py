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
    end_token: int | None = None
    """Set for a network such as BART, whose head finds each row's state by counting these in the whole batch."""

    def run(self, rows: Sequence[Row]) -> list[Array]:
        """Each row's result, without its padding."""
        if self.end_token is None:
            return self._run_together(rows)
        # With unequal counts PyTorch raises, but its ONNX form gives a row its neighbour's state.
        groups: dict[int, list[int]] = {}
        for place, row in enumerate(rows):
            groups.setdefault(row.ids.count(self.end_token), []).append(place)
        results: dict[int, Array] = {}
        for places in groups.values():
            results.update(zip(places, self._run_together([rows[place] for place in places]), strict=True))
        return [results[place] for place in range(len(rows))]

    def _run_together(self, rows: Sequence[Row]) -> list[Array]:
        results = self.network(self.tokenizer.pad(rows))
        if results.ndim == 2:
            return list(results)
        return [result[: len(row.ids)] for row, result in zip(rows, results, strict=True)]
