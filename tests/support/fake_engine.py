"""A real engine on a fake clock and fake hosts. It has no thread and never waits, so every run takes the same course.

A test calls the engine directly, and then `settle` or `advance` to let it work. A version's `model.txt` holds the
number that it answers with, and `broken` if it fails to start.
"""

import asyncio
import contextlib
import functools
import heapq
import importlib
import itertools
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

from despina.base.control import LoadModel, RepositoryIndex, UnloadModel
from despina.base.errors import Error
from despina.base.records import Request, Response
from despina.base.timers import SECOND, Clock
from despina.discovery.manager import BUILT_IN, PluginManager
from despina.engine.engine import Engine
from despina.engine.settings import HostingSettings, RepositorySettings
from despina.hosting.host import Host
from despina.hosting.runner import Described, Started
from despina.plugins import BackendSpec, hookimpl
from despina.server import hookspecs
from despina.server.options import Options

TENSORS = """
max_batch_size: 4
input { name: "X" data_type: TYPE_INT32 dims: 1 }
output { name: "Y" data_type: TYPE_INT32 dims: 1 }
"""
ALL_VERSIONS = "version_policy { all {} }\n"
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 1000000000000 }\n"

# The path of a request reads the time without a call to the clock.
_READ_TIME_DIRECTLY = ("backend_model", "ensemble", "instance", "model_version")


class SteppedLoop(asyncio.SelectorEventLoop):
    """Runs only when told to, and runs blocking work as one of its own callbacks."""

    def __init__(self):
        super().__init__()
        self.after_turn = lambda: None
        self.errors = []
        self.set_exception_handler(lambda loop, context: self.errors.append(context))

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()

        def run():
            if not future.cancelled():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self.call_soon(run)
        return future

    def turn(self):
        """Returns whether there was anything to do."""
        if not self._ready:
            return False
        self._run_once()
        self.after_turn()
        return True

    def settle(self):
        for _ in range(10_000):
            if not self.turn():
                assert not self.errors
                return
        raise AssertionError("the loop never comes to rest")


@contextlib.contextmanager
def stepped_loop():
    loop = SteppedLoop()
    asyncio._set_running_loop(loop)
    try:
        yield loop
    finally:
        asyncio._set_running_loop(None)
        loop.close()


class Alarm:
    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


class FakeClock(Clock):
    def __init__(self, loop):
        self._loop, self._now, self._alarms, self._order = loop, 1000 * SECOND, [], itertools.count()

    def now(self):
        self._now += 1  # As on a real clock, no two events are simultaneous.
        return self._now

    def call_at(self, when, callback):
        alarm = Alarm(callback)
        heapq.heappush(self._alarms, (when, next(self._order), alarm))
        return alarm

    @property
    def running_timers(self):
        return sum(alarm.callback is not None for _, _, alarm in self._alarms)

    def advance(self, seconds):
        self._loop.settle()
        end = self._now + int(seconds * SECOND)
        while self._alarms and self._alarms[0][0] <= end:
            when, _, alarm = heapq.heappop(self._alarms)
            self._now = max(self._now, when)
            if alarm.callback is not None:
                alarm.callback()
                self._loop.settle()
        self._now = max(self._now, end)


class FakeHost(Host):
    """Holds each batch until the test calls `finish`."""

    def __init__(self, world, instance):
        self.world, self.instance, self.name = world, instance, instance.model_name
        self.batch = []
        self.tag = instance.host.tag if hasattr(instance, "host") else None
        """Known once it has started, or from the host that it replaces."""
        world.hosts.append(self)

    async def describe(self, spec):
        return Described(spec.config, gpu=False, names={})

    async def start(self, spec):
        words = Path(spec.file).read_text().split()
        self.tag = int(words[0])
        self.world.starts += 1
        if self.name in self.world.slow:
            await self.world.slow[self.name].wait()
        if "broken" in words:
            raise Error("its weights are broken")
        return Started(metadata={})

    async def probe_rows(self):
        return None

    def execute(self, batch):
        assert self in self.world.hosts and not self.batch
        self.batch = batch

    def finish(self):
        batch, self.batch = self.batch, []
        answers = [Response({"Y": np.full((request.rows, 1), self.tag, np.int32)}) for request in batch]
        self.instance.batch_done(answers, (0, 1000, 0))

    def kill(self, reason):
        self.batch = []
        self.world.hosts.remove(self)
        self.instance.died(reason)

    def cancel(self, request):
        pass

    def confirm(self, request, cost):
        pass

    async def ready(self):
        return True

    async def stop(self, timeout):
        self.world.interrupted += self.batch
        await asyncio.sleep(0)
        if self in self.world.hosts:
            self.world.hosts.remove(self)


class FakeBackend:
    @hookimpl
    def despina_backends(self):
        return [BackendSpec("fake", "never.imported:Model", filenames=("model.txt",), isolate=True)]


class Sent:
    """One request, and its responses so far."""

    def __init__(self, request):
        self.request, self.responses = request, []

    @property
    def error(self):
        (response,) = self.responses
        return response.error

    @property
    def tag(self):
        assert self.error is None
        return int(self.responses[0]["Y"][0, 0])


class World(contextlib.ExitStack):
    """A repository, and an engine that serves it. Leaving it checks that the engine has left nothing behind."""

    def __init__(self, root):
        super().__init__()
        self.root = Path(root)
        self.loop = self.enter_context(stepped_loop())
        self.clock = FakeClock(self.loop)
        for module in _READ_TIME_DIRECTLY:
            self.enter_context(mock.patch(f"despina.engine.execution.{module}.monotonic_ns", self.clock.now))
        self.enter_context(mock.patch("despina.engine.models.unloader.trim_heap", lambda: None))
        self.hosts = []
        """Those that have not been stopped or killed."""
        self.interrupted = []
        """The requests that hosts were running when they were stopped."""
        self.slow = {}
        self.starts = 0
        self.engine = None
        self._writes = itertools.count()
        self.settle, self.advance = self.loop.settle, self.clock.advance

    # The repository.

    def write(self, name, versions, config="", broken=()):
        """`versions` has the number that each answers with."""
        (self.root / name).mkdir(exist_ok=True)
        self._write(self.root / name / "config.pbtxt", f'backend: "fake"{TENSORS}{config}')
        for version, tag in versions.items():
            (self.root / name / str(version)).mkdir(exist_ok=True)
            self._write(
                self.root / name / f"{version}/model.txt", f"{tag} {'broken' if version in broken else 'intact'}"
            )

    def _write(self, path, text):
        # File times are too coarse to tell two quick writes apart, so each has a new size.
        path.write_text(text + " " * 8 * next(self._writes))

    def write_ensemble(self, name, first, second):
        (self.root / name / "1").mkdir(parents=True)
        step = 'step {{ model_name: "{}" model_version: -1 input_map {{ key: "X" value: "{}" }} '
        step += 'output_map {{ key: "Y" value: "{}" }} }}'
        steps = step.format(first, "X", "between") + step.format(second, "between", "Y")
        text = f'platform: "ensemble"{TENSORS}ensemble_scheduling {{ {steps} }}'
        (self.root / name / "config.pbtxt").write_text(text)

    def remove(self, path):
        shutil.rmtree(self.root / path)

    # The engine.

    def start(self, *plugins, **flags):
        """Returns the failures. The control mode is explicit unless a flag says otherwise."""
        manager = PluginManager(hookspecs)
        for name in ("on_demand", "polling", "rollouts", "sequences"):
            manager.add(name, BUILT_IN, functools.partial(importlib.import_module, f"despina.builtin.{name}.plugin"))
        for plugin in (FakeBackend(), *plugins):
            manager.add(type(plugin).__name__, "a test", lambda plugin=plugin: plugin)
        assert [plugin.fault for plugin in manager.plugins if plugin.fault] == []
        options = Options({"model_control_mode": "explicit", "device": "cpu", **flags}, manager)
        self.engine = Engine(
            [str(self.root)],
            options[RepositorySettings],
            options[HostingSettings],
            manager,
            clock=self.clock,
            make_host=lambda instance: FakeHost(self, instance),
        )
        self.registry = self.engine.registry
        self.callback(self.stop)
        manager.configure(engine=self.engine, options=options)
        return self.spawn(self.engine.start()).result()

    def stop(self):
        engine, self.engine = self.engine, None
        if engine is not None:
            self.spawn(engine.close(1)).result()
            assert self.hosts == []
            assert not asyncio.all_tasks(self.loop)
            assert not any(record.versions or record.scratch for record in self.registry.records.values())

    def spawn(self, work):
        task = self.loop.create_task(work)
        self.settle()
        return task

    def begin(self, call):
        """The reply to a control call, which is not done if the call has to wait."""
        reply = self.engine.call(call)
        self.settle()
        return reply

    def call(self, call):
        return self.begin(call).result(timeout=0)

    def load(self, name, **arguments):
        self.call(LoadModel(name, **arguments))

    def unload(self, name, **arguments):
        self.call(UnloadModel(name, **arguments))

    def index(self, name):
        rows = [row for row in self.call(RepositoryIndex()) if row["name"] == name]
        return [tuple(value for key, value in row.items() if key != "name") for row in rows]

    def slow_down(self, name):
        """The model's hosts do not finish starting until `speed_up`."""
        self.slow[name] = asyncio.Event()

    def speed_up(self, name):
        self.slow.pop(name).set()
        self.settle()

    def states(self, name):
        return [(version.number, version.state.name) for version in self.registry.records[name].versions]

    def serving(self, name):
        """The number that each serving version answers with."""
        record = self.registry.records.get(name)
        return {number: model.instances[0].host.tag for number, model in record.serving.items()} if record else {}

    # Requests.

    def send(self, name, version="", gateway=None, **fields):
        """With an instance's `calls` as the gateway, that instance is the caller."""
        sent = Sent(Request(name, str(version), {"X": np.zeros((1, 1), np.int32)}))
        vars(sent.request).update(fields)
        (gateway or self.engine).submit(sent.request, sent.responses.append)
        self.settle()
        return sent

    def finish(self):
        """Run every request to its end."""
        while busy := [host for host in self.hosts if host.batch]:
            busy[0].finish()
            self.settle()

    def infer(self, name, version="", **fields):
        sent = self.send(name, version, **fields)
        self.finish()
        return sent.tag
