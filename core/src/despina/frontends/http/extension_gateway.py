"""Counts the model calls of an extension's route towards the request that the route is serving."""

import contextvars

from despina.base.errors import Unavailable
from despina.base.gateway import ThreadsafeGateway
from despina.base.records import Callback, Request, Response
from despina.frontends.http.connection import Connection
from despina.frontends.http.head import Head

serving: contextvars.ContextVar[tuple[Connection, Head] | None] = contextvars.ContextVar("serving", default=None)
"""The request that the running task, or the task that started this thread, is answering."""


class ExtensionGateway(ThreadsafeGateway):
    """Such a route names its model in the body, so only its calls show whose share it uses."""

    def submit(self, request: Request, callback: Callback) -> None:
        asker = serving.get()
        if asker is None or not self.post(self._submit_for, *asker, request, callback):
            super().submit(request, callback)

    def _submit_for(self, connection: Connection, head: Head, request: Request, callback: Callback) -> None:
        admission = connection.admission

        def learn(response: Response) -> None:
            if response.final and response.outputs and connection.head is head:
                admission.answered(connection, request.model, response, head.length, as_text=True)
            callback(response)

        # A route may go on working after it has answered.
        if connection.head is head:
            connection.called = head, request.model
            if overload := admission.expect("http", connection, request, as_text=True):
                callback(Response(error=Unavailable(overload)))
                return
        self._gateway.submit_or_refuse(request, learn)
