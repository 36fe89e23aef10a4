"""A `TRITONSERVER_Server`: the embedded server, with its open requests and its threads for callbacks."""

import contextlib
import copy
import functools
import signal
import threading

from despina.plugins.errors import Error, Unavailable
from despina.plugins.gateway import Request
from despina_embed.c_api.delivery import CallbackThread, Deliver, Submission
from despina_embed.c_api.options import OptionsBuilder
from despina_embed.enums import ModelTxnPropertyFlag
from despina_embed.options import log_settings
from despina_embed.server import EmbeddedServer


class HostedServer(EmbeddedServer):
    """Any thread may use it."""

    def __init__(self, given: OptionsBuilder, deliver: Deliver) -> None:
        options = copy.deepcopy(given.options)
        super().__init__(options, model_config_name=given.model_config_name, **log_settings(options))
        self._deliver = deliver
        self._submissions: dict[int, Submission] = {}
        self._callback_threads: dict[str, CallbackThread] = {}
        self._changing_threads = threading.Lock()
        self._stopping = threading.Lock()
        self.running = True

    def launch(self) -> None:
        # Writing to a worker that has died would end a host that does not ignore SIGPIPE, as Python programs do.
        # The server's threads inherit this mask.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            super().launch()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def check_live(self) -> None:
        if not self.running:
            raise Unavailable("Server not ready: it has been stopped")

    def start_request(self, ticket: int, callbacks: bytes, request: Request) -> None:
        """Raise, or see that the callbacks come."""
        self.check_live()
        thread = self._callback_threads.get(request.model) or self._add_callback_thread(request.model)
        submission = self._submissions[ticket] = Submission(ticket, callbacks, request, thread)
        try:
            if self._callback_threads.get(request.model) is not thread:  # It ended before it could see this request.
                submission.thread = self._add_callback_thread(request.model)
            self.admit(request, submission.receive)
        except BaseException:
            del self._submissions[ticket]
            raise

    def _add_callback_thread(self, model: str) -> CallbackThread:
        with self._changing_threads:
            self.check_live()
            if model not in self._callback_threads:
                is_decoupled = functools.partial(self._is_decoupled, model)
                may_end = functools.partial(self._drop_callback_thread, model)
                thread = CallbackThread(self.gateway, self._deliver, self._submissions, is_decoupled, may_end)
                thread.start()
                self._callback_threads[model] = thread
            return self._callback_threads[model]

    def _drop_callback_thread(self, model: str) -> bool:
        """False if a request needs it. It is taken out first, so one that arrives meanwhile notices or is noticed."""
        with self._changing_threads:
            thread = self._callback_threads.pop(model)
            if any(each.thread is thread for each in list(self._submissions.values())):
                self._callback_threads[model] = thread
            return model not in self._callback_threads

    def _is_decoupled(self, model: str) -> bool:
        """Asked only of a request that ends with nothing sent. If the model has gone since, that is the likelier."""
        with contextlib.suppress(Error):
            return self.transaction_properties(model, -1) is ModelTxnPropertyFlag.DECOUPLED
        return True

    def cancel_request(self, ticket: int) -> None:
        if (submission := self._submissions.get(ticket)) is not None:
            submission.thread.gateway.cancel(submission.request)

    def stop(self, *, wait_for_callbacks: bool = True) -> None:
        """Finish the accepted requests, and unload the models."""
        with self._changing_threads:
            self.running = False
        with self._stopping:
            self.close()
        with self._changing_threads:
            threads = list(self._callback_threads.values())
        for thread in threads:
            thread.arrivals.put(None)
        # A callback cannot wait for itself, nor for another that may be waiting for it.
        if wait_for_callbacks and not isinstance(threading.current_thread(), CallbackThread):
            for thread in threads:
                thread.join()

    def abandon(self) -> None:
        """The host is exiting without having stopped the server, so nobody wants the answers."""
        for ticket in list(self._submissions):
            self.cancel_request(ticket)
        self.stop(wait_for_callbacks=False)
