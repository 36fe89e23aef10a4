"""The interface to the engine: requests, responses and control calls."""

from despina.base.control import (
    CloseMetric,
    ControlCall,
    DeclareMetric,
    LoadModel,
    ModelConfig,
    ModelDescription,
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
from despina.base.records import DESCRIPTION, TIMING, Callback, Request, Response, Submit

__all__ = [
    "DESCRIPTION",
    "TIMING",
    "Callback",
    "CloseMetric",
    "ControlCall",
    "DeclareMetric",
    "Gateway",
    "LoadModel",
    "LocalGateway",
    "ModelConfig",
    "ModelDescription",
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
