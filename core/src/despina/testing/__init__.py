"""Helpers for testing backends and models against a real server. `Conformance` needs the `testing` extra."""

from typing import TYPE_CHECKING, Any

from despina.base.shapes import output_shape
from despina.testing.models import load_config, write_model
from despina.testing.process import ServerProcess
from despina.testing.sample import SampleModel

if TYPE_CHECKING:
    from despina.testing.conformance import Conformance

__all__ = ["Conformance", "SampleModel", "ServerProcess", "load_config", "output_shape", "write_model"]


def __getattr__(name: str) -> Any:
    # The rest of this package works without pytest and tritonclient.
    if name == "Conformance":
        from despina.testing.conformance import Conformance

        return Conformance
    raise AttributeError(f"module 'despina.testing' has no attribute {name!r}")
