"""Runs a request's choices on a model. Each is a call of its own, so `n` works with any model."""

import asyncio
import codecs
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from despina import Call, Error, Response
from despina.backend import Array
from despina_openai.logprobs import Position, read_logprobs
from despina_openai.markers import Scanner
from despina_openai.sampling import SamplingOptions
from despina_openai.schema import Generation, Object
from despina_openai.target import Target

_OUTPUTS = ("text_output", "finish_reason", "num_input_tokens", "num_output_tokens")
_REASONS = {b"length": "length", b"content_filter": "content_filter", b"None": None, b"": None}


@dataclass
class Piece:
    """New text for one choice. Its last piece has a `reason`."""

    index: int
    text: str = ""
    logprobs: list[Position] = field(default_factory=list)
    reason: str | None = None


class GenerationJob:
    """Owns the model calls of one `Chat` or `Completion`, turns their responses into pieces, and counts tokens."""

    def __init__(
        self,
        target: Target,
        request: Generation,
        options: SamplingOptions,
        prompts: Sequence[str],
        prefix: str,
        images: Sequence[str] = (),
    ) -> None:
        self._target = target
        self._options = options
        self._n = request.n
        self._id = f"{prefix}-{uuid.uuid4().hex}"
        self._envelope = {"id": self._id, "created": int(time.time()), "model": target.id}
        self._report_usage = bool(request.stream_options and request.stream_options.include_usage)
        wanted = (*_OUTPUTS, "logprobs") if "logprobs" in options.values else _OUTPUTS
        self._outputs = [name for name in wanted if name in target.outputs]
        switches = {f"return_{name}": name in self._outputs for name in (*_OUTPUTS, "logprobs")}
        switches["exclude_input_in_output"] = True
        switches["stream"] = target.decoupled and (request.stream or bool(options.stops))
        common = {name: target.tensor(name, [on]) for name, on in switches.items() if name in target.inputs}
        if images:
            common["image"] = target.tensor("image", list(images))
        self._inputs = [common | self._own_inputs(prompt, turn) for prompt in prompts for turn in range(request.n)]
        self.choices = len(self._inputs)
        self._prompt_tokens = [0] * len(prompts)
        self._completion_tokens = 0

    def _own_inputs(self, prompt: str, turn: int) -> dict[str, Array]:
        target, values = self._target, dict(self._options.values)
        if turn and values.get("seed", -1) != -1:
            # Each choice gets its own seed, or all would be the same. To vLLM, -1 means no seed.
            values["seed"] = (values["seed"] + turn) % 2**63
        inputs = {"text_input": target.tensor("text_input", [prompt])}
        for name in [name for name in values if target.has_number_input(name)]:
            if (value := values.pop(name)) is not None:
                inputs[name] = target.tensor(name, [value])
        if "sampling_parameters" in target.inputs:
            inputs["sampling_parameters"] = target.tensor("sampling_parameters", [msgspec.json.encode(values)])
        return inputs

    def whole(self, kind: str, choices: list[Object]) -> Object:
        counted = {"num_input_tokens", "num_output_tokens"} <= {*self._outputs}
        return {**self._envelope, "object": kind, "choices": choices, **({"usage": self._usage()} if counted else {})}

    def chunk(self, kind: str, choice: Object) -> Object:
        usage = {"usage": None} if self._report_usage else {}
        return {**self._envelope, "object": kind, "choices": [choice], **usage}

    def closing_chunks(self, kind: str) -> list[Object]:
        return [self.whole(kind, [])] if self._report_usage else []

    def _usage(self) -> Object:
        read = sum(self._prompt_tokens)
        return {
            "prompt_tokens": read,
            "completion_tokens": self._completion_tokens,
            "total_tokens": read + self._completion_tokens,
        }

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        """Closing it cancels the calls that are still open."""
        calls: list[Call] = []
        try:
            for inputs in self._inputs:
                calls.append(self._target.call(inputs, self._outputs, self._id))
            streams = [self._follow(index, call) for index, call in enumerate(calls)]
            async with contextlib.aclosing(streams[0] if len(streams) == 1 else _merge(streams)) as merged:
                async for piece in merged:
                    yield piece
        finally:
            for call in calls:
                call.cancel()

    async def gathered(self) -> list[Piece]:
        """Each choice as one piece."""
        wholes = [Piece(index) for index in range(self.choices)]
        async with contextlib.aclosing(self.pieces()) as pieces:
            async for piece in pieces:
                whole = wholes[piece.index]
                whole.text += piece.text
                whole.logprobs += piece.logprobs
                whole.reason = piece.reason
        return wholes

    async def _follow(self, index: int, call: Call) -> AsyncGenerator[Piece, None]:
        # A model may cut its text inside a character.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        stops, reason = Scanner(self._options.stops), None
        async for response in call:
            self._count(index, response)
            if reason is not None:
                continue
            reason = self._reason(response)
            text = stops.feed(decoder.decode(_first(response, "text_output", b""), reason is not None))
            logprobs = read_logprobs(_first(response, "logprobs", b"null"), self._target.name)
            if stops.found:
                call.cancel()
                yield Piece(index, text, logprobs, "stop")
                return
            if text or logprobs or reason:
                yield Piece(index, text + stops.held if reason else text, logprobs, reason)
        if reason is None:
            yield Piece(index, stops.held + decoder.decode(b"", True), reason="stop")

    def _count(self, index: int, response: Response) -> None:
        prompt = index // self._n
        self._prompt_tokens[prompt] = int(_first(response, "num_input_tokens", 0)) or self._prompt_tokens[prompt]
        self._completion_tokens += int(_first(response, "num_output_tokens", 0))

    def _reason(self, response: Response) -> str | None:
        reason = _first(response, "finish_reason", b"")
        if reason in (b"abort", b"error"):
            raise Error(f"model '{self._target.name}' ended its answer with '{reason.decode()}'")
        return _REASONS.get(reason, "stop")


def _first(response: Response, name: str, default: Any) -> Any:
    tensor = response.outputs.get(name)
    return default if tensor is None or not tensor.size else tensor.flat[0]


async def _merge(streams: Sequence[AsyncGenerator[Piece, None]]) -> AsyncGenerator[Piece, None]:
    # Bounded, so that a slow client holds the model back.
    queue: asyncio.Queue[Piece | Exception | None] = asyncio.Queue(len(streams))

    async def pump(stream: AsyncGenerator[Piece, None]) -> None:
        try:
            async for piece in stream:
                await queue.put(piece)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in streams:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
