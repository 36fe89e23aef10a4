"""The backend: calls one function for each request, each batch or each stream."""

import asyncio
import contextlib
import inspect
import itertools
import traceback
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence, Set
from typing import Any

from despina.backend import (
    Array,
    BatchSplitter,
    Cancelled,
    Context,
    Error,
    Request,
    RequestModel,
    Response,
    StreamModel,
)
from despina_function.calls import serve_calls
from despina_function.program import Program, describe_exception
from despina_function.signature import Signature


class FunctionModel(RequestModel):
    """One instance of a function, or of a class with `__call__`."""

    _function: Callable[..., Any]

    @classmethod
    def can_use_gpu(cls) -> bool:
        # The function chooses its own device, so an instance for each GPU would only crowd the first.
        return False

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        program = Program(context)
        with program.loading():
            signature = Signature(program.target, program.options, context.config)
        config = signature.complete(context)
        # The first instance takes it over, so that the file runs only once.
        _spare_programs(context).append(program)
        return config

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        try:
            self._program = program = _spare_programs(context).pop()
        except IndexError:
            self._program = program = Program(context)
        with program.loading():
            self._signature = Signature(program.target, program.options, context.config)
        self._splitter = BatchSplitter(context, self._failure)
        self._tasks = _Tasks(context, self._answer_async) if self._signature.is_async else None
        try:
            with program.loading():
                self._function = self._run(program.target) if inspect.isclass(program.target) else program.target
        except BaseException:
            if self._tasks is not None:
                self._tasks.close()
            raise

    def metadata(self) -> dict[str, Any]:
        return {"plain": self._signature.plain()}

    def close(self) -> None:
        try:
            if inspect.isclass(self._program.target) and hasattr(self._function, "close"):
                self._run(self._function.close)
        finally:
            if self._tasks is not None:
                self._tasks.close()

    def execute(self, requests: Sequence[Request]) -> Sequence[Response | None] | None:
        if not self.context.isolated:
            serve_calls(self.context)
        if self._signature.batched:
            return self._answer_batch(requests)
        if self._tasks is not None:
            self._tasks.execute(requests)
            return None
        return list(map(self._stream if self._signature.streams else self._answer, requests))

    def _run(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        """Call and wait. All the code of an async model runs on its loop, where what it opens must stay."""
        if self._tasks is None:
            result = function(**arguments)
            return asyncio.run(result) if inspect.iscoroutine(result) else result

        async def outcome() -> tuple[Any, BaseException | None]:
            try:
                result = function(**arguments)
                return (await result if inspect.iscoroutine(result) else result), None
            except BaseException as exception:  # `sys.exit()` would stop the loop.
                return None, exception

        result, exception = asyncio.run_coroutine_threadsafe(outcome(), self._tasks.loop).result()
        if exception is not None:
            raise exception
        return result

    def _failure(self, exception: BaseException) -> Error:
        if isinstance(exception, Error):
            return exception
        self.context.logger.error("'%s' raised", self._program.options.name, exc_info=exception)
        return Error(f"model '{self.context.name}' failed: {describe_exception(exception)}")

    # One row at a time.

    def _rows(self, request: Request) -> list[dict[str, Any]]:
        columns = self._signature.read(request.inputs, request.rows)
        return [{name: column[row] for name, column in columns.items()} for row in range(request.rows)]

    def _outputs(self, results: Sequence[Any]) -> dict[str, Array]:
        outputs = self._signature.write(results)
        return outputs if self._signature.batch_axis else {name: tensor[0] for name, tensor in outputs.items()}

    def _answer(self, request: Request) -> Response:
        try:
            return Response(self._outputs([self._function(**row) for row in self._rows(request)]))
        except BaseException as exception:
            return Response(error=self._failure(exception))

    def _stream(self, request: Request) -> Response:
        try:
            with contextlib.closing(self._function(**self._rows(request)[0])) as results:
                for result in results:
                    if request.cancelled:
                        raise Cancelled("the request was cancelled")
                    request.send(self._outputs([result]))
        except BaseException as exception:
            return Response(error=self._failure(exception))
        return Response()

    async def _answer_async(self, request: Request) -> AsyncGenerator[dict[str, Array], None]:
        try:
            rows = self._rows(request)
            if self._signature.streams:
                async with contextlib.aclosing(self._function(**rows[0])) as results:
                    async for result in results:
                        yield self._outputs([result])
            else:
                yield self._outputs([await self._function(**row) for row in rows])
        except BaseException as exception:
            # A function can also get a `CancelledError` from a task of its own, which is then its own failure.
            is_cancellation = isinstance(exception, asyncio.CancelledError) and request.cancelled
            if is_cancellation or isinstance(exception, GeneratorExit):
                raise
            raise self._failure(exception) from None

    # The batched form.

    def _answer_batch(self, requests: Sequence[Request]) -> list[Response]:
        try:
            arguments = self._signature.read_together(requests)
        except Exception:
            return self._answer_valid(requests)
        return self._call_together(requests, arguments)

    def _answer_valid(self, requests: Sequence[Request]) -> list[Response]:
        """Refuse each request that has a bad value, and call the function for the others."""
        refusals: list[Response | None] = []
        valid: list[Request] = []
        arguments: dict[str, list[Any]] = {name: [] for name in self._signature.inputs}
        for request in requests:
            try:
                columns = self._signature.read(request.inputs, request.rows)
            except Error as error:
                refusals.append(Response(error=error))
                continue
            refusals.append(None)
            valid.append(request)
            for name, column in columns.items():
                arguments[name] += column
        answers = iter(self._call_together(valid, arguments) if valid else ())
        return [refusal or next(answers) for refusal in refusals]

    def _call_together(self, requests: Sequence[Request], arguments: dict[str, list[Any]]) -> list[Response]:
        sizes = [request.rows for request in requests]
        try:
            results = _as_list(self._run(self._function, **arguments), sum(sizes))
        except BaseException as exception:
            traceback.clear_frames(exception.__traceback__)
            return self._splitter.answer(requests, exception, self._call_again)
        self._splitter.failed_probes = 0
        return self._split(results, sizes)

    def _call_again(self, requests: Sequence[Request]) -> list[Response]:
        """A part of a failed batch. It is read again, since the function may have changed its arguments in place."""
        sizes = [request.rows for request in requests]
        results = self._run(self._function, **self._signature.read_together(requests))
        return self._split(_as_list(results, sum(sizes)), sizes)

    def _split(self, results: list[Any], sizes: list[int]) -> list[Response]:
        ends = list(itertools.accumulate(sizes))
        spans = list(map(slice, [0, *ends], ends))
        whole = None
        if not any(issubclass(kind, BaseException) for kind in set(map(type, results))):
            with contextlib.suppress(Error):  # Some result is wrong, or their shapes differ.
                whole = self._signature.write(results)
        if whole is None:
            return [self._response_for(results[rows]) for rows in spans]
        responses = [Response() for _ in spans]
        for name, tensor in whole.items():
            for response, rows in zip(responses, spans, strict=True):
                response.outputs[name] = tensor[rows]
        return responses

    def _response_for(self, results: list[Any]) -> Response:
        for result in results:
            if isinstance(result, BaseException):
                return Response(error=self._failure(result))
        try:
            return Response(self._signature.write(results))
        except Error as error:
            return Response(error=error)


class _Tasks(StreamModel):
    """The event loop of an async function, on which each request is a task."""

    def __init__(self, context: Context, answer: Callable[[Request], AsyncGenerator[dict[str, Array], None]]) -> None:
        super().__init__(context)
        self._answer = answer

    def generate(self, request: Request) -> AsyncGenerator[dict[str, Array], None]:
        return self._answer(request)


def _as_list(results: Any, rows: int) -> list[Any]:
    # A DataFrame has the length of its rows, but yields its columns.
    is_table = hasattr(results, "columns")
    if is_table or isinstance(results, (str, bytes, Mapping, Set)) or not hasattr(results, "__len__"):
        raise Error(f"a function with max_batch_size must return a list, not {type(results).__name__}")
    if len(results) != rows:
        raise Error(f"the function returned {len(results)} results for {rows} rows")
    return list(results)


def _spare_programs(context: Context) -> list[Program]:
    return context.shared("programs", list)
