"""The one plugin manager. Whatever goes wrong in a plugin is reported under that plugin's name."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeVar

import pluggy

from despina.base.errors import Error, quote, suggest

log = logging.getLogger("despina")

T = TypeVar("T")

BUILT_IN = "built-in"
PASSED_IN = "passed to Server"

ACCESS_ENTRY_POINTS = "despina.access"
"""The entry-point group of plugins that guard access. It tells the server so even if one cannot be imported."""


@dataclass(eq=False)
class Plugin:
    """One plugin as `despina plugins` lists it, whether or not it can be used."""

    name: str
    origin: str
    """`built-in`, or the package that it came from, with its version."""
    implementation: object = None
    """The module or object that has its hooks. None if it is disabled or could not be imported."""
    disabled: bool = False
    fault: str = ""
    """Why it, or one of its hooks, cannot be used."""
    hooks: list[str] = field(default_factory=list)
    entry_point_group: str = ""
    """Empty unless it is installed."""

    def __str__(self) -> str:
        return f"plugin '{self.name}' ({self.origin})"


class PluginManager:
    """Holds a server's plugins, and calls their hooks. `server/hookspecs.py` describes each hook.

    Hooks are called in pluggy's order: `tryfirst` ones, then the plugin that was added last, and `trylast` ones at the
    end. An object that `despina_configure` returns counts as added then, after every plugin. Results that are None are
    left out. A `despina.Error` that a hook raises passes unchanged, since it is meant for the user. Any other exception
    becomes an `Error` that names the plugin.
    """

    def __init__(self, hookspecs: ModuleType) -> None:
        self._hookspecs = hookspecs
        self._pluggy = pluggy.PluginManager("despina")
        self._pluggy.add_hookspecs(hookspecs)
        self._owners: dict[str, Plugin] = {}
        """By the name that pluggy has for each registered object."""
        self.plugins: list[Plugin] = []

    def add(self, name: str, origin: str, load: Callable[[], object], disabled: Collection[str] = ()) -> Plugin:
        """Import and register a plugin. A failure is recorded as its `fault`, and leaves none of its hooks in use."""
        plugin = Plugin(name, origin, disabled=name in disabled)
        self.plugins.append(plugin)
        if not plugin.disabled:
            try:
                implementation = load()
                # If it cannot be registered, this still says what it was meant to do.
                plugin.hooks = [name for name in dir(implementation) if name.startswith("despina_")]
                plugin.hooks = self._register(plugin, implementation)
                plugin.implementation = implementation
            except Error as error:
                plugin.fault = f"{origin}: {error.message}"
            except (Exception, SystemExit) as error:
                plugin.fault = f"{origin} raised {type(error).__name__}: {error}"
        return plugin

    def _register(self, plugin: Plugin, implementation: object) -> list[str]:
        if self._pluggy.is_registered(implementation):
            return []
        hooks = list(self._hooks_of(implementation))
        key = str(len(self._owners))
        self._owners[key] = plugin
        try:
            self._pluggy.register(implementation, key)
        except pluggy.PluginValidationError as error:
            self._pluggy.unregister(name=key)
            raise Error("; ".join(str(error).replace(f"Plugin '{key}' for hook", "its hook").splitlines())) from None
        return hooks

    def _hooks_of(self, implementation: object) -> Iterator[str]:
        """Raises for a hook that would never be called, of which pluggy alone says nothing."""
        known = [name for name in vars(self._hookspecs) if name.startswith("despina_")]
        for attribute in dir(implementation):
            options = self._pluggy.parse_hookimpl_opts(implementation, attribute)
            if options is None:
                if attribute in known:
                    raise Error(f"its function {attribute} lacks the decorator @hookimpl")
                continue
            hook = options.get("specname") or attribute
            if options.get("wrapper") or options.get("hookwrapper"):
                raise Error(f"its hook {hook} is a wrapper, and Despina's hooks take none")
            if hook in known:
                awaited = "Awaitable" in str(getattr(self._hookspecs, hook).__annotations__.get("return"))
                if inspect.iscoroutinefunction(getattr(implementation, attribute)) and not awaited:
                    raise Error(f"its hook {hook} is async, and that hook is never awaited")
                yield hook
            elif not options.get("optionalhook"):
                raise Error(f"there is no hook {quote(hook)}{suggest(hook, known)}")

    def copy(self) -> "PluginManager":
        """The same plugins for another run of the server, without the objects that `configure` has added."""
        other = PluginManager(self._hookspecs)
        other.plugins = list(self.plugins)
        for plugin in self.plugins:
            if plugin.implementation is not None:
                other._register(plugin, plugin.implementation)
        return other

    def configure(self, **arguments: Any) -> None:
        """Call `despina_configure`. What a plugin returns holds its state, and its hooks count as the plugin's."""
        states = []
        try:
            for result in self._call("despina_configure", arguments):
                states.append(result)
        finally:
            # Also if a later plugin has raised, since the earlier ones may have something to close.
            for plugin, state in states:
                try:
                    self._register(plugin, state)
                except Error as error:
                    raise Error(f"{plugin} cannot be used: {error.message}") from None

    def collect_by_plugin(self, hook: str, /, **arguments: Any) -> list[tuple[Plugin, Any]]:
        """Every plugin's result."""
        return list(self._call(hook, arguments))

    def collect_items(self, hook: str, /, **arguments: Any) -> list[Any]:
        """The items of every plugin's result, for a hook that returns an iterable."""
        return [item for _, items in self._call(hook, arguments) for item in items]

    async def gather_items(self, hook: str, /, **arguments: Any) -> list[Any]:
        """`collect_items` for a hook whose functions may be async."""
        items: list[Any] = []
        for plugin, result in self._call(hook, arguments):
            with blame(plugin, hook):
                items += await result if inspect.isawaitable(result) else result
        return items

    def first(self, hook: str, /, **arguments: Any) -> Any:
        """The first result, or None. The plugins after that one are not called."""
        return self.first_by_plugin(hook, **arguments)[1]

    def first_by_plugin(self, hook: str, /, **arguments: Any) -> tuple[Plugin | None, Any]:
        return next(self._call(hook, arguments), (None, None))

    def wrap(self, hook: str, innermost: T, /, **arguments: Any) -> T:
        """Let each plugin wrap or replace `innermost`, which it gets as `next`. The first plugin's is outermost."""
        for implementation in self._implementations(hook)[::-1]:
            wrapped = self._invoke(hook, implementation, {**arguments, "next": innermost})
            if wrapped is not None:
                innermost = wrapped
        return innermost

    async def notify(self, hook: str, /, **arguments: Any) -> None:
        """Call a hook that reports an event, and wait for each plugin whose function is async."""
        for implementation in self._implementations(hook):
            with blame(self._owners[implementation.plugin_name], hook):
                await self._call_and_await(implementation, arguments)

    async def notify_all(self, hook: str, /, **arguments: Any) -> None:
        """The same for clean-up: a plugin's failure is logged, and the others are called all the same."""
        for implementation in self._implementations(hook):
            with survive(self._owners[implementation.plugin_name], hook):
                await self._call_and_await(implementation, arguments)

    async def _call_and_await(self, implementation: pluggy.HookImpl, arguments: dict[str, Any]) -> None:
        result = implementation.function(*(arguments[name] for name in implementation.argnames))
        if inspect.isawaitable(result):
            await result

    def specs(self, hook: str, kind: type[T]) -> list[tuple[Plugin, T]]:
        """What a hook lists, oldest plugin first. A plugin that fails here gets a `fault`, and costs only its own."""
        found: list[tuple[Plugin, T]] = []
        for implementation in self._implementations(hook)[::-1]:
            plugin = self._owners[implementation.plugin_name]
            try:
                listed: Any = implementation.function()
                specs = list(listed or ())
                for spec in specs:
                    if not isinstance(spec, kind):
                        raise TypeError(f"{hook} returned {quote(spec)}, which is not a {kind.__name__}")
            except Exception as error:
                plugin.fault = f"{plugin.origin} raised {type(error).__name__}: {error}"
            else:
                found += [(plugin, spec) for spec in specs]
        return found

    def implementers(self, hook: str) -> list[tuple[Plugin, object]]:
        """The plugins that have a hook, each with the module or object that it is on."""
        return [(self._owners[each.plugin_name], each.plugin) for each in self._implementations(hook)]

    def disabled(self) -> list[str]:
        return [plugin.name for plugin in self.plugins if plugin.disabled]

    def absent(self) -> str:
        """A clause for an error about something unknown, which a disabled or broken plugin might have provided."""
        broken = [plugin.name for plugin in self.plugins if plugin.fault]
        parts = []
        if self.disabled():
            parts.append(f"disabled plugins: {', '.join(self.disabled())}")
        if broken:
            parts.append(f"broken plugins: {', '.join(broken)}; see despina plugins")
        return f" ({'; '.join(parts)})" if parts else ""

    def _implementations(self, hook: str) -> list[pluggy.HookImpl]:
        return list(reversed(getattr(self._pluggy.hook, hook).get_hookimpls()))

    def _call(self, hook: str, arguments: dict[str, Any]) -> Iterator[tuple[Plugin, Any]]:
        for implementation in self._implementations(hook):
            if (result := self._invoke(hook, implementation, arguments)) is not None:
                yield self._owners[implementation.plugin_name], result

    def _invoke(self, hook: str, implementation: pluggy.HookImpl, arguments: dict[str, Any]) -> Any:
        """pluggy's own call runs every plugin at once, and could not say which of them raised."""
        with blame(self._owners[implementation.plugin_name], hook):
            result = implementation.function(*(arguments[name] for name in implementation.argnames))
            return list(result) if inspect.isgenerator(result) else result


@contextlib.contextmanager
def blame(plugin: Plugin | None, hook: str) -> Iterator[None]:
    """Turn an exception that the plugin did not mean to raise into an `Error` that names it."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        log.error("%s raised in %s", plugin, hook, exc_info=error)
        raise Error(f"{plugin} raised {type(error).__name__} in {hook}: {error}") from None


@contextlib.contextmanager
def survive(plugin: Plugin | str | None, hook: str) -> Iterator[None]:
    """For a step that nothing may interrupt: whatever the plugin raises is only logged, under its name."""
    try:
        yield
    except Exception as error:
        log.error("%s raised %s in %s: %s", plugin, type(error).__name__, hook, error, exc_info=error)
