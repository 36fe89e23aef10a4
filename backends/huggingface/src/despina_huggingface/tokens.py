"""Turns texts into a model's rows. Each text is tokenized once, whole, and then cut and joined as lists of ids.

The tokenizer could cut by itself, but it would not say how long a text was, and would read a query again for each of
its documents.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from despina.backend import Array

_PARALLEL_CHARACTERS = 65536
"""Longer lists are read text by text, since the tokenizer's threads serve the whole process in order of arrival."""


@dataclass(frozen=True)
class TokenizerFacts:
    """What Transformers keeps beside a tokenizer, as plain data."""

    limit: int
    """The most tokens in a row, with the special ones."""
    pad_id: int
    unknown_id: int | None
    special_ids: list[int]
    has_type_ids: bool
    cuts_left: bool
    splits_special_tokens: bool


class Row(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class _Template:
    """The special tokens around one text or two, as the tokenizer adds them to a sample."""

    def __init__(self, sample: Any) -> None:
        self.parts: list[tuple[int | None, int, int]] = []
        """For each special token, None with its id and type. For each text, its number, with its type last."""
        for text, token, type_id in zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True):
            if text is None or not self.parts or self.parts[-1][0] != text:
                self.parts.append((text, token, type_id))
        self.specials = sum(text is None for text, _, _ in self.parts)

    def fill(self, *texts: list[int]) -> Row:
        row = Row([], [])
        for text, token, type_id in self.parts:
            ids = [token] if text is None else texts[text]
            row.ids.extend(ids)
            row.type_ids.extend([type_id] * len(ids))
        return row

    def start_of_last(self, *lengths: int) -> int:
        """Where the last text starts in a row, given the lengths of those before it."""
        before = self.parts[: [text for text, _, _ in self.parts].index(len(lengths))]
        return sum(1 if text is None else lengths[text] for text, _, _ in before)


class TextTokenizer:
    def __init__(self, definition: str, facts: TokenizerFacts) -> None:
        self.definition = definition
        """The content of a tokenizer.json."""
        self.facts = facts
        self.limit = facts.limit
        self.backend = tokenizers.Tokenizer.from_str(definition)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = facts.splits_special_tokens
        self.single = _Template(self.backend.encode("a"))
        self.pair = _Template(self.backend.encode("a", "a"))

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens. A text that is repeated is read once."""
        distinct = list(dict.fromkeys(texts))
        groups = [distinct] if sum(map(len, distinct)) <= _PARALLEL_CHARACTERS else [[text] for text in distinct]
        found = [
            each.ids for group in groups for each in self.backend.encode_batch_fast(group, add_special_tokens=False)
        ]
        by_text = dict(zip(distinct, found, strict=True))
        return [by_text[text] for text in texts]

    def located(self, text: str) -> Any:
        """An encoding with the tokens' offsets and words, and no special tokens."""
        # Unlike `encode`, this releases the GIL.
        return self.backend.encode_batch([text], add_special_tokens=False)[0]

    def cut(self, ids: list[int], length: int) -> list[int]:
        return ids[max(len(ids) - length, 0) :] if self.facts.cuts_left else ids[:length]

    def row(self, first: list[int], second: list[int] | None = None) -> tuple[Row, int]:
        """A row, cut as the tokenizer's `longest_first` would, and the length that it had before."""
        if second is None:
            room = self.limit - self.single.specials
            return self.single.fill(self.cut(first, room)), len(first) + self.single.specials
        whole, room = len(first) + len(second) + self.pair.specials, self.limit - self.pair.specials
        if whole > self.limit:
            shorter = min(len(first), len(second), room // 2)
            kept = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
            first, second = self.cut(first, kept[0]), self.cut(second, kept[1])
        return self.pair.fill(first, second), whole

    def pad(self, rows: Sequence[Row]) -> dict[str, Array]:
        """A batch's inputs. Padding goes on the right, where it moves no token's position."""
        shape = len(rows), max(1, *(len(row.ids) for row in rows))
        ids, mask = np.full(shape, self.facts.pad_id, np.int64), np.zeros(shape, np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self.facts.has_type_ids:
            inputs["token_type_ids"] = np.zeros(shape, np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row.ids)] = row.ids
            mask[index, : len(row.ids)] = 1
            if self.facts.has_type_ids:
                inputs["token_type_ids"][index, : len(row.ids)] = row.type_ids
        return inputs


def windows(length: int, size: int, overlap: int) -> Iterator[tuple[int, int]]:
    """The start and end of each window over a text's tokens, as the tokenizer's `stride` makes them."""
    for start in range(0, max(length - overlap, 1), size - overlap):
        yield start, min(start + size, length)
