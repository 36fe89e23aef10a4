"""Requests for each text task of the backend `huggingface`, as JSON. A row's answer must not depend on the others.

The tokenizer is real, and the network is a table of random numbers.
"""

import json
import string

import numpy as np
import tokenizers
from stress.fuzz.mutations import WORDS as ODD_WORDS
from stress.fuzz.mutations import change_value

from despina.backend import InvalidArgument
from despina_huggingface.encoder import Encoder
from despina_huggingface.recipe import Recipe
from despina_huggingface.sentences import TokenizedSentences, forward_with
from despina_huggingface.signatures import signature_of
from despina_huggingface.tasks.answers import QuestionAnswering
from despina_huggingface.tasks.classification import TextClassification, ZeroShotClassification
from despina_huggingface.tasks.entities import TokenClassification
from despina_huggingface.tasks.similarity import Embedding, Rerank
from despina_huggingface.tokens import TextTokenizer, TokenizerFacts

LIMIT = 32
LETTERS = string.ascii_lowercase + string.digits
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 3)).astype(np.float32)
CONFIG = {"id2label": {"0": "O", "1": "B-X", "2": "I-X"}}
RECIPE = Recipe({"query": "q: ", "document": ""}, "", None, False, None, "torch.nn.Sigmoid")


def encoder(width, for_each_token):
    def network(inputs):
        assert inputs["input_ids"].shape[1] <= LIMIT
        values = TABLE[inputs["input_ids"], :width] * inputs["attention_mask"][..., None].astype(np.float32)
        return values if for_each_token else values.sum(1)

    vocabulary = {word: at for at, word in enumerate(WORDS)}
    definition = tokenizers.BertWordPieceTokenizer(vocabulary).to_str()
    return Encoder(
        TextTokenizer(definition, TokenizerFacts(LIMIT, 0, 1, [0, 1, 2, 3], True, False, False)), network, ""
    )


def sentences(width):
    made = encoder(width, False)
    return TokenizedSentences(made.tokenizer, RECIPE, forward_with(made, None), "")


TASKS = {
    "embedding": Embedding(sentences(3)),
    "rerank": Rerank(sentences(1)),
    "text-classification": TextClassification(encoder(3, False), CONFIG),
    "zero-shot-classification": ZeroShotClassification(encoder(3, False), CONFIG),
    "token-classification": TokenClassification(encoder(3, True), CONFIG),
    "question-answering": QuestionAnswering(encoder(2, True), CONFIG),
}


def seeds():
    texts = ["Ada was born", "in 東京, 1815 " * 6]
    for task, inputs, parameters in (
        ("embedding", {"text": texts}, {"prompt_name": "query", "dimensions": 2, "normalize": True}),
        ("embedding", {"text": texts[:1]}, {"prompt": "a", "truncate": False}),
        ("rerank", {"query": ["who", "a"], "document": texts}, {"max_document_tokens": 9, "activation": "none"}),
        ("text-classification", {"text": texts, "text_pair": ["", "b"]}, {"truncate": True}),
        ("zero-shot-classification", {"text": texts, "labels": ["a", "b"]}, {"hypothesis_template": "is {}"}),
        ("token-classification", {"text": texts}, {"aggregation_strategy": "max"}),
        ("question-answering", {"question": ["who", "a"], "context": texts}, {"max_answer_len": 3}),
    ):
        yield json.dumps([task, inputs, parameters]).encode()


def mutate(data, chance):
    try:
        name, columns, parameters = json.loads(data)
        if chance.random() < 0.5:
            parameters = change_value(parameters, chance)
        else:
            texts = chance.choice(list(columns.values()))
            texts[chance.randrange(len(texts))] = " ".join(chance.choices(ODD_WORDS, k=chance.randrange(4)))
    except (AttributeError, IndexError, KeyError, RecursionError, TypeError, ValueError):
        return None
    return json.dumps([name, columns, parameters]).encode()


def answer(task, inputs, parameters):
    work = task.split(inputs, parameters)
    for item in work.items:
        (item.result,) = task.run([item])
    outputs = work.finish()
    assert {len(tensor) for tensor in outputs.values()} == {work.rows}
    return outputs


def check(data):
    try:
        name, columns, parameters = json.loads(data)
        task, specs = TASKS[name], signature_of(name, 3).inputs
        inputs = {
            spec.name: np.array([[text.encode(errors="surrogatepass")] for text in columns[spec.name]], object)
            for spec in specs
            if not spec.optional or spec.name in columns
        }
        # The frontends pass on only such values.
        json.dumps(parameters, ensure_ascii=False).encode()
        if not all(isinstance(value, (str, int, float)) for value in parameters.values()):
            return "no request"
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return "no request"
    try:
        outputs = answer(task, inputs, parameters)
    except InvalidArgument:
        return "refused"
    assert list(outputs) == [spec.name for spec in signature_of(name, 3).outputs]
    for key, alone in answer(task, {key: tensor[-1:] for key, tensor in inputs.items()}, parameters).items():
        np.testing.assert_array_equal(alone, outputs[key][-1:])
    return "accepted"
