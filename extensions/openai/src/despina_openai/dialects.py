"""The two ways in which text models name their inputs and send their text: vLLM's and TensorRT-LLM's."""

import codecs
from collections.abc import Container
from typing import Any


class NewText:
    """Reads a stream in which each response has only what is new. A model may cut its text inside a character."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, data: bytes, last: bool) -> str:
        return self._decoder.decode(data, last)


class TextSoFar(NewText):
    """Reads a stream in which each response has the whole text so far."""

    def __init__(self) -> None:
        self._text = ""
        self._passed = 0

    def feed(self, data: bytes, last: bool) -> str:
        self._text = data.decode(errors="replace") or self._text
        # A character that is not complete yet shows as U+FFFD, until a later response replaces it.
        settled = self._text if last else self._text.rstrip("\ufffd")
        new = settled[self._passed :]
        self._passed += len(new)
        return new


class Dialect:
    """The text convention, which follows the vLLM backend. The rest of this package uses its names."""

    reader = NewText

    def input_for(self, name: str) -> str:
        """The input that carries a switch or a sampling option."""
        return name

    def value_for(self, name: str, value: Any) -> Any:
        """An option's value as the model takes it, or None to leave the option out."""
        return value

    def defaults(self, length: int | None) -> dict[str, Any]:
        """Options to send if the request has none, because the model's own defaults are not OpenAI's."""
        return {}


class TensorRTLLM(Dialect):
    """The Python model that TensorRT-LLM ships for Triton.

    Its input for stop strings is not used: the library matches them as tokens, and so misses some. The server cuts the
    text instead.
    """

    reader = TextSoFar
    _SWITCHES = {"stream": "streaming", "exclude_input_in_output": "sampling_param_exclude_input_from_output"}  # noqa: RUF012
    # The model has no way to ask for the rest of the context, but the library lowers a limit that is past its end.
    _WHOLE_CONTEXT = 1 << 24

    def input_for(self, name: str) -> str:
        return name if name.startswith("return_") else self._SWITCHES.get(name, f"sampling_param_{name}")

    def value_for(self, name: str, value: Any) -> Any:
        if name == "seed":
            return None if value == -1 else value % 2**64
        return max(value, 0) if name == "top_k" else value

    def defaults(self, length: int | None) -> dict[str, Any]:
        # Left to itself, the library ends after 32 tokens, and always takes the likeliest.
        return {"max_tokens": length or self._WHOLE_CONTEXT, "temperature": 1.0}


def dialect_of(inputs: Container[str]) -> Dialect:
    return TensorRTLLM() if "sampling_param_exclude_input_from_output" in inputs else Dialect()
