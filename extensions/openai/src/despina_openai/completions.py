"""`/v1/completions`."""

import contextlib
from collections.abc import AsyncGenerator

from despina import Client
from despina_openai import logprobs
from despina_openai.errors import Refusal
from despina_openai.generation import GenerationJob, Piece, Prompt
from despina_openai.sampling import SamplingOptions, constraint
from despina_openai.schema import MAX_CHOICES, CompletionRequest, Object, parse
from despina_openai.target import Target

_KIND = "text_completion"


class Completion:
    """One request, checked when it is made. The route then calls `chunks` if it is to `stream`, or else `whole`."""

    def __init__(self, client: Client, body: bytes, trace: str) -> None:
        self._request = request = parse(body, CompletionRequest)
        self.stream = request.stream
        prompts = _prompts(request)
        if len(prompts) * request.n > MAX_CHOICES:
            raise Refusal(f"the prompts times 'n' may be at most {MAX_CHOICES}", "n")
        if request.suffix:
            raise Refusal("'suffix' is not supported; write the model's own markers into the prompt", "suffix")
        if request.best_of not in (None, request.n):
            raise Refusal("'best_of' is supported only if it equals 'n'", "best_of")
        if request.max_tokens == 0 and not request.echo:
            raise Refusal("'max_tokens' may be 0 only with 'echo'", "max_tokens")
        target = Target(client, request.model, trace)
        options = SamplingOptions(target, request, default_length=16)
        if isinstance(prompts[0], list):
            if "prompt_token_ids" not in target.inputs:
                message = f"model '{target.name}' takes texts, not token ids: it has no input 'prompt_token_ids'"
                raise Refusal(message, "prompt")
            if request.echo:
                target.need_output("prompt_text", "echo")
        if request.logprobs is not None:
            if request.echo:
                options.ask_prompt_logprobs(request.logprobs)
            options.ask_logprobs(request.logprobs)
        if (shape := constraint(request.response_format)) is not None:
            options.demand("structured_outputs", shape, "response_format")
        self._job = GenerationJob(target, request, options, prompts, "cmpl", echo=request.echo)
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
        index = piece.index
        echo = None if index in self._offsets else self._job.echoes.get(index)
        start = "" if echo is None else echo.text
        offset = self._offsets.get(index, len(start))
        self._offsets[index] = offset + sum(len(position[0].text) for position in piece.logprobs)
        columns = None
        if self._request.logprobs is not None:
            columns = logprobs.for_completion(piece.logprobs, offset)
            if echo is not None:
                columns = {key: it + columns[key] for key, it in logprobs.for_prompt(echo.logprobs, start).items()}
        return {"index": index, "text": start + piece.text, "logprobs": columns, "finish_reason": piece.reason}


def _prompts(request: CompletionRequest) -> list[Prompt]:
    if isinstance(request.prompt, str):
        return [request.prompt]
    if len(set(map(type, request.prompt))) > 1:
        raise Refusal("'prompt' must be a text, a list of texts, a list of token ids, or a list of those", "prompt")
    prompts: list[Prompt] = [item for item in request.prompt if not isinstance(item, int)]
    return prompts or [[item for item in request.prompt if isinstance(item, int)]]
