"""The interface to the engine: requests, responses and control calls."""

from despina.base.control import (
    CloseMetric,
    ControlCall,
    DeclareMetric,
    LoadModel,
    ModelConfig,
    ModelMetadata,
    ModelReady,
    ModelStatistics,
    OpenMetric,
    ReadMetric,
    RepositoryIndex,
    ServerReady,
    UnloadModel,
    UpdateMetric,
)
from despina.base.gateway import Gateway, LocalGateway, Reply, cancel
from despina.base.records import Callback, Request, Response, Submit

__all__ = [
    "Callback",
    "CloseMetric",
    "ControlCall",
    "DeclareMetric",
    "Gateway",
    "LoadModel",
    "LocalGateway",
    "ModelConfig",
    "ModelMetadata",
    "ModelReady",
    "ModelStatistics",
    "OpenMetric",
    "ReadMetric",
    "Reply",
    "RepositoryIndex",
    "Request",
    "Response",
    "ServerReady",
    "Submit",
    "UnloadModel",
    "UpdateMetric",
    "cancel",
]
