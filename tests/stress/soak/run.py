"""One soak: rounds of traffic against one server, with the books closed after each half of a round."""

import asyncio
import collections
import gc
import inspect
import multiprocessing
import random
import re
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

from stress.soak.faults import FRONTENDS, SHARE, Faults
from stress.soak.ledger import Ledger
from stress.soak.log_pipe import LogPipe
from stress.soak.models import held_model
from stress.soak.traffic import WIRES, Client
from stress.soak.watch import TREE, Watch

from benchmarks.neighbours import NEIGHBOURS
from benchmarks.servers import DESPINA
from despina.testing import ServerProcess

_CLIENTS = 4  # On each wire.
_STILL = 1.0  # Seconds without a change in any counter, after which the server counts as idle.
_EXPECTED_ERRORS = re.compile(
    r"was killed by SIGKILL .*; restarting it|ended with status -9, .*; starting another|'bad_"
)


class Soak:
    def __init__(self, folder, models, *, neighbours=(), seed=0, patience=120, environment=None):
        """`patience` is the seconds after which an answer counts as lost, or a recovery as stuck."""
        self.neighbours = neighbours
        self.models = [*models, held_model()]
        self.repository, self.hold, self._journal = folder / "models", folder / "hold", folder / "journal"
        self.random, self.patience = random.Random(seed), patience
        self.ledger = Ledger()
        self.log_pipe = LogPipe(folder / "log")
        self._environment = {"SOAK_HOLD": str(self.hold), "SOAK_JOURNAL": str(self._journal), **(environment or {})}

    def run(self, seconds, rounds, report=lambda line: None):
        """`seconds` is the time under traffic. Returns the findings."""
        self._journal.touch()
        for model in self.models:
            model.write(self.repository)
        for neighbour in map(NEIGHBOURS.get, self.neighbours):
            neighbour.write(self.repository, neighbour.model, DESPINA)
        flags = ["--model-control-mode=explicit", "--load-model=*", f"--frontends={FRONTENDS}"]
        flags += [f"--max-pending-requests={FRONTENDS * SHARE}", f"--max-pending-bytes={FRONTENDS * 256 << 20}"]
        flags += ["--backend-config=allow-pickle=true"]
        with (
            ServerProcess(self.repository, *flags, env=self._environment, command=self.log_pipe.command) as self.server,
            # For the neighbours, which would otherwise hold up the other clients here, and not in the server.
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as self.elsewhere,
        ):
            self.watch = Watch(self.server)
            try:
                asyncio.run(self._rounds(seconds / rounds / 2, rounds, report))
            except Exception:
                self.ledger.find("cut short", traceback.format_exc())
            else:
                for what, detail in self.watch.growth():
                    self.ledger.find(f"leaked {what}", detail)
            finally:
                self.hold.unlink(missing_ok=True)
            status = self.server.stop()
        if status:
            self.ledger.find("unexplained", f"the server exited with status {status}")
        # A record's traceback is indented under it.
        for record in re.split(r"\n(?=\S)", self.server.log):
            if re.search(r"^E\d{4} |^ *Traceback", record, re.MULTILINE) and not _EXPECTED_ERRORS.search(record):
                self.ledger.find("logged", record)
        return dict(self.ledger.findings)

    async def _rounds(self, seconds, rounds, report):
        faults = Faults(self)
        self._counted = await self.watch.counters()
        for number in range(1, rounds + 1):
            # Without cancellations and lost connections, the clients know how every request ended.
            for rough in (True, False):
                await self._traffic(seconds, faults, rough)
                if not rough:
                    await faults.fill_frontends()
                await self._close_books(rough)
            held = ", ".join(f"{amount:.0f} {what}" for what, amount in self.watch.read()[TREE].items())
            found = f"; found: {', '.join(self.ledger.findings)}" if self.ledger.findings else ""
            report(f"round {number} of {rounds}: {self.ledger.outcomes.total()} requests so far; {held}{found}")

    async def _traffic(self, seconds, faults, rough):
        stop, end = asyncio.Event(), time.monotonic() + seconds

        async def repeat(fault, pause):
            await asyncio.sleep(self.random.uniform(0, min(pause, seconds / 2)))
            while True:
                await fault()
                if time.monotonic() + (wait := self.random.uniform(0.5, 1.5) * pause) > end:
                    return
                await asyncio.sleep(wait)

        async with asyncio.TaskGroup() as group:
            for wire in WIRES * _CLIENTS:
                group.create_task(Client(self, wire, cancels=rough).work_until(stop))
            pauses = {faults.reload: min(seconds / 6, 4), faults.kill_worker: min(seconds / 3, 8), faults.overload: 10}
            pauses |= {faults.kill_frontend: 15, faults.bad_neighbour: 1} if rough else {}
            pauses |= {faults.stall_log: 20, faults.lose_mount: 30} if rough and self.neighbours else {}
            await asyncio.wait([group.create_task(repeat(*each)) for each in pauses.items()])
            await asyncio.sleep(end - time.monotonic())
            stop.set()

    async def _close_books(self, rough):
        """Wait for what the clients have abandoned to end too, then compare the counts."""

        def disconnected():
            gc.collect()  # grpcio can keep a closed channel's socket open until the cycle collector has run.
            return not self.watch.connected()

        await self.until("the frontends to close their connections", disconnected)
        last, changed = None, 0.0

        async def idle():
            nonlocal last, changed
            if (counts := await self.watch.counters()) != last:
                last, changed = counts, time.monotonic()
            waiting = any(count for (_, what), count in counts.items() if what == "pending")
            return not waiting and time.monotonic() - changed > _STILL

        await self.until("the server to become idle", idle)
        added = collections.Counter(last)
        added.subtract(self._counted)
        self._counted = last
        self.ledger.close_books(added, self._journal.read_text(), frontend_killed=rough)
        self._journal.write_text("")

    async def until(self, what, condition):
        try:
            async with asyncio.timeout(self.patience):
                while not (await met if inspect.isawaitable(met := condition()) else met):
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise TimeoutError(f"waited {self.patience} s for {what}") from None
