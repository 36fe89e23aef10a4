"""The function that every server runs, and the batching that it has been told to try."""

import os

BATCH = int(os.environ.get("BATCH", "1"))
WAIT_MS = int(os.environ.get("WAIT_MS", "0"))
PORT = os.environ.get("PORT", "")

LEXICON = {"good": 1, "great": 2, "fine": 0.5, "poor": -1, "awful": -2, "slow": -0.5, "the": 0, "and": 0}


def sentiments(texts: list[str]) -> list[float]:
    """It is cheap, so that the servers are what is measured."""
    return [sum(LEXICON.get(word, 0) for word in words) / len(words) for words in map(str.split, texts)]
