"""`/v1/chat/completions`."""

import contextlib
from collections.abc import AsyncGenerator

from despina import Client
from despina_openai import logprobs, tools
from despina_openai.calls import ContentParser
from despina_openai.errors import Refusal
from despina_openai.generation import GenerationJob, Piece
from despina_openai.sampling import SamplingOptions
from despina_openai.schema import ChatRequest, Object, parse
from despina_openai.target import Target
from despina_openai.template import Template

_CHUNK = "chat.completion.chunk"


class Chat:
    """One request, checked when it is made. The route then calls `chunks` if it is to `stream`, or else `whole`."""

    def __init__(self, client: Client, body: bytes, trace: str) -> None:
        self._request = request = parse(body, ChatRequest)
        self.stream = request.stream
        if request.store:
            raise Refusal("the server stores no completions", "store")
        if request.top_logprobs is not None and not request.logprobs:
            raise Refusal("'top_logprobs' needs 'logprobs' to be true", "top_logprobs")
        target = Target(client, request.model, trace)
        options = SamplingOptions(target, request, default_length=None)
        if request.max_completion_tokens is not None:
            if request.max_tokens not in (None, request.max_completion_tokens):
                raise Refusal("'max_tokens' and 'max_completion_tokens' disagree", "max_tokens")
            options.demand("max_tokens", request.max_completion_tokens, "max_completion_tokens")
        if request.logprobs:
            options.ask_logprobs(request.top_logprobs or 0)
        # The template writes the special tokens that the model needs.
        options.hint("add_special_tokens", False)
        template = Template(target, with_tools=bool(request.tools))
        self._new_parser = tools.arrange(request, target, template, options)
        prompt, images = template.render(request)
        self._job = GenerationJob(target, request, options, [prompt], "chatcmpl", images)

    async def whole(self) -> Object:
        choices = []
        for piece in await self._job.gathered():
            parser = self._new_parser()
            delta = parser.feed(piece.text, last=True)
            message = {"role": "assistant", "content": None if parser.called else "", "refusal": None, **delta}
            for call in delta.get("tool_calls", ()):
                del call["index"]
            choices.append({**self._choice(piece, parser), "message": message})
        return self._job.whole("chat.completion", choices)

    async def chunks(self) -> AsyncGenerator[Object, None]:
        parsers: dict[int, ContentParser] = {}
        async with contextlib.aclosing(self._job.pieces()) as pieces:
            async for piece in pieces:
                delta: Object = {}
                if piece.index not in parsers:
                    parsers[piece.index], delta = self._new_parser(), {"role": "assistant"}
                parser = parsers[piece.index]
                delta |= parser.feed(piece.text, last=piece.reason is not None)
                if delta or piece.logprobs or piece.reason:
                    yield self._job.chunk(_CHUNK, {**self._choice(piece, parser), "delta": delta})
        for chunk in self._job.closing_chunks(_CHUNK):
            yield chunk

    def _choice(self, piece: Piece, parser: ContentParser) -> Object:
        request = self._request
        return {
            "index": piece.index,
            "logprobs": logprobs.for_chat(piece.logprobs, request.top_logprobs or 0) if request.logprobs else None,
            "finish_reason": "tool_calls" if parser.called and piece.reason == "stop" else piece.reason,
        }
