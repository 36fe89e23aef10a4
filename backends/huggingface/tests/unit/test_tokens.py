"""Cutting and joining lists of ids gives what the tokenizer itself would."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from despina_huggingface.tokens import TextTokenizer, TokenizerFacts, windows

WORDS = ["[CLS]", "[SEP]", *"abcdefghijklmnopqrstuvwxyz"]
PROCESSORS = {
    "bert": processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0)),
    "roberta": processors.RobertaProcessing(("[SEP]", 1), ("[CLS]", 0)),
    "none": None,
}


def make(processor):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = PROCESSORS[processor]
    return tokenizer


def text(words):
    return " ".join(WORDS[2 : 2 + words])


@pytest.mark.parametrize("processor", PROCESSORS)
@given(st.integers(0, 20), st.none() | st.integers(0, 20), st.integers(6, 15), st.booleans())
def test_a_row(processor, first, second, limit, left):
    reference, texts = make(processor), [text(words) for words in (first, second) if words is not None]
    tokenizer = TextTokenizer(reference.to_str(), TokenizerFacts(limit, 0, None, [], True, left, False))
    row, whole = tokenizer.row(*tokenizer.ids(texts))
    assert whole == len(reference.encode(*texts))
    reference.enable_truncation(limit, direction="left" if left else "right")
    assert row == ((expected := reference.encode(*texts)).ids, expected.type_ids)


@given(st.integers(0, 26), st.integers(4, 9), st.integers(0, 3))
def test_windows(words, size, overlap):
    encoding = make("none").encode(text(words))
    ids = encoding.ids
    encoding.truncate(size, overlap)
    expected = [each.ids for each in (encoding, *encoding.overflowing)]
    assert [ids[start:end] for start, end in windows(words, size, overlap)] == expected
