"""Runs a request's choices on a model. Each is a call of its own, so `n` works with any model."""

import asyncio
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
_REASONS = {b"length": "length", b"timeout": "length", b"content_filter": "content_filter", b"None": None, b"": None}

Prompt = str | list[int]
"""A text, or its token ids."""


@dataclass
class Piece:
    """New text for one choice. Its last piece has a `reason`."""

    index: int
    text: str = ""
    logprobs: list[Position] = field(default_factory=list)
    reason: str | None = None


@dataclass
class Echo:
    """A choice's prompt, as its model read it."""

    text: str
    logprobs: list[Position]


class GenerationJob:
    """Owns the model calls of one `Chat` or `Completion`, turns their responses into pieces, and counts tokens."""

    def __init__(
        self,
        target: Target,
        request: Generation,
        options: SamplingOptions,
        prompts: Sequence[Prompt],
        prefix: str,
        images: Sequence[str] = (),
        echo: bool = False,
    ) -> None:
        """With `echo`, `echoes` has each choice's prompt by the time of its first piece."""
        self.echoes: dict[int, Echo] = {}
        self._echoed = prompts if echo else ()
        self._target = target
        self._options = options
        self._n = request.n
        self._id = f"{prefix}-{uuid.uuid4().hex}"
        self._envelope = {"id": self._id, "created": int(time.time()), "model": target.id}
        self._report_usage = bool(request.stream_options and request.stream_options.include_usage)
        # No model can be asked for no tokens, so it makes one, which is dropped.
        self._prompt_only = options.values.get("max_tokens") == 0
        wanted = dict.fromkeys(_OUTPUTS, True)
        wanted |= {name: name in options.values for name in ("logprobs", "prompt_logprobs")}
        wanted["prompt_text"] = any(isinstance(prompt, list) for prompt in self._echoed)
        self._outputs = [name for name, on in wanted.items() if on and name in target.outputs]
        switches = {f"return_{name}": name in self._outputs for name in wanted}
        switches["exclude_input_in_output"] = True
        switches["stream"] = target.decoupled and (request.stream or bool(options.stops))
        switches = {target.dialect.input_for(name): on for name, on in switches.items()}
        common = {name: target.tensor(name, [on]) for name, on in switches.items() if name in target.inputs}
        if images:
            common["image"] = target.tensor("image", list(images))
        self._inputs = [common | self._own_inputs(prompt, turn) for prompt in prompts for turn in range(request.n)]
        self.choices = len(self._inputs)
        self._prompt_tokens = [0] * len(prompts)
        self._completion_tokens = 0

    def _own_inputs(self, prompt: Prompt, turn: int) -> dict[str, Array]:
        target, values = self._target, dict(self._options.values)
        if turn and values.get("seed", -1) != -1:
            # Each choice gets its own seed, or all would be the same. To vLLM, -1 means no seed.
            values["seed"] = (values["seed"] + turn) % 2**63
        if self._prompt_only:
            values["max_tokens"] = 1
        inputs = {"text_input": target.tensor("text_input", [prompt if isinstance(prompt, str) else ""])}
        if isinstance(prompt, list):
            inputs["prompt_token_ids"] = target.tensor("prompt_token_ids", prompt)
        for option in [option for option in values if target.has_number_input(option)]:
            if (value := target.dialect.value_for(option, values.pop(option))) is not None:
                name = target.dialect.input_for(option)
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
        reader, stops, reason = self._target.dialect.reader(), Scanner(self._options.stops), None
        async for response in call:
            self._count(index, response)
            if self._echoed and index not in self.echoes:
                self.echoes[index] = self._echo(self._echoed[index // self._n], response)
            if reason is not None or self._prompt_only:
                continue
            reason = self._reason(response)
            text = stops.feed(reader.feed(_first(response, "text_output", b""), reason is not None))
            logprobs = self._logprobs(response, "logprobs")
            if stops.found:
                call.cancel()
                yield Piece(index, text, logprobs, "stop")
                return
            if text or logprobs or reason:
                yield Piece(index, text + stops.held if reason else text, logprobs, reason)
        if self._echoed and index not in self.echoes:
            self.echoes[index] = self._echo(self._echoed[index // self._n], Response())
        if reason is None:
            yield Piece(index, stops.held + reader.feed(b"", True), reason="length" if self._prompt_only else "stop")

    def _echo(self, prompt: Prompt, first: Response) -> Echo:
        for name in ("prompt_text", "prompt_logprobs"):
            if name in self._outputs and name not in first.outputs:
                raise Error(f"model '{self._target.name}' did not send its output '{name}' with its first response")
        text = prompt if isinstance(prompt, str) else _first(first, "prompt_text", b"").decode(errors="replace")
        return Echo(text, self._logprobs(first, "prompt_logprobs"))

    def _logprobs(self, response: Response, output: str) -> list[Position]:
        return read_logprobs(_first(response, output, b"null"), output, self._target.name)

    def _count(self, index: int, response: Response) -> None:
        prompt = index // self._n
        self._prompt_tokens[prompt] = int(_first(response, "num_input_tokens", 0)) or self._prompt_tokens[prompt]
        if not self._prompt_only:
            self._completion_tokens += int(_first(response, "num_output_tokens", 0))

    def _reason(self, response: Response) -> str | None:
        reason = _first(response, "finish_reason", b"")
        if reason in (b"abort", b"cancelled", b"error"):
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
