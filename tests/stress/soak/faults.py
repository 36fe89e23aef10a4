"""What is done to the server while the traffic runs. Each function returns once the server has recovered."""

import asyncio
import collections
import itertools
import math

import aiohttp
from stress.soak.traffic import Client, new_call
from stress.soak.wires import GrpcStream, GrpcUnary, HttpBinary

from benchmarks.neighbours import make_trouble

FRONTENDS = 2
SHARE = 288
"""The requests that each frontend may hold. The clients have up to 80 open, and all may wait for one model.
That must stay under half of what a flood takes beside them, or the server would rightly refuse them as heavy users."""
FOR_ONE_MODEL = SHARE - SHARE // 8
"""The rest of a frontend's share is kept for others."""
_HOST_FAULT_SECS = 1.5


class Faults:
    def __init__(self, soak):
        self._soak = soak
        self._ledger, self._watch = soak.ledger, soak.watch
        self._reloadable = itertools.cycle([model for model in soak.models if len(model.editions) > 1])
        self._killable = itertools.cycle([model for model in soak.models if model.killable])
        self._flooders = itertools.cycle((GrpcStream, HttpBinary, GrpcUnary))
        self._neighbours = itertools.cycle(soak.neighbours)
        # A load whose new worker is killed fails, rightly.
        self._changing = collections.defaultdict(asyncio.Lock)
        self._repository = asyncio.Lock()

    async def reload(self):
        if (model := next(self._reloadable, None)) is None:
            return
        async with self._repository, self._changing[model.name]:
            old = self._watch.workers(model.name).values()
            with self._ledger.fault("reload", model.name):
                model.written += 1
                model.write(self._soak.repository)
                await self._soak.until(f"'{model.name}' to load", lambda: self._control(f"models/{model.name}/load"))
                model.loaded = model.written
            await self._soak.until(f"the old '{model.name}' to close", lambda: not any(p.is_running() for p in old))

    async def _control(self, route):
        """The reply, or None if another fault got in the way."""
        try:
            async with aiohttp.request("POST", f"http://{self._soak.server.http}/v2/repository/{route}") as reply:
                text = await reply.text()
                if reply.status == 200:
                    return await reply.json() if text else True
        except aiohttp.ClientError:
            self._ledger.may_have_been_refused()
            return None
        if "overloaded" not in text:
            raise RuntimeError(f"{route} failed: {text}")
        self._ledger.may_have_been_refused()
        return None

    async def kill_worker(self):
        if (model := next(self._killable, None)) is None:
            return

        async def restarts():
            return (await self._watch.counters())[model.name, "restarts"]

        async def noticed():
            return await restarts() > before

        async def whole():
            entries = [entry for entry in await self._control("index") or () if entry["name"] == model.name]
            return entries and all(entry["state"] == "READY" and not entry.get("reason") for entry in entries)

        async with self._changing[model.name]:
            instance, process = self._soak.random.choice(sorted(self._watch.workers(model.name).items()))
            before = await restarts()
            with self._ledger.fault("worker killed", instance):
                process.kill()
                self._ledger.expect_restart(model.name)
                await self._soak.until(f"the death of '{instance}' to be noticed", noticed)
            await self._soak.until(f"'{instance}' to come back", whole)

    async def kill_frontend(self):
        """Always the younger, so that a leak in the other would build up."""
        server, line = self._soak.server, "has taken over"
        before, process = server.log.count(line), self._watch.frontends()[-1]
        with self._ledger.fault("frontend killed"):
            process.kill()
            await self._soak.until("a frontend to end", lambda: not process.is_running())
        await self._soak.until("a frontend to be replaced", lambda: server.log.count(line) > before)

    async def overload(self):
        """More at once than the frontends admit, and than the model's queue holds."""
        model = next(model for model in self._soak.models if model.name == "steady")
        async with Client(self._soak, next(self._flooders)) as client:
            with self._ledger.fault("overload"):
                await client.ask([new_call(model) for _ in range(3 * SHARE)])

    async def bad_neighbour(self):
        """It explains no failure: every other client must be served as if it were not there."""
        if (name := next(self._neighbours, None)) is None:
            return
        ports = [int(address.rpartition(":")[2]) for address in (self._soak.server.http, self._soak.server.grpc)]
        self._ledger.may_have_been_refused(math.inf)
        with self._ledger.fault(f"neighbour '{name}'"):
            await asyncio.wrap_future(self._soak.elsewhere.submit(make_trouble, name, *ports))

    async def stall_log(self):
        """Like the next, it explains no failure."""
        with self._ledger.fault("log stalled"), self._soak.log_pipe.stalled():
            await asyncio.sleep(_HOST_FAULT_SECS)

    async def lose_mount(self):
        """The repository turns up empty, and the server is made to look at it."""
        repository = self._soak.repository
        async with self._repository:
            with self._ledger.fault("mount lost"):
                away = repository.rename(repository.with_name("away"))
                repository.mkdir()
                try:
                    await self._control("index")
                    await asyncio.sleep(_HOST_FAULT_SECS)
                finally:
                    away.replace(repository)

    async def fill_frontends(self):
        """On an idle server, each frontend must admit exactly its share. Less means that it never released some."""
        soak = self._soak
        model = next(model for model in soak.models if model.kind == "held")

        async def refused():
            return (await self._watch.counters())["server", "refused"]

        async def full():
            return await refused() > before

        async def let_go():
            await soak.until("a full frontend to refuse", full)
            soak.hold.unlink()

        # Connections are dealt in turn, so these reach every frontend.
        for _ in range(FRONTENDS):
            before = await refused()
            soak.hold.touch()
            async with Client(soak, GrpcStream) as client:
                with self._ledger.fault("overload"):
                    calls = [new_call(model) for _ in range(FOR_ONE_MODEL + 1)]
                    outcomes, _ = await asyncio.gather(client.ask(calls), let_go())
            if (admitted := outcomes.count("answered")) != FOR_ONE_MODEL:
                self._ledger.find("miscounted", f"an idle frontend admitted {admitted} requests, not {FOR_ONE_MODEL}")
