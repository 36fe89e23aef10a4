"""`despina serve`: flags in, a running server out."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import uvloop

from despina.base.control import RepositoryIndex
from despina.base.errors import Error, InvalidArgument
from despina.cli.flags import CommandLine, help_text, parse
from despina.cli.stopping import StopSignals
from despina.cli.tables import table
from despina.discovery.manager import PluginManager
from despina.engine.gpus import hide_gpus
from despina.engine.settings import HostingSettings
from despina.frontends.ports import wanted_ports
from despina.frontends.process import relax_collector, tune_process
from despina.frontends.settings import GrpcSettings, ServerSettings
from despina.server.frontends import FrontendManager, LoadFailure
from despina.server.logs import Logs, LogSettings
from despina.server.options import Options
from despina.server.runtime import ServerRuntime

log = logging.getLogger("despina")

_USAGE = """usage: despina serve [PATH ...] [FLAG ...]

A PATH is a model repository, one model's folder or a model file. The flags are tritonserver's and a few more, written
--flag=value or --flag value. Those that only tune Triton's speed or memory pools are accepted with a warning."""


def main(arguments: list[str]) -> int:
    if "--help" in arguments or "-h" in arguments:
        print(help_text(_USAGE))
        return 0
    return serve("serve", parse(arguments))


def serve(command: str, line: CommandLine) -> int:
    """`run`, with an engine in this process, as `despina serve` has."""
    return run(command, line, ServerRuntime)


def run(
    command: str, line: CommandLine, assemble: Callable[[Sequence[str], Options, PluginManager, Logs], FrontendManager]
) -> int:
    """Serve until a signal comes, and return the exit status. `assemble` is called on the server's loop."""
    options = Options(_with_defaults(line), line.plugins)
    if not (options[GrpcSettings].allow_grpc or wanted_ports(options, line.plugins).keys() - {"metrics"}):
        raise InvalidArgument("--allow-http and --allow-grpc are both false, so no request could arrive")
    logs = Logs(options[LogSettings])
    logs.install()
    for warning in line.warnings:
        log.warning("%s", warning)
    if options[HostingSettings].device == "cpu":
        hide_gpus()
    tune_process()
    signals = StopSignals(options[ServerSettings].exit_delay_secs + options[ServerSettings].exit_timeout_secs)
    status = 0
    try:
        uvloop.run(_serve(lambda: assemble(line.paths, options, line.plugins, logs), signals))
    except Error as error:
        print(f"despina {command}: {error.message}", file=sys.stderr)
        status = 1
    logs.close()
    signals.finish(status)
    return status


def _with_defaults(line: CommandLine) -> dict[str, Any]:
    values = dict(line.values)
    for _, defaults in line.plugins.collect_by_plugin("despina_defaults", paths=line.paths, given=line.values):
        values = {**defaults, **values}
    return values


async def _serve(assemble: Callable[[], FrontendManager], signals: StopSignals) -> None:
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()
    stop_now: asyncio.Future[None] = loop.create_future()

    def signalled(number: int) -> None:
        if not stop.done():
            log.info("stopping on %s; accepted requests will finish", signal.Signals(number).name)
            stop.set_result(None)
        elif number == signal.SIGINT and not stop_now.done():
            log.warning("stopping now")
            stop_now.set_result(None)

    signals.listen(lambda number: loop.call_soon_threadsafe(signalled, number))
    try:
        await _run(assemble(), stop, stop_now)
    finally:
        signals.stop_listening()


async def _run(runtime: FrontendManager, stop: asyncio.Future[None], stop_now: asyncio.Future[None]) -> None:
    try:
        if await runtime.start_unless(stop):
            await _announce(runtime)
            await stop
            draining = asyncio.ensure_future(runtime.drain())
            await asyncio.wait((draining, stop_now), return_when=asyncio.FIRST_COMPLETED)
            if not draining.cancel():
                draining.result()
    except LoadFailure as failure:
        raise Error(f"{failure.message} (with --exit-on-error=false the server starts all the same)") from None
    finally:
        await runtime.close()


async def _announce(runtime: FrontendManager) -> None:
    rows = [("Model", "Version", "Status")]
    for row in await runtime.gateway.call(RepositoryIndex()):
        if "state" in row:
            rows.append(
                (row["name"], row.get("version", "-"), ": ".join(filter(None, (row["state"], row.get("reason")))))
            )
    ports = [("Port", "Address")]
    ports += [(name, runtime.url(name)) for name in runtime.specs]
    log.info("Models and addresses", extra={"block": f"{table(rows)}\n\n{table(ports)}"})
    # Scripts wait for these lines, which are Triton's.
    for name, spec in sorted(runtime.specs.items()):
        log.info("Started %s at %s", spec.title or name, runtime.addresses[name])
    relax_collector()
    log.info("Despina is ready")
