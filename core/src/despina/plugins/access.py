"""For an authenticator, and for a port that checks access."""

from despina.frontends.endpoints import GROUPS, PUBLIC
from despina.frontends.net.access import ANY_GROUP, Authenticator, Denied, Headers

__all__ = ["ANY_GROUP", "GROUPS", "PUBLIC", "Authenticator", "Denied", "Headers"]
