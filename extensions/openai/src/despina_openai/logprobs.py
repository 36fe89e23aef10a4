"""From a model's outputs `logprobs` and `prompt_logprobs` to OpenAI's two forms."""

from collections.abc import Sequence

import msgspec

from despina import Error
from despina_openai.schema import Object


class Candidate(msgspec.Struct):
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    decoded_token: str | None = None

    @property
    def text(self) -> str:
        return self.decoded_token or ""


Position = list[Candidate]
"""The chosen token, then the likeliest others."""

# How many characters of a prompt may be passed over to find its next token. Tokens that are parts of characters do not
# always spell them.
_UNSPELT = 16
_DECODER = msgspec.json.Decoder(list[dict[str, Candidate]] | None)


def read_logprobs(data: bytes, output: str, model: str) -> list[Position]:
    try:
        return [list(position.values()) for position in _DECODER.decode(data) or () if position]
    except msgspec.MsgspecError as error:
        raise Error(f"output '{output}' of model '{model}' does not follow the text convention: {error}") from None


def for_chat(positions: Sequence[Position], alternatives: int) -> Object:
    def token(candidate: Candidate) -> Object:
        return {"token": candidate.text, "logprob": candidate.logprob, "bytes": list(candidate.text.encode())}

    content = [{**token(it[0]), "top_logprobs": list(map(token, _ranked(it)[:alternatives]))} for it in positions]
    return {"content": content, "refusal": None}


def for_completion(positions: Sequence[Position], offset: int) -> Object:
    """`offset` is where the first of these tokens starts in the choice's text."""
    offsets = []
    for position in positions:
        offsets.append(offset)
        offset += len(position[0].text)
    return _columns(positions, offsets)


def for_prompt(positions: Sequence[Position], text: str) -> Object:
    """A token that is not in the `text`, such as one that the tokenizer has added, takes no room in it."""
    offsets, offset = [], 0
    for position in positions:
        token = position[0].text
        if not offset and not text.startswith(token):
            token = token.lstrip()  # Some tokenizers put a space before the first word.
        start = text.find(token, offset, offset + len(token) + _UNSPELT)
        offsets.append(max(start, offset))
        if start >= 0:
            offset = start + len(token)
    return _columns(positions, offsets)


def _columns(positions: Sequence[Position], offsets: list[int]) -> Object:
    return {
        "tokens": [position[0].text for position in positions],
        "token_logprobs": [position[0].logprob for position in positions],
        "top_logprobs": list(map(_by_text, positions)),
        "text_offset": offsets,
    }


def _by_text(position: Position) -> dict[str, float | None] | None:
    """Tokens can share a text, as parts of characters do. The likeliest stands for them."""
    if position[0].logprob is None:
        return None
    found: dict[str, float | None] = {}
    for candidate in _ranked(position):
        found.setdefault(candidate.text, candidate.logprob)
    return found


def _ranked(position: Position) -> Position:
    return sorted(position, key=lambda candidate: -(candidate.logprob or 0))
