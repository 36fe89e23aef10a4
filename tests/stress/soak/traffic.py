"""Clients that each keep a connection, and send one kind of work after another."""

import asyncio
import itertools
import time

from stress.soak.models import WIDTH, rows_for
from stress.soak.wires import Call, GrpcStream, GrpcUnary, HttpBinary, HttpEvents, HttpJson

WIRES = (HttpJson, HttpBinary, HttpEvents, GrpcUnary, GrpcStream)

_THINK = 0.25  # The mean pause between a client's pieces of work, in seconds.
_WIDE = 40_000  # Columns that take a tensor through shared memory.
_serials = itertools.count(1)


def new_call(model, rows=1, width=WIDTH, **parameters):
    serial = next(_serials)
    return Call(str(serial), model, rows_for(serial, rows, width), parameters)


class Client:
    def __init__(self, soak, wire_class, *, cancels=False):
        self._soak, self._random = soak, soak.random
        self._wire_class = wire_class
        self._cancels = cancels

    async def __aenter__(self):
        self._wire = self._wire_class(self._soak.server)
        return self

    async def __aexit__(self, *exception):
        await self._wire.close()

    async def work_until(self, stop):
        kinds = {"plain": self._plain, "sequence": self._sequence}
        if self._wire_class in (HttpEvents, GrpcStream):
            kinds["stream"] = self._stream
        models = [model for model in self._soak.models if model.kind in kinds]
        async with self:
            while not stop.is_set():
                model = self._random.choice(models)
                await kinds[model.kind](model)
                await asyncio.sleep(self._random.uniform(0, 2 * _THINK))

    async def _plain(self, model):
        choose = self._random.choice
        if self._wire_class is HttpEvents:
            return await self.ask([new_call(model)])
        width = choose((WIDTH, WIDTH, 9, _WIDE)) if model.wide else WIDTH
        rows = 1 if width == _WIDE else choose((1, 1, 2, 5))
        return await self.ask([new_call(model, rows, width) for _ in range(choose((1, 2, 4)))])

    async def _stream(self, model):
        """Now and then it is long and read slowly, so that its model has to wait."""
        if model.wide and self._random.random() < 0.1:
            self._wire.pause = 0.002
            await self.ask([new_call(model, width=2000, count=150)])
            self._wire.pause = 0
        else:
            await self.ask([new_call(model, count=self._random.randrange(12)) for _ in range(2)])

    async def ask(self, calls):
        """Send calls that are no part of a sequence. Returns the outcome of each."""

        def expected(call):
            places = range(call.parameters.get("count", 1))
            return lambda *editions: [call.model.expect(call.x, *editions) + place for place in places]

        circumstances = await self._send(calls)
        return [self._soak.ledger.judge(call, expected(call), **circumstances) for call in calls]

    async def _sequence(self, model):
        """Each answer is the sum of the steps so far. On a stream, the steps do not wait for each other."""
        key, length, began = next(_serials), self._random.randint(1, 6), time.monotonic()

        def step(start, end):
            return new_call(model, sequence_id=key, sequence_start=start, sequence_end=end)

        total, failed = 0, False
        places = range(length)
        for group in [places] if self._wire_class is GrpcStream else ([place] for place in places):
            calls = [step(place == 0, place == length - 1) for place in group]
            circumstances = await self._send(calls)
            for call in calls:
                wanted = [total + call.x]
                outcome = self._soak.ledger.judge(
                    call, lambda *_, wanted=wanted: wanted, **circumstances, since=began, after_failure=failed
                )
                total, failed = wanted[0] if outcome == "answered" else total, failed or outcome != "answered"
            if failed:
                break
        # It may still be open, and would hold a slot until it expired.
        while failed and not self._soak.ledger.findings:
            await asyncio.sleep(_THINK)
            failed = await self.ask([step(True, True)]) != ["answered"]

    async def _send(self, calls):
        cancelled = self._cancels and self._random.random() < 0.15
        connected_since = self._wire.last_good
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._random.uniform(0.001, 0.02) if cancelled else self._soak.patience):
                await self._wire.send(calls)
        except TimeoutError:
            pass
        else:
            cancelled = False
        if any(call.broken for call in calls):
            await self.__aexit__()
            await self.__aenter__()
        elif any(call.ends for call in calls):
            self._wire.last_good = began
        return {"cancelled": cancelled, "connected_since": connected_since}
