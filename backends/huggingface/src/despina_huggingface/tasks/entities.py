"""Entities, as the token classification pipeline of Transformers groups them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from despina.backend import Array
from despina_huggingface.activations import softmax
from despina_huggingface.batching import Item
from despina_huggingface.tasks import base
from despina_huggingface.tasks.base import Tensors, Work
from despina_huggingface.tasks.classification import EncoderTask
from despina_huggingface.tokens import windows

Entity = dict[str, Any]


class _Span(NamedTuple):
    """A token or a word, with its probability for each label."""

    text: str
    start: int
    end: int
    scores: Array


class TokenClassification(EncoderTask):
    """A text past the model's limit is read in overlapping windows, as with the pipeline's `stride`."""

    def split(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Work:
        chosen = base.read_parameters(parameters, aggregation_strategy=("simple", "first", "max", "average"))
        texts = base.read_texts(inputs, "text")
        template = self.tokenizer.single
        size, skipped = self.tokenizer.limit - template.specials, template.start_of_last()
        items, tokens = [], []
        for row, text in enumerate(texts):
            encoding = self.tokenizer.located(text)
            ids, offsets = encoding.ids, np.array(encoding.offsets, np.int32)
            for start, end in windows(len(ids), size, min(128, self.tokenizer.limit // 4)):
                filled = template.fill(ids[start:end])
                items.append(Item(max(len(filled.ids), 1), filled, row))
                tokens.append(offsets[start:end])

        def finish() -> dict[str, Array]:
            found: list[list[list[Entity]]] = [[] for _ in texts]
            counts = [0] * len(texts)
            for item, offsets in zip(items, tokens, strict=True):
                own = slice(skipped, skipped + len(offsets))
                words = self._words(texts[item.row], item.data.ids[own], offsets, softmax(item.result[own]))
                found[item.row].append(self._entities(self._units(words, chosen["aggregation_strategy"])))
                counts[item.row] += len(item.data.ids)
            entities = [each[0] if len(each) == 1 else _without_overlaps(each) for each in found]
            return {"entities": base.json_column(entities), "tokens": base.column(counts, np.int32)}

        return Work(len(texts), items, finish)

    def _words(self, text: str, ids: list[int], offsets: Array, scores: Array) -> list[list[_Span]]:
        backend = self.tokenizer.backend
        marks_subwords = bool(getattr(backend.model, "continuing_subword_prefix", None))
        words: list[list[_Span]] = []
        for token_id, (start, end), own in zip(ids, offsets.tolist(), scores, strict=True):
            token = str(backend.id_to_token(token_id))
            continues = (
                len(token) != end - start if marks_subwords else start > 0 and " " not in text[start - 1 : start + 1]
            )
            if token_id == self.tokenizer.facts.unknown_id:
                token, continues = text[start:end], False
            if not (continues and words):
                words.append([])
            words[-1].append(_Span(token, start, end, own))
        return words

    def _units(self, words: list[list[_Span]], strategy: str) -> list[_Span]:
        """What gets one label: each token, or each word."""
        if strategy == "simple":
            return [token for word in words for token in word]
        units = []
        for word in words:
            if strategy == "average":
                scores = np.mean([token.scores for token in word], axis=0)
            else:
                scores = (word[0] if strategy == "first" else max(word, key=lambda token: token.scores.max())).scores
            units.append(_Span(self._join(word), word[0].start, word[-1].end, scores))
        return units

    def _entities(self, units: list[_Span]) -> list[Entity]:
        groups: list[tuple[str, list[_Span]]] = []
        last_tag = None
        for unit in units:
            label = self.labels[unit.scores.argmax()]
            tag = label[2:] if label.startswith(("B-", "I-")) else label
            if tag != last_tag or label.startswith("B-"):
                groups.append((label.split("-", 1)[-1], []))
            groups[-1][1].append(unit)
            last_tag = tag
        return [
            {
                "entity_group": name,
                "score": base.shortest(np.mean([unit.scores.max() for unit in group])),
                "word": self._join(group),
                "start": group[0].start,
                "end": group[-1].end,
            }
            for name, group in groups
            if name != "O"
        ]

    def _join(self, spans: list[_Span]) -> str:
        decoder, tokens = self.tokenizer.backend.decoder, [span.text for span in spans]
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))


def _without_overlaps(by_window: list[list[Entity]]) -> list[Entity]:
    """Of two windows' entities that overlap, the longer stays, or else the surer."""
    kept: list[Entity] = []
    for entity in sorted((entity for found in by_window for entity in found), key=lambda entity: entity["start"]):
        if kept and kept[-1]["start"] <= entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        else:
            kept.append(entity)
    return kept
