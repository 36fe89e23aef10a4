"""The authenticator behind --api-key-file, --http-restricted-api and --grpc-restricted-protocol."""

import asyncio
import hashlib
import hmac
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.plugins.access import ANY_GROUP, Authenticator, Denied, Headers
from despina.plugins.errors import Error, InvalidArgument, quote, suggest
from despina.plugins.repository import read_text
from despina.plugins.settings import setting

log = logging.getLogger("despina")

INFERENCE, ADMINISTRATION = "inference", "administration"
METRICS = "metrics"
"""Every key may read the metrics. This right gives nothing else, so it suits a port that has no TLS."""

RIGHTS: dict[str, tuple[str, ...]] = {
    "health": (),
    "inference": (INFERENCE,),
    "metadata": (INFERENCE, ADMINISTRATION),
    "model-config": (INFERENCE, ADMINISTRATION),
    "statistics": (INFERENCE, ADMINISTRATION),
    "model-repository": (ADMINISTRATION,),
    "shared-memory": (ADMINISTRATION,),
    "trace": (ADMINISTRATION,),
    "logging": (ADMINISTRATION,),
}
"""Triton's groups of routes and methods, and the rights of which a key needs one. Probes need no key."""

_SHORTEST_KEY = 16
_TOKEN = re.compile(r"[\x21-\x7e]+")
_REREAD_SECS = 1.0

Keys = dict[bytes, frozenset[str]]


@dataclass(frozen=True)
class ApiKeySettings:
    """Access"""

    api_key_file: str = setting("", "bearer keys, one to a line; reread when it changes", value="FILE")
    allow_anonymous_metrics: bool = setting(False, "with --api-key-file, serve the metrics without a key")
    http_restricted_api: tuple[str, ...] = setting((), "routes that need a header", value="GROUP,...:KEY=VALUE")
    grpc_restricted_protocol: tuple[str, ...] = setting((), "methods that need metadata", value="GROUP,...:KEY=VALUE")


class ApiKeys(Authenticator):
    """Owns the keys that are in force, and follows their file."""

    def __init__(
        self, settings: ApiKeySettings, changed: Callable[[], None], inherited: Mapping[str, list[str]] | None = None
    ) -> None:
        """`inherited` has the keys of another process. They hold if the file is faulty by now."""
        self._restricted = {
            "http": _restrictions("--http-restricted-api", settings.http_restricted_api, ""),
            "grpc": _restrictions(
                "--grpc-restricted-protocol", settings.grpc_restricted_protocol, "triton-grpc-protocol-"
            ),
        }
        self._path = Path(settings.api_key_file) if settings.api_key_file else None
        self._anonymous_metrics = settings.allow_anonymous_metrics
        self._changed = changed
        self._complaint = ""
        self._keys: Keys = {}
        if self._path is not None:
            try:
                self._keys = read_keys(self._path)
            except Error:
                if inherited is None:
                    raise
                self._keys = {bytes.fromhex(digest): frozenset(rights) for digest, rights in inherited.items()}

    def credentials(self, protocol: str) -> set[bytes]:
        names = {name for name, _ in self._restricted[protocol].values()}
        return names if self._path is None else names | {b"authorization"}

    def snapshot(self) -> dict[str, Any]:
        return {"api_keys": {digest.hex(): sorted(rights) for digest, rights in self._keys.items()}}

    def check(self, protocol: str, group: str, headers: Headers) -> None:
        if self._path is not None:
            self._check_key(group, headers)
        if group in self._restricted[protocol]:
            name, value = self._restricted[protocol][group]
            if not hmac.compare_digest(headers.get(name, b""), value):
                what = "API" if protocol == "http" else "protocol"
                raise Denied("restricted", f"This {what} is restricted, expecting header '{name.decode()}'")

    def _check_key(self, group: str, headers: Headers) -> None:
        if group == ANY_GROUP:
            self.rights(headers)
        elif group == METRICS:
            if not self._anonymous_metrics:
                self.rights(headers, "; --allow-anonymous-metrics=true opens the metrics")
        # The group of another plugin's port takes the strongest right.
        elif (needed := RIGHTS.get(group, (ADMINISTRATION,))) and self.rights(headers).isdisjoint(needed):
            raise Denied("forbidden", f"this key lacks the right '{needed[0]}'")

    def rights(self, headers: Headers, advice: str = "") -> frozenset[str]:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            message = "this server needs a key: send the header 'Authorization: Bearer KEY'"
            raise Denied("unauthenticated", message + advice)
        # Looked up by digest, so that the time taken says nothing of a key.
        if (rights := self._keys.get(_digest(key.strip()))) is None:
            raise Denied("unauthenticated", "this key is not valid" + advice)
        return rights

    async def run(self) -> None:
        while self._path is not None:
            await asyncio.sleep(_REREAD_SECS)
            await asyncio.to_thread(self._reread, self._path)

    def _reread(self, path: Path) -> None:
        """While the file is faulty or missing, the last good keys hold."""
        try:
            keys = read_keys(path)
        except Error as error:
            if error.message != self._complaint:
                log.error("%s; the earlier keys stay in force", error.message)
            self._complaint = error.message
            return
        self._complaint = ""
        if keys != self._keys:
            self._keys = keys
            self._changed()
            log.info("%s has changed, and holds %d keys", path, len(keys))


def read_keys(path: Path) -> Keys:
    """Each line is rights, then a key. No message quotes a line, since any part of it may be the secret."""
    keys: Keys = {}
    for number, line in enumerate(read_text(path, comments=True).splitlines(), 1):
        words = re.split(r"(?:^|\s)#", line)[0].replace(",", " ").split()
        if not words:
            continue
        *rights, key = words
        granted = frozenset(right.lower() for right in rights)
        if not granted or not granted <= {INFERENCE, ADMINISTRATION, METRICS}:
            known = f"'{INFERENCE}', '{ADMINISTRATION}' and '{METRICS}'"
            raise InvalidArgument(f"{path}:{number}: a line is one or more of {known}, then one key")
        if len(key) < _SHORTEST_KEY or not _TOKEN.fullmatch(key) or key[0] in "'\"":
            raise InvalidArgument(f"{path}:{number}: a key is {_SHORTEST_KEY} or more ASCII characters, without quotes")
        digest = _digest(key.encode())
        keys[digest] = keys.get(digest, frozenset()) | granted
    return keys


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _restrictions(flag: str, items: Iterable[str], prefix: str) -> dict[str, tuple[bytes, bytes]]:
    rules = {}
    for item in items:
        groups, _, header = item.partition(":")
        name, _, value = header.partition("=")
        if not (_TOKEN.fullmatch(name) and value):
            raise InvalidArgument(f"{flag} takes GROUP,...:KEY=VALUE")
        for group in groups.split(","):
            if group not in RIGHTS:
                raise InvalidArgument(
                    f"{flag} has no group {quote(group)}{suggest(group, RIGHTS) or '; it has ' + ', '.join(RIGHTS)}"
                )
            if group in rules:
                raise InvalidArgument(f"{flag} restricts '{group}' twice")
            rules[group] = ((prefix + name).lower().encode(), value.encode())
    return rules
