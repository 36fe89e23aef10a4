"""`/v1/completions`."""

import contextlib
from collections.abc import AsyncGenerator

from despina import Client
from despina_openai import logprobs
from despina_openai.errors import Refusal
from despina_openai.generation import GenerationJob, Piece
from despina_openai.sampling import SamplingOptions, constraint
from despina_openai.schema import MAX_CHOICES, CompletionRequest, Object, parse
from despina_openai.target import Target

_KIND = "text_completion"


class Completion:
    """One request, checked when it is made. The route then calls `chunks` if it is to `stream`, or else `whole`."""

    def __init__(self, client: Client, body: bytes, trace: str) -> None:
        self._request = request = parse(body, CompletionRequest)
        self.stream = request.stream
        self._prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
        if len(self._prompts) * request.n > MAX_CHOICES:
            raise Refusal(f"the prompts times 'n' may be at most {MAX_CHOICES}", "n")
        if request.suffix:
            raise Refusal("'suffix' is not supported; write the model's own markers into the prompt", "suffix")
        if request.best_of not in (None, request.n):
            raise Refusal("'best_of' is supported only if it equals 'n'", "best_of")
        if request.echo and request.logprobs is not None:
            raise Refusal("'echo' cannot go with 'logprobs', since models report none for the prompt", "echo")
        target = Target(client, request.model, trace)
        options = SamplingOptions(target, request, default_length=16)
        if request.logprobs is not None:
            options.ask_logprobs(request.logprobs)
        if (shape := constraint(request.response_format)) is not None:
            options.demand("structured_outputs", shape, "response_format")
        self._job = GenerationJob(target, request, options, self._prompts, "cmpl")
        self._offsets: dict[int, int] = {}

    async def whole(self) -> Object:
        return self._job.whole(_KIND, [self._choice(piece) for piece in await self._job.gathered()])

    async def chunks(self) -> AsyncGenerator[Object, None]:
        async with contextlib.aclosing(self._job.pieces()) as pieces:
            async for piece in pieces:
                yield self._job.chunk(_KIND, self._choice(piece))
        for chunk in self._job.closing_chunks(_KIND):
            yield chunk

    def _choice(self, piece: Piece) -> Object:
        request, index = self._request, piece.index
        echo = self._prompts[index // request.n] if request.echo and index not in self._offsets else ""
        offset = self._offsets.get(index, 0)
        self._offsets[index] = offset + sum(len(position[0].text) for position in piece.logprobs)
        return {
            "index": index,
            "text": echo + piece.text,
            "logprobs": None if request.logprobs is None else logprobs.for_completion(piece.logprobs, offset),
            "finish_reason": piece.reason,
        }
