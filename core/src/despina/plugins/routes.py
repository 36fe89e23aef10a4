"""For adding routes to the HTTP port. It imports FastAPI, which is slow."""

from despina.frontends.http.inference_routes import ModelResponses
from despina.frontends.http.routing import Routes, named_model
from despina.frontends.inference import decoding_fault, text_weight

__all__ = ["ModelResponses", "Routes", "decoding_fault", "named_model", "text_weight"]
