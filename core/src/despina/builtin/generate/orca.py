"""ORCA's load report: a header that tells a load balancer how full a language model's KV cache is."""

import json
import math
from dataclasses import dataclass

from despina.plugins.engine import Engine
from despina.plugins.gateway import ControlCall

FORMAT_HEADER = "endpoint-load-metrics-format"
REPORT_HEADER = "endpoint-load-metrics"
FORMATS = ("json", "text")

_METRIC, _KIND = "nv_trt_llm_kv_cache_block_metrics", "kv_cache_block_type"


@dataclass(frozen=True)
class KvCacheLoad(ControlCall[list[float] | None]):
    """The share of a model's KV cache that is in use, and the tokens that the cache holds. None if it does not say."""

    model: str


def kv_cache_load(engine: Engine, model: str) -> list[float] | None:
    """Series that differ in other labels, such as those of several instances, are caches of their own, and add up."""
    family = engine.custom_metrics.get(_METRIC)
    caches: dict[frozenset[tuple[str, str]], dict[str, float]] = {}
    for key, series in family.series.items() if family else ():
        labels = dict(key)
        kind = labels.pop(_KIND, "")
        if labels.get("model", model) == model:
            caches.setdefault(frozenset(labels.items()), {})[kind] = series.value
    whole = [cache for cache in caches.values() if cache.keys() >= {"used", "max", "tokens_per"}]
    used, blocks = (sum(cache[kind] for cache in whole) for kind in ("used", "max"))
    tokens = sum(cache["max"] * cache["tokens_per"] for cache in whole)
    if not (blocks > 0 and 0 <= used / blocks < math.inf and 0 <= tokens < math.inf):
        return None
    return [used / blocks, tokens]


def report(format: str, utilization: float, tokens: float) -> str:
    if format == "json":
        named = {"kv_cache_utilization": round(utilization, 6), "max_token_capacity": int(tokens)}
        return "JSON " + json.dumps({"named_metrics": named}, separators=(",", ":"))
    return f"TEXT named_metrics.kv_cache_utilization={utilization:.6f}, named_metrics.max_token_capacity={int(tokens)}"
