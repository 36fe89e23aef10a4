"""From vLLM's results to output tensors."""

from collections.abc import Callable, Collection
from typing import Any

import msgspec
import numpy as np
from vllm.outputs import PoolingRequestOutput, RequestOutput

from despina.backend import Array, Error


class Completions:
    """Element i of every output is completion i, although a step of the engine reports only those that advanced."""

    def __init__(self, count: int, prefix: str, extras: Collection[str]) -> None:
        self._count = count
        self._prefix = prefix
        self._extras = extras
        self._reasons: list[str | None] = [None] * count
        self._totals: list[float | None] = [None] * count

    def tensors(self, result: RequestOutput) -> dict[str, Array]:
        texts, tokens = [self._prefix] * self._count, [0] * self._count
        logprobs: list[Any] = [None] * self._count
        for completion in result.outputs:
            index = completion.index
            if completion.finish_reason == "error":
                raise Error("vLLM failed to complete the request; the server's log has the cause")
            texts[index] += completion.text
            tokens[index] = len(completion.token_ids)
            logprobs[index] = completion.logprobs
            self._reasons[index] = completion.finish_reason
            self._totals[index] = completion.cumulative_logprob
        outputs = {"text_output": _strings(texts)}
        if "finish_reason" in self._extras:
            outputs["finish_reason"] = _strings([str(reason) for reason in self._reasons])
        if "cumulative_logprob" in self._extras:
            outputs["cumulative_logprob"] = np.array(self._totals, np.float32)
        if "logprobs" in self._extras:
            outputs["logprobs"] = np.array([_logprobs(positions) for positions in logprobs], object)
        return outputs | _counts(len(result.prompt_token_ids or ()), tokens, self._extras)


def about_prompt(
    result: RequestOutput, extras: Collection[str], decode: Callable[[list[int]], str]
) -> dict[str, Array]:
    """The outputs that only a request's first response has."""
    ids, outputs = list(result.prompt_token_ids or ()), {}
    if "prompt_text" in extras:
        outputs["prompt_text"] = _strings([decode(ids)])
    if "prompt_logprobs" in extras:
        positions = None
        if result.prompt_logprobs:
            # Nothing predicts the first token, so vLLM has no entry for it.
            positions = [{ids[0]: {"logprob": None, "rank": None, "decoded_token": decode(ids[:1])}}]
            for token, candidates in zip(ids[1:], list(result.prompt_logprobs)[1:], strict=True):
                assert candidates is not None
                positions.append(_position({token: candidates[token], **candidates}))
        outputs["prompt_logprobs"] = np.array([msgspec.json.encode(positions)], object)
    return outputs


def embedding(result: PoolingRequestOutput[Any], extras: Collection[str]) -> dict[str, Array]:
    if result.error is not None:
        raise Error(f"vLLM failed to complete the request: {result.error}")
    vector = np.array([msgspec.json.encode(result.outputs.data.tolist())], object)
    return {"text_output": vector} | _counts(len(result.prompt_token_ids), [0], extras)


def _counts(prompt: int, generated: list[int], extras: Collection[str]) -> dict[str, Array]:
    counts = {"num_input_tokens": [prompt], "num_output_tokens": generated}
    return {name: np.array(values, np.uint32) for name, values in counts.items() if name in extras}


def _strings(texts: list[str]) -> Array:
    return np.array([text.encode() for text in texts], object)


def _logprobs(positions: Any) -> bytes:
    return msgspec.json.encode(None if positions is None else list(map(_position, positions)))


def _position(candidates: Any) -> dict[int, dict[str, Any]]:
    """The chosen token comes first. JSON has no infinity, so -9999 stands for it, as at OpenAI."""
    return {
        token: {"logprob": max(-9999.0, it.logprob), "rank": it.rank, "decoded_token": it.decoded_token}
        for token, it in candidates.items()
    }
