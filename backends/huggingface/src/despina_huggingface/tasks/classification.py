"""Text and zero-shot classification, as the pipelines of Transformers give them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import Array, InvalidArgument, quote
from despina_huggingface import activations
from despina_huggingface.batching import Item
from despina_huggingface.encoder import Encoder
from despina_huggingface.settings import labels_of
from despina_huggingface.tasks import base
from despina_huggingface.tasks.base import Task, Tensors, Work

MAX_LABELS = 1000
MAX_PAIRS = 32768


class EncoderTask(Task):
    """A task whose items are rows of tokens, and whose results are their logits."""

    def __init__(self, encoder: Encoder, config: dict[str, Any]) -> None:
        self.encoder, self.tokenizer, self.runtime = encoder, encoder.tokenizer, encoder.runtime
        self.config, self.labels = config, labels_of(config)

    def run(self, items: Sequence[Item]) -> list[Any]:
        return self.encoder.run([item.data for item in items])

    def properties(self) -> dict[str, Any]:
        return {"max_tokens": self.tokenizer.limit}


class TextClassification(EncoderTask):
    def split(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Work:
        chosen = base.read_parameters(parameters, truncate=False)
        firsts = self.tokenizer.ids(base.read_texts(inputs, "text"))
        seconds: list[list[int] | None] = [None] * len(firsts)
        if "text_pair" in inputs:
            texts = base.read_texts(inputs, "text_pair")
            # To the library, an empty `text_pair` is none.
            seconds = [ids if text else None for text, ids in zip(texts, self.tokenizer.ids(texts), strict=True)]
        rows, lengths = zip(*(self.tokenizer.row(*pair) for pair in zip(firsts, seconds, strict=True)), strict=True)
        base.check_lengths(lengths, self.tokenizer.limit, chosen["truncate"])
        items = [Item(max(len(row.ids), 1), row, index) for index, row in enumerate(rows)]
        counts = base.usage([len(row.ids) for row in rows], [length > self.tokenizer.limit for length in lengths])
        activation = activations.of_classifier(self.config, len(self.labels))
        return Work(
            len(items), items, lambda: {"scores": activation(np.array([each.result for each in items])), **counts}
        )


class ZeroShotClassification(EncoderTask):
    """Asks a model of entailment, for each label, whether the text implies a sentence made from it."""

    def split(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Work:
        chosen = base.read_parameters(
            parameters, multi_label=False, hypothesis_template="This example is {}.", truncate=True
        )
        if "{}" not in (template := chosen["hypothesis_template"]):
            raise InvalidArgument(f"parameter 'hypothesis_template' is {quote(template)}, with no {{}} for the label")
        texts = base.read_texts(inputs, "text")
        count = inputs["labels"].size // len(texts)
        if not 1 <= count <= MAX_LABELS or count * len(texts) > MAX_PAIRS:
            limits = f"a text takes 1 to {MAX_LABELS:,}, and a request {MAX_PAIRS:,} in all"
            raise InvalidArgument(f"input 'labels' has {count:,} labels for each text; {limits}")
        labels = base.read_texts(inputs, "labels")
        base.check_total(sum(len(template) + template.count("{}") * len(label) for label in labels))
        hypotheses = self.tokenizer.ids([template.replace("{}", label) for label in labels])
        limit, specials = self.tokenizer.limit, self.tokenizer.pair.specials
        items, lengths = [], []
        for row, premise in enumerate(self.tokenizer.ids(texts)):
            own = hypotheses[row * count : (row + 1) * count]
            if (longest := max(map(len, own)) + specials) >= limit:
                message = f"a label makes {longest} tokens without the text, and the model reads at most {limit}"
                raise base.in_row(InvalidArgument(message), row, len(texts))
            lengths.append(len(premise) + longest)
            # Pairs are joined only when they run, since all of them together can be a thousand times the request.
            items += [Item(min(len(premise) + len(each) + specials, limit), (premise, each), row) for each in own]
        base.check_lengths(lengths, limit, chosen["truncate"])

        def finish() -> dict[str, Array]:
            scores = self._scores(np.array([item.result for item in items]).reshape(len(texts), count, -1), chosen)
            ranked = [
                [
                    {"label": labels[row * count + at], "score": base.shortest(own[at])}
                    for at in np.argsort(-own, kind="stable")
                ]
                for row, own in enumerate(scores)
            ]
            tokens = np.array([item.length for item in items]).reshape(len(texts), count).sum(1).tolist()
            return {"scores": base.json_column(ranked), **base.usage(tokens, [length > limit for length in lengths])}

        return Work(len(texts), items, finish)

    def run(self, items: Sequence[Item]) -> list[Any]:
        tokenizer = self.tokenizer
        room = tokenizer.limit - tokenizer.pair.specials
        pairs = (item.data for item in items)
        return self.encoder.run(
            [tokenizer.pair.fill(tokenizer.cut(premise, room - len(label)), label) for premise, label in pairs]
        )

    def _scores(self, logits: Array, chosen: dict[str, Any]) -> Array:
        entails = next((at for at, label in enumerate(self.labels) if label.lower().startswith("entail")), -1)
        if chosen["multi_label"] or logits.shape[1] == 1:
            contradicts = -1 if entails == 0 else 0
            return activations.softmax(logits[..., [contradicts, entails]])[..., 1]
        return activations.softmax(logits[..., entails])
