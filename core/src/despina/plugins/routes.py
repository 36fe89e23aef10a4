"""For adding routes to the HTTP port, or offering them on another. It imports FastAPI, which is slow."""

from despina.frontends.http.alias_port import AliasPort
from despina.frontends.http.inference_routes import ModelResponses
from despina.frontends.http.routing import Routes, named_model, read_body
from despina.frontends.inference import decoding_fault, text_weight

__all__ = ["AliasPort", "ModelResponses", "Routes", "decoding_fault", "named_model", "read_body", "text_weight"]
