"""The responses to a call that one model makes to another."""

import collections
import functools
import threading
from collections.abc import Generator

from despina.backend import Call, Response
from despina_python.errors import TritonModelException
from despina_python.janitor import janitor
from despina_python.response import InferenceResponse, from_server


class ResponseIterator:
    """A decoupled call's responses as they arrive, once each. The last may be empty, and carry only the end."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._responses = call.responses()
        self._started = self._ended = False
        janitor.watch(self)

    def __iter__(self) -> "ResponseIterator":
        if self._ended:
            # Triton would give them again, and a loop that silently found nothing would compute a wrong answer.
            raise TritonModelException(
                "the responses of a decoupled call can be read only once; to read them again, keep list(responses)"
            )
        return self

    def __next__(self) -> InferenceResponse:
        self._started = janitor.busy = True
        response = next(self._responses)
        if response.final:
            self._ended = True
            self._responses.close()
            janitor.forget(self)
        return from_server(response)

    def cancel(self) -> None:
        """Ask the other model to stop. Responses that it has already sent still arrive."""
        self._call.cancel()

    def __del__(self) -> None:
        # Unread responses hold the other model back. A stream left half-way is cancelled, and one that was never
        # looked at was started for its effects, so it runs to its end.
        if not self._ended:
            janitor.forget(self)
            janitor.later(self._responses.close if self._started else functools.partial(_drain, self._responses))


def _drain(responses: Generator[Response, None, None]) -> None:
    threading.Thread(target=collections.deque, args=(responses, 0), name="unread stream", daemon=True).start()
