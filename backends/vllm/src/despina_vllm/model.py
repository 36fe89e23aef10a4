"""The backend. vLLM is imported only once the worker has been given its device."""

import asyncio
import contextlib
import gc
import importlib.util
import os
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from despina.backend import Context, InvalidArgument, Request, StreamModel, Unavailable, suggest
from despina_vllm import hub, placement, signature
from despina_vllm.files import read_object

# The health check is always on. The others belong to the worker, or to the OpenAI routes.
_PARAMETERS = (
    *("REPORT_CUSTOM_METRICS", "ENABLE_VLLM_HEALTH_CHECK", "EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS"),
    *("chat_template", "tool_call_format", hub.COMMIT),
)
_WATCH_SECONDS = 0.2


class VllmModel(StreamModel):
    @classmethod
    def can_use_gpu(cls) -> bool:
        return placement.has_gpu_build()

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        options = read_object(context.file)
        if not options.get("model"):
            # vLLM would download a model of its own choosing.
            raise InvalidArgument(f"{context.file} needs 'model': a folder, or a model's id on Hugging Face")
        for name in context.parameters.keys() - _PARAMETERS:
            context.logger.warning("parameter '%s' has no effect on a vLLM model%s", name, suggest(name, _PARAMETERS))
        config = signature.complete(context)
        placement.place(config, options)
        placement.set_variables()
        if hub.COMMIT not in context.parameters and (commit := hub.current_commit(options, context.path)):
            config["parameters"] = {**config["parameters"], hub.COMMIT: {"string_value": commit}}
        return config

    def __init__(self, context: Context) -> None:
        if importlib.util.find_spec("vllm") is None:
            raise Unavailable(
                "vLLM is not installed; install the backend with its 'runtime' extra, "
                "or set the parameter EXECUTION_ENV_PATH to an environment that has vLLM"
            )
        placement.prepare_process(context)
        from despina_vllm.engine import Engine

        self._engine = Engine(context)
        super().__init__(context)
        try:
            self._properties = asyncio.run_coroutine_threadsafe(self._engine.start(), self.loop).result()
        except BaseException:
            self._engine.close()
            raise
        self._watcher = asyncio.run_coroutine_threadsafe(self._watch(), self.loop)
        # A full collection would walk all that vLLM imports, and stall every stream meanwhile.
        gc.freeze()

    async def generate(self, request: Request) -> AsyncGenerator[Mapping[str, Any], None]:
        last = None
        async with contextlib.aclosing(self._engine.answer(request)) as answers:
            async for outputs, final in answers:
                if final:
                    last = outputs
                else:
                    yield outputs
        if last is not None:
            # Triton's clients look for the final flag on the last text, not after it.
            request.send(last, final=True)

    async def _watch(self) -> None:
        """Ending the worker is what frees a dead engine's memory, and has the server start another."""
        while not self._engine.dead:
            await asyncio.sleep(_WATCH_SECONDS)
        self.context.logger.error("vLLM's engine has died, so its worker ends")
        await asyncio.sleep(_WATCH_SECONDS)  # For open requests to hear why.
        os._exit(1)

    def ready(self) -> bool:
        return not self._engine.dead

    def metadata(self) -> dict[str, Any]:
        return self._properties

    def close(self) -> None:
        self._watcher.cancel()
        # The loop ends the watcher before anything that is queued after this.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self.loop).result()
        self._engine.close()
        super().close()
