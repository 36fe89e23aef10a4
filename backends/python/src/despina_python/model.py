"""The backend: one `TritonPythonModel` object per instance."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Awaitable, Sequence
from inspect import isawaitable
from typing import Any

from despina.backend import (
    BatchError,
    ConfigError,
    Context,
    Error,
    InvalidArgument,
    Request,
    RequestModel,
    Response,
    is_shared,
)
from despina_python.errors import TritonModelException, explain, without_our_frames
from despina_python.helpers import using_decoupled_model_transaction_policy
from despina_python.loop import Loop
from despina_python.program import Program
from despina_python.request import ReceivedRequest
from despina_python.response import InferenceResponse
from despina_python.scope import running
from despina_python.tensorrt_llm import chat_properties

_CPU_ONLY = "FORCE_CPU_ONLY_INPUT_TENSORS"


class PythonModel(RequestModel):
    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        if context.parameters.get(_CPU_ONLY, "yes") not in ("yes", "no"):
            raise ConfigError(f"Incorrect value for {_CPU_ONLY}: it must be 'yes' or 'no'", f"parameters[{_CPU_ONLY}]")
        if not context.auto_complete:
            return context.config
        program = Program(context)
        config = program.complete(context.config)
        # The first instance takes it over, which saves a second round of imports.
        _spare_programs(context).append(program)
        return config

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.accepts_device_tensors = context.parameters.get(_CPU_ONLY) == "no"
        self._loop = Loop(context.instance)
        self._thread_loop = None
        if threading.current_thread() is not threading.main_thread():
            # On Triton a model has the main thread, where `asyncio.get_event_loop()` needs no preparation.
            self._thread_loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._thread_loop)
        try:
            self._initialize(context)
        except BaseException:
            self._close_loops()
            raise

    def _initialize(self, context: Context) -> None:
        try:
            self._program = _spare_programs(context).pop()
        except IndexError:
            self._program = Program(context)
        self._scope = self._program.scope
        self._scope.context = context
        self._scope.decoupled = using_decoupled_model_transaction_policy(context.config)
        with self._program.loading():
            self.instance = self._program.model_class()
            if hasattr(self.instance, "initialize"):
                self._wait(self.instance.initialize(_arguments(context)))
        if not callable(getattr(self.instance, "execute", None)):
            raise InvalidArgument(f"Python model {context.file} does not implement `execute` method.")
        if hasattr(self.instance, "is_ready"):
            self.ready = self._is_ready  # type: ignore[method-assign]
        self._scope.serving = True

    def execute(self, requests: Sequence[Request]) -> Sequence[Response | None] | None:
        scope = self._scope
        batch = []
        for request in requests:
            batch.append(ReceivedRequest(request, scope))
        if not scope.isolated:
            running.set(scope)
        try:
            # A list of its own, since some models consume the one that they are given.
            result = self.instance.execute(batch.copy())
            if type(result) is not list and isawaitable(result):
                if scope.decoupled:
                    self._loop.start(self._overlap(result, batch))
                    return None
                result = self._wait(result)
            return self._conclude(batch, result)
        except BaseException as exception:
            raise self._failure(batch, exception) from None

    async def _overlap(self, call: Awaitable[object], batch: list[ReceivedRequest]) -> None:
        try:
            self._conclude(batch, await call)
        except BaseException as exception:
            still_open = [each._request for each in batch if each._sender is None or each._sender._owed]
            error = self._failure(batch, exception)
            for request in still_open:
                with contextlib.suppress(Error):
                    request.fail(error)

    def _conclude(self, batch: list[ReceivedRequest], result: object) -> list[Response | None]:
        """Check what `execute` returned, and see to the requests for which it returned no response."""
        if result is None:
            result = [None] * len(batch)
        elif self._scope.decoupled:
            raise _Misuse(
                f"Python model '{self.context.instance}' is using the decoupled mode and the execute function must "
                "return None."
            )
        if not isinstance(result, list):
            raise _Misuse(f"Expected a list in the execute return, found type '{type(result)}'.")
        if len(result) != len(batch):
            raise _Misuse(
                "Number of InferenceResponse objects do not match the number of InferenceRequest objects. "
                f"InferenceRequest(s) size is:{len(batch)}, and InferenceResponse(s) size is:{len(result)}"
            )
        responses: list[Response | None] = []
        plain, copy = True, not self._scope.isolated
        for request in batch:
            response = result[len(responses)]
            if type(response) is InferenceResponse and request._sender is None and not request._rescheduled:
                responses.append(response._export(copy))
            else:
                plain = False
                responses.append(self._export(request, response))
        if not plain:
            _settle_senders(batch, responses)
        return responses

    def _export(self, request: ReceivedRequest, response: object) -> Response | None:
        if response is None:
            return None
        if request._rescheduled or (request._sender is not None and request._sender._sent):
            which = "rescheduled request" if request._rescheduled else "a request that its sender answered"
            raise _Misuse(
                f"Expected a None object in the execute function return list for {which}, "
                f"found type '{type(response)}'."
            )
        if not isinstance(response, InferenceResponse):
            raise _Misuse(
                "Expected an 'InferenceResponse' object in the execute function return list, "
                f"found type '{type(response)}'."
            )
        return response._export(not self._scope.isolated)

    def _failure(self, batch: list[ReceivedRequest], exception: BaseException) -> Error:
        for request in batch:
            sender = request.get_response_sender()
            sender._closed = True
            sender._release()
        shared = is_shared(self.context, [request._request for request in batch])
        message = str(exception) if isinstance(exception, _Misuse) else explain(exception, with_text=not shared)
        self.context.logger.error("execute failed", exc_info=without_our_frames(exception))
        return BatchError(f"Failed to process the request(s) for model '{self.context.instance}', message: {message}")

    def _is_ready(self) -> bool:
        try:
            with self._program.loading():
                answer = self._wait(self.instance.is_ready())
        except Error as error:
            self.context.logger.error("is_ready failed: %s", error.message)
            return False
        if not isinstance(answer, bool):
            self.context.logger.error("is_ready must return a bool, not %s", type(answer).__name__)
        return answer is True

    def metadata(self) -> dict[str, Any]:
        try:
            return chat_properties(self.instance)
        except Exception as error:
            # A tokenizer of an unknown kind costs only the chat route.
            self.context.logger.warning("the chat template could not be read from the model's tokenizer: %r", error)
            return {}

    def close(self) -> None:
        self._loop.settle()
        self._scope.serving = False
        try:
            if hasattr(self.instance, "finalize"):
                with self._program.loading():
                    self._wait(self.instance.finalize())
        finally:
            self._close_loops()
            self._program.unload()

    def _close_loops(self) -> None:
        self._loop.close()
        if self._thread_loop is not None and not self._thread_loop.is_running():
            asyncio.set_event_loop(None)
            self._thread_loop.close()

    def _wait(self, result: Any) -> Any:
        """The result of a method that may be `async def`."""
        if not isawaitable(result):
            return result
        value, exception = self._loop.start(_outcome(result)).result()
        if exception is not None:
            raise exception
        return value


def _settle_senders(batch: list[ReceivedRequest], responses: list[Response | None]) -> None:
    for request, response in zip(batch, responses, strict=True):
        if response is None:
            # From here on, the sender ends the request if the model lets go of it.
            sender = request.get_response_sender()
            if request._rescheduled and sender._owed:
                sender._release()
                request._flags = request.flags()  # The next pass clears them in the server's record.
                request._request.reschedule()
        elif request._sender is not None:
            request._sender._closed = True
            request._sender._release()


class _Misuse(TritonModelException):
    """`execute` returned something that it must not."""


async def _outcome(call: Awaitable[object]) -> tuple[object, BaseException | None]:
    # Passed as a value, an exception gains none of the futures' frames.
    try:
        return await call, None
    except BaseException as exception:
        return None, exception


def _spare_programs(context: Context) -> list[Program]:
    return context.shared("programs", list)


def _arguments(context: Context) -> dict[str, str]:
    return {
        "model_config": json.dumps(context.config),
        "model_name": context.name,
        "model_version": str(context.version),
        "model_repository": str(context.path.parent),
        "model_instance_name": context.instance,
        "model_instance_kind": context.device.kind,
        "model_instance_device_id": str(context.device.index),
    }
