"""The protobuf messages of the gRPC service and of a config, for a client or a tool."""

from despina.config.convert import to_dict
from despina.schema import POOL, SERVICE, message_class

__all__ = ["POOL", "SERVICE", "message_class", "to_dict"]
