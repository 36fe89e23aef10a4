"""What to send, and how."""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import uvloop

from despina_predict.model import Model
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.wire import Query
from despina_tools.load.generator import MAX_IN_FLIGHT, Generator, Level, Script
from despina_tools.load.grpc import GrpcLink, GrpcStreamLink
from despina_tools.load.http1 import HttpLink
from despina_tools.load.link import LoadLink

T = TypeVar("T")


@dataclass(frozen=True)
class Workload:
    """The requests for one model on one server. It makes a `Generator`, with its connections, for each level."""

    endpoint: Endpoint
    model: Model
    queries: Sequence[Query]
    scripts: Sequence[Script] = ()
    """For a model that keeps state."""
    streaming: bool = False
    binary: bool = True

    @contextlib.asynccontextmanager
    async def generator(self, level: Level) -> AsyncIterator[Generator]:
        with contextlib.closing(self._link()) as link:
            generator = Generator(link, level, self.scripts, self.model.text_sequence_ids)
            with contextlib.closing(generator):
                yield generator
                await generator.stop()

    def _link(self) -> LoadLink:
        if self.endpoint.protocol == "http":
            return HttpLink(self.endpoint, self.model, self.queries, streaming=self.streaming, binary=self.binary)
        if self.streaming:
            return GrpcStreamLink(self.endpoint, self.model, self.queries)
        return GrpcLink(self.endpoint, self.model, self.queries)


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run it on the fast loop, with a file descriptor for every connection that it may need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_IN_FLIGHT
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(work)
