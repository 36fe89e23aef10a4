"""The engine, its models, and the ways to take part in loading and running them."""

from despina.backend.names import from_properties
from despina.engine.engine import Engine
from despina.engine.execution.cache_store import CacheStore
from despina.engine.execution.limiter import InstanceLimiter, LimitedInstance
from despina.engine.execution.model_version import ModelVersion
from despina.engine.execution.pending import PendingRequests
from despina.engine.gpus import Gpu
from despina.engine.models.names import names_difference, renaming, with_labels
from despina.engine.models.observer import Load, LoadObserver
from despina.engine.models.operation import LoadRequest, Operation
from despina.engine.models.registry import NO_VERSION, ModelRegistry
from despina.engine.models.selection import VersionQuestion, VersionSelection
from despina.engine.models.states import ModelRecord
from despina.engine.statistics.custom_metrics import Sample
from despina.hosting.child import Environment
from despina.hosting.runner import Times

__all__ = [
    "NO_VERSION",
    "CacheStore",
    "Engine",
    "Environment",
    "Gpu",
    "InstanceLimiter",
    "LimitedInstance",
    "Load",
    "LoadObserver",
    "LoadRequest",
    "ModelRecord",
    "ModelRegistry",
    "ModelVersion",
    "Operation",
    "PendingRequests",
    "Sample",
    "Times",
    "VersionQuestion",
    "VersionSelection",
    "from_properties",
    "names_difference",
    "renaming",
    "with_labels",
]
