"""A server's address and credentials, from a URL or from the flags."""

import argparse
import os
import re
import ssl
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from despina.plugins.errors import InvalidArgument, Unavailable, quote

_SCHEMES = {"http": ("http", False), "https": ("http", True), "grpc": ("grpc", False), "grpcs": ("grpc", True)}
_PORTS = {"http": 8000, "grpc": 8001}


@dataclass(frozen=True)
class Endpoint:
    """A server's address, with the headers and TLS settings to reach it. It opens no connection."""

    protocol: str
    host: str
    port: int
    tls: bool = False
    prefix: str = ""
    """The path in front of /v2, behind a proxy."""
    headers: tuple[tuple[str, str], ...] = ()
    ca_file: Path | None = None
    timeout: float = 120

    @classmethod
    def parse(
        cls,
        url: str,
        protocol: str = "",
        headers: Sequence[str] = (),
        ca_file: Path | None = None,
        timeout: float = 120,
    ) -> "Endpoint":
        fault = InvalidArgument(f"the address {quote(url)} is not HOST:PORT or an http, https, grpc or grpcs URL")
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"{protocol or 'http'}://{url}")
            port = parts.port
        except ValueError:
            raise fault from None
        if parts.scheme not in _SCHEMES or not parts.hostname or not re.fullmatch(r"[!-~]+", url):
            raise fault
        if parts.username is not None:
            raise InvalidArgument("an address cannot hold a user name; send credentials with -H 'Authorization: ...'")
        implied, tls = _SCHEMES[parts.scheme]
        protocol = protocol or implied
        prefix = parts.path.rstrip("/").removesuffix("/v2")
        port = port or (443 if tls else _PORTS[protocol])
        return cls(protocol, parts.hostname, port, tls, prefix, _headers(headers), ca_file, timeout)

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> "Endpoint":
        headers = flags.header
        if (key := os.environ.get("DESPINA_API_KEY", "").strip()) and "authorization" not in dict(_headers(headers)):
            headers = [*headers, f"authorization: Bearer {key}"]
        return cls.parse(flags.url, flags.protocol, headers, flags.ca_file, flags.timeout)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        scheme = f"{self.protocol}s" if self.tls else self.protocol
        return f"{scheme}://{self.authority}{self.prefix}"

    def model_path(self, name: str, version: str = "") -> str:
        segment = urllib.parse.quote
        return f"/v2/models/{segment(name, '')}" + (f"/versions/{segment(version, '')}" if version else "")

    def tls_context(self) -> ssl.SSLContext | None:
        if not self.tls:
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise InvalidArgument(f"cannot read certificates from {self.ca_file}: {error.strerror}") from None
        context.set_alpn_protocols(["h2" if self.protocol == "grpc" else "http/1.1"])
        return context

    def unreachable(self, cause: object) -> Unavailable:
        name = "gRPC" if self.protocol == "grpc" else "HTTP"
        return Unavailable(f"no answer from {self}: {cause}; is the server running, and is that its {name} port?")


def _headers(lines: Sequence[str]) -> tuple[tuple[str, str], ...]:
    pairs = []
    for line in lines:
        match = re.fullmatch(r"([\w!#$%&'*+.^`|~-]+):[ \t]*([ -~]*)", line, re.ASCII)
        if match is None:
            # The value may be a secret.
            raise InvalidArgument(f"the header {quote(line.partition(':')[0])} is not NAME:VALUE in printable ASCII")
        pairs.append((match[1].lower(), match[2].strip()))
    return tuple(pairs)
