"""The flags and hooks of `--load-on-demand`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from despina.builtin.on_demand.budget import MEMORY_PARAMETER, MemoryBudget
from despina.builtin.on_demand.eviction import Evictor
from despina.builtin.on_demand.loading import DemandLoader
from despina.plugins import hookimpl
from despina.plugins.config import number_parameter
from despina.plugins.engine import Engine, Load, LoadObserver
from despina.plugins.errors import ConfigError, InvalidArgument
from despina.plugins.gateway import Submit
from despina.plugins.settings import Options, flag_of, setting


@dataclass(frozen=True)
class OnDemandSettings:
    """Loading on demand"""

    load_on_demand: bool = setting(False, "load each model at its first request")
    model_idle_secs: float = setting(0.0, "with --load-on-demand, unload a model unused for this long; 0 means never")
    model_memory_budget_mb: int = setting(
        0, "with --load-on-demand, evict the least recently used models to stay under this; 0 means no limit"
    )
    pin_model: tuple[str, ...] = setting((), "with --load-on-demand, a model to load at start and keep", value="NAME")

    def __post_init__(self) -> None:
        for name in ("model_idle_secs", "model_memory_budget_mb", "pin_model"):
            if getattr(self, name) and not self.load_on_demand:
                raise InvalidArgument(f"{flag_of(name)} needs --load-on-demand=true, which brings a model back")


@hookimpl
def despina_settings() -> list[type]:
    return [OnDemandSettings]


@hookimpl
def despina_config_fields() -> list[str]:
    return [f"parameters[{MEMORY_PARAMETER}]"]


@hookimpl
def despina_check_config(config: dict[str, Any]) -> Iterator[ConfigError]:
    try:
        number_parameter(config, MEMORY_PARAMETER)
    except ConfigError as error:
        yield error


@hookimpl
def despina_configure(engine: Engine, options: Options) -> object:
    settings = options[OnDemandSettings]
    return _OnDemand(engine, settings) if settings.load_on_demand else None


class _OnDemand:
    """The plugin's state for a server with `--load-on-demand`. It joins the three parts to the engine's hooks."""

    def __init__(self, engine: Engine, settings: OnDemandSettings) -> None:
        engine.models.lazy, engine.models.pinned = True, frozenset(settings.pin_model)
        self._engine = engine
        self._settings = settings
        self._loader = DemandLoader(engine)
        self._evictor = Evictor(engine)
        self._budget = MemoryBudget(engine, self._evictor, settings.model_memory_budget_mb)

    @hookimpl
    def despina_route(self, next: Submit) -> Submit:
        return self._loader.wrap(next)

    @hookimpl
    def despina_load(self, load: Load) -> LoadObserver | None:
        return self._budget.observe(load)

    @hookimpl
    def despina_started(self) -> None:
        if self._settings.model_idle_secs:
            self._engine.run_in_background(self._evictor.evict_idle(self._settings.model_idle_secs))

    @hookimpl
    async def despina_close(self) -> None:
        await self._loader.close()
