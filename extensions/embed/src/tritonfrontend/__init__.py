"""Opens and closes ports on a running `tritonserver.Server`."""

from despina import __version__ as __version__
from tritonfrontend._frontends import KServeGrpc, KServeHttp, Metrics

__all__ = ["KServeGrpc", "KServeHttp", "Metrics"]
