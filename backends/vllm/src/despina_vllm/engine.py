"""One vLLM engine, and a request's way through it."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import pydantic
from vllm.exceptions import GenerationError, GracefulHTTPError, RetryableRequestError, VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from despina.backend import Array, Context, Error, InvalidArgument, Request, Unavailable, suggest
from despina_vllm import hub, inputs, outputs, rope
from despina_vllm.files import locate, read_object
from despina_vllm.metrics import Exporter
from despina_vllm.options import engine_arguments
from despina_vllm.properties import properties
from despina_vllm.sampling import read_sampling
from despina_vllm.signature import EXTRAS

Answers = AsyncGenerator[tuple[dict[str, Array], bool], None]
"""Each response's outputs, and whether it is the last."""


class Engine:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._numbers = itertools.count()
        self._warn = functools.cache(functools.partial(context.logger.warning, "%s"))
        report = context.parameter("REPORT_CUSTOM_METRICS", True)
        try:
            options = read_object(context.file)
            if commit := context.parameters.get(hub.COMMIT):
                options = hub.hold(options, commit)
            arguments = engine_arguments(options, context)
            rope.merge_overrides(arguments)
            self._adapters = _adapters(context) if arguments.enable_lora else {}
            report = report and not arguments.disable_log_stats
            loggers: list[Any] = [functools.partial(Exporter, context=context)] if report else []
            self._llm = AsyncLLM.from_engine_args(arguments, stat_loggers=loggers)
        except pydantic.ValidationError as error:
            # Its own message quotes every argument, and one may be a token.
            faults = "; ".join(": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
            raise InvalidArgument(f"vLLM refused {context.file}: {faults}") from None
        except (ValueError, TypeError, OSError, VLLMClientError) as error:
            raise InvalidArgument(f"vLLM refused {context.file}: {error}") from None
        except RuntimeError as error:
            raise Error(f"vLLM failed to start, and printed the cause to the server's output: {error}") from None

    async def start(self) -> dict[str, Any]:
        """Returns the model's properties."""
        for name, adapter in self._adapters.items():
            # An adapter that fails to load during a step would take the engine with it.
            try:
                await self._llm.add_lora(adapter)
            except Exception as error:
                raise InvalidArgument(f"cannot load LoRA adapter '{name}' from {adapter.lora_path}: {error}") from None
        return properties(self._llm, await self._llm.get_supported_tasks(), self._adapters)

    @property
    def dead(self) -> bool:
        return self._llm.errored

    def close(self) -> None:
        self._llm.shutdown()

    def answer(self, request: Request) -> Answers:
        """Closing the result, or cancelling the task that reads it, aborts the request in the engine."""
        extras = {name for name in EXTRAS if inputs.switch(request, f"return_{name}")}
        return (self._embed if "embedding_request" in request.inputs else self._complete)(request, extras)

    async def _complete(self, request: Request, extras: set[str]) -> Answers:
        stream = inputs.switch(request, "stream")
        exclude = inputs.switch(request, "exclude_input_in_output", default=stream)
        if stream and not exclude:
            raise InvalidArgument("When streaming, `exclude_input_in_output` = False is not allowed.")
        prompt = inputs.prompt(request)
        if (largest := max(prompt.get("prompt_token_ids", [0]))) >= self._llm.model_config.get_vocab_size():
            raise InvalidArgument(f"token id {largest} is not in the vocabulary of model '{self._context.name}'")
        start = "" if exclude else prompt["prompt"] if "prompt" in prompt else self._decode(prompt["prompt_token_ids"])
        if inputs.has_images(request):
            if not self._llm.model_config.supports_multimodal_inputs:
                raise InvalidArgument(f"model '{self._context.name}' takes no images")
            prompt["multi_modal_data"] = {"image": await asyncio.to_thread(inputs.images, request)}
        with _translated():
            sampling = read_sampling(inputs.sampling_options(request), stream, self._warn)
            if "prompt_logprobs" not in extras and sampling.params.prompt_logprobs is not None:
                self._warn("sampling option 'prompt_logprobs' is ignored without the input 'return_prompt_logprobs'")
                sampling.params.prompt_logprobs = None
            completions = outputs.Completions(sampling.params.n, start, extras)
            adapter = self._adapter(sampling.adapter)
            results = self._llm.generate(
                await self._render(prompt, sampling.tokenization, generating=True),
                sampling.params,
                self._name(request),
                lora_request=adapter,
                priority=self._priority(request),
            )
            async with contextlib.aclosing(results):
                first = True
                async for result in results:
                    tensors = completions.tensors(result)
                    if first:
                        first, tensors = False, tensors | outputs.about_prompt(result, extras, self._decode)
                    yield tensors, result.finished

    def _decode(self, ids: list[int]) -> str:
        """A model that was loaded without its tokenizer has no text."""
        tokenizer = self._llm.tokenizer
        return "" if tokenizer is None else tokenizer.decode(ids, skip_special_tokens=False)

    async def _embed(self, request: Request, extras: set[str]) -> Answers:
        prompt, params = inputs.embedding_request(request)
        with _translated():
            sampling = read_sampling(inputs.sampling_options(request), False, self._warn)
            results = self._llm.encode(
                await self._render(prompt, sampling.tokenization, generating=False),
                params,
                self._name(request),
                lora_request=self._adapter(sampling.adapter),
                priority=self._priority(request),
            )
            async for result in results:
                yield outputs.embedding(result, extras), result.finished

    async def _render(self, prompt: Any, tokenization: dict[str, Any], *, generating: bool) -> Any:
        renderer = self._llm.renderer
        try:
            params = renderer.default_cmpl_tok_params.with_kwargs(**tokenization)
            if generating and "truncate_prompt_tokens" in tokenization:
                # Keep the end, and room for an answer. An embedding keeps its start and its special tokens.
                params = dataclasses.replace(params, truncation_side="left", max_output_tokens=1)
            (rendered,) = await renderer.render_cmpl_async([prompt], params)
        except (ValueError, AssertionError, RuntimeError) as error:
            # How models' processors refuse, say, an image that has no placeholder in the text.
            raise InvalidArgument(f"vLLM cannot process the prompt: {error}") from None
        return rendered

    def _name(self, request: Request) -> str:
        """Callers may reuse an id, and vLLM may not."""
        return f"{next(self._numbers)}-{request.id[:64]!r}"

    def _priority(self, request: Request) -> int:
        return min(request.priority, 2**31 - 1) if self._llm.scheduler_config.policy == "priority" else 0

    def _adapter(self, name: str | None) -> LoRARequest | None:
        if name is None or name in self._adapters:
            return None if name is None else self._adapters[name]
        if not self._adapters:
            raise InvalidArgument("LoRA feature is not enabled; it needs enable_lora, and adapters in multi_lora.json")
        hint = suggest(name, self._adapters) or f"; it has {', '.join(self._adapters)}"
        raise InvalidArgument(f"LoRA {name!r:.80} is not supported by model '{self._context.name}'{hint}")


def _adapters(context: Context) -> dict[str, LoRARequest]:
    file = context.path / "multi_lora.json"
    adapters = {}
    for number, (name, path) in enumerate(read_object(file).items(), 1):
        if not path or not isinstance(path, str):
            raise InvalidArgument(f"{file}: adapter {name!r:.80} must be a path")
        adapters[name] = LoRARequest(name, number, locate(path, context.path))
    return adapters


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except VLLMClientError as error:
        raise InvalidArgument(f"{error!s:.1000}") from None
    except GracefulHTTPError as error:
        raise Unavailable(error.message) from None
    except RetryableRequestError as error:
        raise Unavailable(str(error)) from None
    except GenerationError as error:
        raise Error(f"vLLM failed: {error}") from None
    except EngineDeadError:
        raise Unavailable("vLLM's engine has died, and is being restarted") from None
    except EngineGenerateError as error:
        if isinstance(error.__cause__, ValueError):
            raise InvalidArgument(f"{error.__cause__!s:.1000}") from None
        raise Error(f"vLLM failed: {error.__cause__!r}") from None
