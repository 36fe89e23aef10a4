"""Measures one setting: the most that it serves while its p99 keeps the budget."""

import asyncio
import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from despina.plugins.errors import Error
from despina_tools.load.generator import Generator, Level, Window
from despina_tools.load.workload import run
from despina_tools.perf.measure import latency_of, next_window, summary
from despina_tools.tune.loader import Loader
from despina_tools.tune.space import Point

MAX_CLIENTS = 512
_PROBES = 5


@dataclass(frozen=True)
class Probe:
    """One measurement of one setting, at one number of clients."""

    clients: int
    throughput: float
    """Rows a second."""
    p50_ms: float
    p99_ms: float
    client_cpu: float = 0
    stalled: bool = False


@dataclass
class Trial:
    """Every probe of one setting. `Bench` fills it in."""

    point: Point
    budget_ms: float
    probes: list[Probe] = field(default_factory=list)
    error: str = ""
    confirmed: Probe | None = None
    """From longer runs of the finalists, taken in turns. The best of many short probes is partly luck."""

    @property
    def first(self) -> Probe | None:
        """What the search found: the fastest probe within the budget or, failing that, the nearest to it."""
        return max(self.probes, key=lambda p: (min(self.budget_ms - p.p99_ms, 0), p.throughput), default=None)

    @property
    def best(self) -> Probe | None:
        return None if self.error else self.confirmed or self.first

    @property
    def within_budget(self) -> bool:
        return self.best is not None and self.best.p99_ms <= self.budget_ms

    @property
    def score(self) -> float:
        """A near miss still tells the search where to look."""
        best = self.best
        return 0 if best is None else best.throughput * min(1, self.budget_ms / best.p99_ms) ** 2

    @property
    def rank(self) -> tuple[bool, float]:
        return self.within_budget, self.score if self.within_budget or not self.best else 1 / self.best.p99_ms


def stalled(latencies: Sequence[int]) -> bool:
    """Whether a window owes its p99 to one moment, as when the machine pauses, and not to its load."""
    if not (third := len(latencies) // 3):
        return False
    usual = statistics.median(summary(latencies[part * third : (part + 1) * third], 99) for part in range(3))
    return summary(latencies, 99) > 1.2 * usual


def next_clients(probes: list[Probe], budget_ms: float) -> int | None:
    """Latency grows about in step with the clients, so aim just under the budget. None if there is little to gain."""
    last = probes[-1]
    low = max((probe.clients for probe in probes if probe.p99_ms <= budget_ms), default=0)
    high = min((probe.clients for probe in probes if probe.p99_ms > budget_ms), default=MAX_CLIENTS + 1)
    if high - low <= max(1, low * 0.15) or (low == last.clients and last.p99_ms > 0.85 * budget_ms and low > 8):
        return None
    aim = min(math.floor(last.clients * 0.93 * budget_ms / last.p99_ms), last.clients * 8, MAX_CLIENTS)
    if high > MAX_CLIENTS:
        if len(probes) > 1:
            # Part of the latency does not grow with the load, and two probes tell how much.
            slope = max((last.p99_ms - probes[-2].p99_ms) / (last.clients - probes[-2].clients), 1e-9)
            aim = max(aim, min(low + math.floor((0.93 * budget_ms - last.p99_ms) / slope), 4 * low, MAX_CLIENTS))
        return max(aim, low + 1)
    if not low:
        # Halve at least: below some load, latency stops falling in step.
        return max(1, min(aim, high - 1 if len(probes) < 2 else high // 2))
    return aim if low * 1.05 < aim < high * 0.95 else max(low + 1, round(math.sqrt(low * high)))


class Bench:
    """Measures the settings that a `Loader` puts on its private server."""

    def __init__(self, loader: Loader, budget_ms: float, interval: float, batch_size: int = 1) -> None:
        self.loader = loader
        self.interval = interval
        self._budget_ms = budget_ms
        self._batch_size = batch_size
        self._probe_seconds = 0.0

    def repeat_seconds(self, point: Point) -> float:
        """About how long `repeat` takes."""
        return self.loader.seconds(point) + max(self._probe_seconds, 2.5 * self.interval)

    def trial(self, point: Point, clients: int, deadline: float = math.inf, *, required: bool = False) -> Trial:
        """`clients` is where the search for the right load starts. If `required`, the first probe has no deadline."""
        trial = Trial(point, self._budget_ms)
        with self._recording(trial):
            self.loader.load(point)
            following: int | None = clients
            while following is not None and len(trial.probes) < _PROBES:
                probe = self._probe(following, self.interval, math.inf if required and not trial.probes else deadline)
                if probe is None:
                    break
                # It would steer the search to far fewer clients than the setting can serve.
                if probe.stalled and probe.p99_ms > 0.85 * self._budget_ms:
                    again = self._probe(following, self.interval, deadline)
                    probe = min(probe, again or probe, key=lambda each: each.p99_ms)
                trial.probes.append(probe)
                following = next_clients(trial.probes, self._budget_ms)
        return trial

    def repeat(self, trial: Trial, clients: int, deadline: float) -> Probe | None:
        """A longer probe. None if it failed, or the deadline came first."""
        with self._recording(trial):
            self.loader.load(trial.point)
            return self._probe(clients, 2 * self.interval, deadline)
        return None

    @contextlib.contextmanager
    def _recording(self, trial: Trial) -> Iterator[None]:
        try:
            yield
        except Error as error:
            trial.error = error.message

    def _probe(self, clients: int, seconds: float, deadline: float) -> Probe | None:
        start = time.monotonic()
        if start + 1.2 * seconds > deadline:
            return None
        probe = run(self._measure(clients, seconds, deadline - start))
        self._probe_seconds = time.monotonic() - start
        return probe

    async def _measure(self, clients: int, seconds: float, limit: float) -> Probe | None:
        workload, budget, window = self.loader.workload, self._budget_ms / 1000, None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as draining, workload.generator(Level(clients)) as generator:
                generator.start()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(limit if limit < math.inf else None):
                        # Every client's first request opens a connection, and may meet a cold model.
                        warm_up = await next_window(generator, 0, 1)
                        warm_up += await _window(generator, seconds / 5, 2 * clients, 2 * budget)
                        window = await _window(generator, seconds, max(4 * clients, 10), 10 * budget)
                # Too many clients leave a long backlog, which hanging up cancels. Sequences must be ended properly.
                if not workload.scripts:
                    draining.reschedule(asyncio.get_running_loop().time() + (2 * budget if window else 0))
        if window is None:
            return None
        if errors := warm_up.errors + window.errors:
            raise Error(f"requests failed: {errors.most_common(1)[0][0]}")
        # By Little's law. Counting answers would be off by up to a batch, which is much in a short window.
        rate = min(clients * 1000 / latency_of(window, None), window.throughput * 1.25) * self._batch_size
        busy = window.cpu / window.duration
        return Probe(clients, rate, latency_of(window, 50), latency_of(window, 99), busy, stalled(window.latencies))


async def _window(generator: Generator, seconds: float, answers: int, patience: float) -> Window:
    """A load that keeps the budget gets its `answers` within `patience`. For one that does not, fewer show that."""
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(next_window(generator, seconds, answers), max(seconds, patience))
    return await next_window(generator, 0, 1)


def middle(probes: list[Probe]) -> Probe:
    """Each figure's median."""
    columns = zip(*map(dataclasses.astuple, probes), strict=True)
    return Probe(*(sorted(column)[len(probes) // 2] for column in columns))
