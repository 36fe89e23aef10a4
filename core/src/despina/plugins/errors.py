"""The error family, and help with wording a message."""

from despina.base.errors import (
    Cancelled,
    Code,
    ConfigError,
    ConfigWarning,
    Error,
    InvalidArgument,
    NotFound,
    Unavailable,
    Unsupported,
    as_error,
    error_for,
    explained,
    quote,
    suggest,
)
from despina.protocol.plan import refusal

__all__ = [
    "Cancelled",
    "Code",
    "ConfigError",
    "ConfigWarning",
    "Error",
    "InvalidArgument",
    "NotFound",
    "Unavailable",
    "Unsupported",
    "as_error",
    "error_for",
    "explained",
    "quote",
    "refusal",
    "suggest",
]
