"""MiniLM-L6 as a Triton user would configure it, and real texts of mixed length for it."""

import functools
import random
import re
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from benchmarks import workloads
from benchmarks.workloads import Sample, tensor
from examples import weights

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
OUTPUT = "last_hidden_state"
SIGNATURE = "".join(tensor("input", name, [-1], "INT64") for name in INPUTS) + tensor("output", OUTPUT, [-1, 384])
SIGNATURE += "max_batch_size: 64\n"
TEXTS = 400
QUERY_WORDS = (2, 10)
_BLOCK = 16


@functools.cache
def sentences() -> list[Sample]:
    return _samples(prose())


@functools.cache
def queries() -> list[Sample]:
    """Text as short as a search query: the first few words of each sentence."""
    counts = random.Random(0)
    return _samples([" ".join(text.split()[: counts.randint(*QUERY_WORDS)]) for text in prose()])


def lengths(samples: list[Sample]) -> str:
    tokens = sorted(inputs["input_ids"].size for inputs, _ in samples)
    return f"{tokens[0]} to {tokens[-1]} tokens, median {tokens[len(tokens) // 2]}"


def prose() -> list[str]:
    """Real prose that needs no download: a sample of the language reference that comes with Python."""
    paragraphs = {text for topic in topics.values() for text in topic.split("\n\n") if re.match(r"[A-Z].*\w \w", text)}
    split = (re.split(r"(?<=[a-z)”][.?]) (?=[A-Z])", " ".join(text.split())) for text in paragraphs)
    return random.Random(0).sample(sorted({part for parts in split for part in parts if part[-1] == "."}), TEXTS)


def _samples(texts: list[str]) -> list[Sample]:
    """Every 16 in a row span all the lengths, so a contender that gets through fewer of them has no easier work."""
    tokenizer = Tokenizer.from_file(str(weights.minilm_tokenizer()))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    by_length = sorted(map(tokenizer.encode, texts), key=len)
    chance, count = random.Random(0), len(texts) // _BLOCK
    blocks = [chance.sample(by_length[start::count], _BLOCK) for start in chance.sample(range(count), count)]
    session = workloads.session(weights.minilm_onnx())
    samples: list[Sample] = []
    for tokens in (tokens for block in blocks for tokens in block):
        columns = (tokens.ids, tokens.attention_mask, tokens.type_ids)
        inputs = {name: np.array([column], np.int64) for name, column in zip(INPUTS, columns, strict=True)}
        samples.append((inputs, {OUTPUT: session.run([OUTPUT], inputs)[0]}))
    return samples
