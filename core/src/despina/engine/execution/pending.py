"""Requests that have been accepted for a model that is still loading."""

import logging

from despina.base.errors import Cancelled, Error, explained, quote
from despina.base.records import Callback, Request, Response, Submit
from despina.base.tasks import Signal

log = logging.getLogger("despina")


class PendingRequests:
    """Holds one model's requests, in order, until its load ends.

    Whoever loads a model for a request puts one in `engine.pending` for that time. Shutdown then waits for it, and
    deadlock detection knows what its requests wait for.
    """

    def __init__(self) -> None:
        self.callbacks: dict[Request, Callback] = {}
        self.activity = Signal()
        """Notified when a request leaves, and when the load has ended."""

    def submit(self, request: Request, callback: Callback) -> None:
        request.owner = self
        self.callbacks[request] = callback

    def cancel(self, request: Request) -> None:
        self.refuse(request, Cancelled("the request was cancelled while its model was loading"))

    def resume(self, request: Request) -> None:
        """Nothing has been sent yet, so there is nothing to resume."""

    def refuse(self, request: Request, error: Error) -> None:
        request.owner = None
        response = Response(error=error)
        response.model, response.id = request.model, request.id
        self.activity.notify()
        try:
            self.callbacks.pop(request)(response)
        except Exception:
            log.exception("a response of model %s could not be delivered", quote(request.model))

    def release(self, submit: Submit, failure: Error | None) -> None:
        """The load has ended: pass each request to `submit`, or refuse it with the load's failure."""
        self.activity.notify()
        for request in list(self.callbacks):
            if request not in self.callbacks:
                continue  # An earlier request's callback has cancelled it.
            if failure is not None:
                self.refuse(request, failure)
                continue
            request.owner = None
            try:
                submit(request, self.callbacks[request])
            except Exception as error:
                self.refuse(request, explained(error))
            else:
                del self.callbacks[request]
