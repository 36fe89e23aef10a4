"""What the engine and a host of one instance ask of each other. All of it happens on the engine's loop."""

import abc
from collections.abc import Iterable, Sequence
from typing import Protocol

from despina.backend.rows import RowFinding
from despina.base.records import Request, Response
from despina.hosting.runner import Described, InstanceSpec, Started, Times


class Listener(Protocol):
    """Hears what a host's model does. The engine's `Instance` is one."""

    def batch_done(self, responses: Sequence[Response | None], times: Times) -> None:
        """The instance is free. `responses` has a place for each request of the batch."""

    def done_already(self, responses: Sequence[Response | None], times: Times) -> None:
        """`batch_done` for a batch that ran on the event loop, and so ended before `Host.execute` returned."""

    def responded(self, request: Request, response: Response) -> None:
        """The model has sent a response by itself, as a stream does, and not as the result of a batch."""

    def rescheduled(self, request: Request) -> None:
        """The model wants the request again in a later batch, as iterative sequences do."""

    def died(self, reason: str) -> None:
        """The host ended unasked. Nothing more will come from it."""


class Host(abc.ABC):
    """Where one instance runs: a thread or a worker process. Its `Instance` is its only caller."""

    queues = False
    """Whether it has `execute_ahead`."""
    killable = True
    """Whether it has `kill`."""
    pid: int | None = None
    """The process id of its worker, if it has one."""
    shares_worker = False
    """Whether other instances may run in that process too."""

    @abc.abstractmethod
    async def describe(self, spec: InstanceSpec) -> Described:
        """See `Runner.describe`."""

    @abc.abstractmethod
    async def start(self, spec: InstanceSpec) -> Started:
        """See `Runner.start`."""

    @abc.abstractmethod
    async def probe_rows(self) -> RowFinding | None:
        """See `Runner.probe_rows`."""

    @abc.abstractmethod
    def execute(self, batch: list[Request]) -> None:
        """Start a batch. The listener hears when it is done."""

    def execute_ahead(self, batches: Iterable[list[Request]]) -> None:
        """Queue batches of one request behind the running one. It may stop reading `batches` at any point."""
        raise NotImplementedError("only a process gains from it")

    @abc.abstractmethod
    def cancel(self, request: Request) -> None:
        """Tell the model that a request that it holds is no longer wanted."""

    @abc.abstractmethod
    def confirm(self, request: Request, cost: int) -> None:
        """Tell the model that responses have been delivered, so that it may send more."""

    @abc.abstractmethod
    async def ready(self) -> bool: ...

    @abc.abstractmethod
    async def stop(self, timeout: float) -> None:
        """Close the model and end the host, by force if that takes longer than `timeout` seconds."""

    def kill(self, reason: str) -> None:
        raise NotImplementedError("only a process can be killed")
