"""Who may call what. Plugins supply authenticators, and every port asks them through one `Access`."""

import abc
import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from despina.base.errors import Error, quote
from despina.discovery.manager import ACCESS_ENTRY_POINTS, Plugin, PluginManager, blame
from despina.frontends.endpoints import PUBLIC

log = logging.getLogger("despina")

ANY_GROUP = "any"
"""Asks only whether the caller is known at all. One that is not may send only small bodies."""

Headers = Mapping[bytes, bytes]

_HOOK = "despina_authenticator"


class Denied(Exception):
    """`reason` is `unauthenticated` (401), `forbidden` (403), or `restricted` for Triton's own flags."""

    def __init__(self, reason: str, message: str) -> None:
        if reason not in ("unauthenticated", "forbidden", "restricted"):
            raise ValueError(f"there is no reason {quote(reason)} to deny a caller")
        super().__init__(message)
        self.reason = reason
        self.message = message


class Authenticator(abc.ABC):
    """Judges callers by their headers. Each process that serves a port has its own, on its event loop."""

    @abc.abstractmethod
    def credentials(self, protocol: str) -> Collection[bytes]:
        """The lower-case names of the headers that `check` reads for `http` or `grpc`. No model gets them."""

    @abc.abstractmethod
    def check(self, protocol: str, group: str, headers: Headers) -> None:
        """Return None to let the caller in, or raise `Denied`. Anything else denies too. It must not block.

        `group` is one of `GROUPS`, `ANY_GROUP`, or a port's own, such as `metrics`. Probes come as `health`. Approval
        is remembered for these credentials until the authenticator calls the `changed` that its hook was given.
        """

    async def run(self) -> None:  # noqa: B027 - optional
        """Work in the background, such as reading keys again, until the server stops."""

    def snapshot(self) -> dict[str, Any]:
        """Plain data, under keys of the plugin's own, that a new frontend process gets as `inherited`."""
        return {}


class Access:
    """A process's authenticators. A caller must satisfy all of them, and with none anyone may call anything."""

    def __init__(self) -> None:
        self.authenticators: list[tuple[Plugin, Authenticator]] = []
        self._credentials: dict[str, set[bytes]] = {"http": set(), "grpc": set()}
        self.secret_headers: set[bytes] = set()
        """What is never forwarded to a model."""
        self.generation = 0
        """Goes up when verdicts change, so that remembered ones are checked again."""
        self.on_change: list[Callable[[], None]] = []

    def load(self, plugins: PluginManager, options: object, inherited: Mapping[str, Any]) -> None:
        """Ask the plugins for their authenticators. Raises if one fails, since the ports would be open without it."""
        _check_guards(plugins)
        loop = asyncio.get_running_loop()

        def changed() -> None:
            loop.call_soon_threadsafe(self._forget_verdicts)

        for plugin, found in plugins.collect_by_plugin(_HOOK, options=options, changed=changed, inherited=inherited):
            with blame(plugin, _HOOK):
                if not isinstance(found, Authenticator):
                    raise TypeError(f"it returned a {type(found).__name__}, which is not an Authenticator")
                for protocol, names in self._credentials.items():
                    for name in found.credentials(protocol):
                        if not isinstance(name, bytes):
                            raise TypeError(f"the name of a header must be bytes, not {quote(name)}")
                        names.add(name.lower())
                    self.secret_headers |= names
            self.authenticators.append((plugin, found))
        if b"authorization" in self.secret_headers:
            self.secret_headers |= {b"proxy-authorization", b"cookie"}

    def _forget_verdicts(self) -> None:
        self.generation += 1
        for callback in self.on_change:
            callback()

    def credentials(self, protocol: str) -> set[bytes]:
        """The names of the headers that `check` reads."""
        return self._credentials[protocol]

    def snapshot(self) -> dict[str, Any]:
        return {key: value for _, each in self.authenticators for key, value in each.snapshot().items()}

    def check(self, protocol: str, group: str, headers: Headers) -> None:
        """Raise `Denied` unless the caller may use this group. `protocol` is `http` or `grpc`."""
        if group == PUBLIC:
            return
        for plugin, authenticator in self.authenticators:
            check: Callable[[str, str, Headers], object] = authenticator.check
            try:
                if (result := check(protocol, group, headers)) is not None:
                    raise TypeError(f"check() must return None or raise Denied, not return a {type(result).__name__}")
            except Denied:
                raise
            except Exception:
                log.exception("the authenticator of %s failed, so the caller is denied", plugin)
                raise Denied("forbidden", "the server could not check the caller's rights; see its log") from None


def _check_guards(plugins: PluginManager) -> None:
    """Raise if a plugin that guards access is broken, or could break one day without the server knowing what it was."""
    for plugin in plugins.plugins:
        declared = plugin.entry_point_group == ACCESS_ENTRY_POINTS
        if plugin.fault and (declared or any(hook.startswith("despina_auth") for hook in plugin.hooks)):
            raise Error(
                f"{plugin} guards access, and cannot be used: {plugin.fault}; "
                f"--disable-plugin={plugin.name} serves without it"
            )
    for plugin, _ in plugins.implementers(_HOOK):
        if plugin.entry_point_group not in ("", ACCESS_ENTRY_POINTS):
            raise Error(
                f"{plugin} has an authenticator, so its entry point must be in the group '{ACCESS_ENTRY_POINTS}'"
            )
