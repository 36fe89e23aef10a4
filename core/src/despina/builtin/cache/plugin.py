"""The flag and hooks of `--cache-config`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from despina.builtin.cache.responses import ResponseCache
from despina.builtin.cache.stores import FLAG, LocalStore, RedisStore
from despina.plugins import hookimpl
from despina.plugins.engine import CacheStore, Engine
from despina.plugins.errors import ConfigWarning, InvalidArgument, quote, suggest
from despina.plugins.settings import Options, scoped_pairs, setting

_STORES = {"local": LocalStore, "redis": RedisStore}


@dataclass(frozen=True)
class CacheSettings:
    """Response cache"""

    cache_config: tuple[str, ...] = setting(
        (), "local,size=BYTES or redis,host=HOST and so on", value="CACHE,KEY=VALUE"
    )


@hookimpl
def despina_settings() -> list[type]:
    return [CacheSettings]


@hookimpl
def despina_config_fields() -> list[str]:
    return ["response_cache"]


@hookimpl
def despina_cache_store(name: str, settings: Mapping[str, str]) -> CacheStore | None:
    return _STORES[name](settings) if name in _STORES else None


@hookimpl
def despina_configure(engine: Engine, options: Options) -> object:
    caches = scoped_pairs(FLAG, options[CacheSettings].cache_config, "CACHE,KEY=VALUE")
    if not caches:
        return _Off()
    if len(caches) > 1:
        raise InvalidArgument(f"{FLAG} names both {' and '.join(map(quote, caches))}; choose one")
    name, settings = caches.popitem()
    store = engine.plugins.first("despina_cache_store", name=name, settings=settings)
    if store is None:
        raise InvalidArgument(f"{FLAG} has no option {quote(name)}{suggest(name, _STORES) or '; it has local, redis'}")
    return ResponseCache(store, engine.registry)


class _Off:
    """The plugin's state without `--cache-config`. It warns of each config that asks for the cache."""

    @hookimpl
    def despina_check_config(self, config: dict[str, Any]) -> Iterator[ConfigWarning]:
        if config.get("response_cache", {}).get("enable"):
            yield ConfigWarning(f"the response cache is off: the server was started without {FLAG}", "response_cache")
