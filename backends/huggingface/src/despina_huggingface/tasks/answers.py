"""Extractive question answering, as the pipeline of Transformers 4 gave it. Transformers 5 has none."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from despina.backend import Array, InvalidArgument
from despina_huggingface.activations import softmax
from despina_huggingface.batching import Item
from despina_huggingface.tasks import base
from despina_huggingface.tasks.base import Tensors, Work
from despina_huggingface.tasks.classification import EncoderTask
from despina_huggingface.tokens import windows

_WINDOW = 384
_OVERLAP = 128
_CANDIDATES = 12
"""How many of a window's best spans count."""


@dataclass
class _Answer:
    text: str
    score: float
    start: int
    end: int


@dataclass(frozen=True)
class _Window:
    item: Item
    skipped: int
    """The tokens before the context."""
    offsets: Array
    """For each token of the context here, its first character and the one after its last."""
    words: Array
    """For each, the number of its word."""


class QuestionAnswering(EncoderTask):
    """A context of any length is read in overlapping windows, each with the whole question."""

    def split(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Work:
        chosen = base.read_parameters(parameters, max_answer_len=15, handle_impossible_answer=False)
        contexts = base.read_texts(inputs, "context")
        questions = self.tokenizer.ids(base.read_texts(inputs, "question"))
        by_row = []
        for row, (question, context) in enumerate(zip(questions, contexts, strict=True)):
            try:
                by_row.append(list(self._windows(question, context, row)))
            except InvalidArgument as error:
                raise base.in_row(error, row, len(contexts)) from None

        def finish() -> dict[str, Array]:
            answers = [_best(context, own, **chosen) for context, own in zip(contexts, by_row, strict=True)]
            return {
                "answer": base.text_column([answer.text for answer in answers]),
                "score": base.column([answer.score for answer in answers], np.float32),
                "start": base.column([answer.start for answer in answers], np.int32),
                "end": base.column([answer.end for answer in answers], np.int32),
                "tokens": base.column([sum(window.item.length for window in own) for own in by_row], np.int32),
            }

        return Work(len(contexts), [window.item for own in by_row for window in own], finish)

    def _windows(self, question: list[int], context: str, row: int) -> Iterator[_Window]:
        encoding, template = self.tokenizer.located(context), self.tokenizer.pair
        if not question or not (ids := encoding.ids):
            raise InvalidArgument(f"input '{'context' if question else 'question'}' has no words")
        length = min(self.tokenizer.limit, _WINDOW)
        size, overlap = length - template.specials - len(question), min(length // 2, _OVERLAP)
        # Windows that hardly advance would multiply the work without bound.
        if len(ids) > size and size < overlap + length // 8:
            most = length - template.specials - overlap - length // 8
            raise InvalidArgument(f"the question has {len(question)} tokens, and with this context the limit is {most}")
        offsets, words = np.array(encoding.offsets, np.int32), np.array(encoding.word_ids, np.int32)
        for start, end in windows(len(ids), size, overlap if len(ids) > size else 0):
            filled = template.fill(question, ids[start:end])
            item = Item(len(filled.ids), filled, row)
            yield _Window(item, template.start_of_last(len(question)), offsets[start:end], words[start:end])


def _best(context: str, parts: list[_Window], max_answer_len: int, handle_impossible_answer: bool) -> _Answer:
    answers: dict[str, _Answer] = {}
    impossible = 1.0
    for window in parts:
        # The first token stands for "no answer here", and shares the probability with the context's.
        places = [0, *range(window.skipped, window.skipped + len(window.words))]
        starts, ends = softmax(window.item.result[places].T)
        impossible = min(impossible, float(starts[0] * ends[0]))
        scores = np.tril(np.triu(np.outer(starts[1:], ends[1:])), min(max_answer_len, len(places)) - 1).ravel()
        best = np.argpartition(-scores, min(_CANDIDATES, len(scores)) - 1)[:_CANDIDATES]
        for index in sorted(best[scores[best] > 0], key=lambda index: -scores[index]):
            first, last = (window.words == window.words[token] for token in divmod(index, len(window.words)))
            start, end = int(window.offsets[first][0, 0]), int(window.offsets[last][-1, 1])
            # Spans with the same words are one answer.
            text = context[start:end]
            answers.setdefault(text.lower(), _Answer(text, 0.0, start, end)).score += float(scores[index])
    none = [_Answer("", impossible, 0, 0)] if handle_impossible_answer or not answers else []
    return max([*answers.values(), *none], key=lambda answer: answer.score)
