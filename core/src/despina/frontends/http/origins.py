"""Which web pages may call the server. A browser names the page in `Origin`; other clients send none."""

import contextlib
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from despina.base.errors import InvalidArgument, quote
from despina.frontends.http.head import Fields
from despina.frontends.http.replies import Refusal, header_lines


class Origins:
    """Checks a port's requests against --cors-origin and --allowed-host.

    On loopback it also guards against DNS rebinding: anyone can point a name of their own at 127.0.0.1, and a page from
    that name would pass for one of the server's.
    """

    def __init__(self, allowed: Iterable[str], hosts: Iterable[str] = (), *, loopback: bool) -> None:
        """`hosts` are the names by which the operator reaches a server on loopback."""
        self._allowed = {origin.rstrip("/") for origin in _items(allowed)}
        for origin in self._allowed - {"*"}:
            if "://" not in origin or "/" in origin.partition("://")[2] or "*" in origin:
                raise InvalidArgument(f"--cors-origin is {quote(origin)} but takes * or one like https://example.com")
        for host in _items(hosts):
            if "/" in host or "*" in host or not _host_name(host):
                raise InvalidArgument(f"--allowed-host is {quote(host)} but takes a name like models.example.com")
        self._hosts = {_host_name(host.rpartition("://")[2]) for host in (*_items(hosts), *self._allowed)}
        self._loopback = loopback

    def check(self, head: Fields) -> bytes:
        """Raise, or return the header lines that let the page read the answer."""
        origin, host = head.text(b"origin"), head.text(b"host")
        if origin and (origin.lower() in self._allowed or "*" in self._allowed):
            exposed = "Inference-Header-Content-Length, Retry-After"
            return header_lines(
                {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": exposed, "Vary": "Origin"}
            )
        if origin and (origin.partition("://")[2].lower() != host.lower() or self._may_be_rebound(host)):
            raise Refusal(403, f"a page from {quote(origin)} may not call this server; allow it with --cors-origin")
        return b""

    def check_host(self, head: Fields) -> None:
        """A page sends no `Origin` with a GET or HEAD to its own host, so there only `Host` gives it away."""
        host = head.text(b"host")
        if head.method in ("GET", "HEAD") and host and self._may_be_rebound(host):
            raise Refusal(
                403,
                f"this server listens on loopback, but was called as {quote(host)}, as a web page that rebinds its "
                "name would; if that name is yours or your proxy's, allow it with --allowed-host",
            )

    def _may_be_rebound(self, host: str) -> bool:
        name = _host_name(host)
        if not self._loopback or name == "localhost" or name.endswith(".localhost") or (name and name in self._hosts):
            return False
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return True
        return False


def preflight_headers(head: Fields) -> bytes:
    return header_lines(
        {
            "Access-Control-Allow-Methods": head.text(b"access-control-request-method"),
            "Access-Control-Allow-Headers": head.text(b"access-control-request-headers"),
            "Access-Control-Max-Age": "600",
        }
    )


def _items(flags: Iterable[str]) -> list[str]:
    return [item.strip().lower() for flag in flags for item in flag.split(",")]


def _host_name(host: str) -> str:
    """Without its port, and in lower case. Empty if it is not a host."""
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return ""
