"""Who may call what. Every transport asks the same `Access`."""

import hashlib
import hmac
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from despina.base.errors import Error, InvalidArgument, quote, suggest
from despina.config import read_text
from despina.frontends.settings import AccessSettings

log = logging.getLogger("despina")

PUBLIC = "public"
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

Headers = Mapping[bytes, bytes]
Keys = dict[bytes, frozenset[str]]


class Denied(Exception):
    """`reason` is `unauthenticated`, `forbidden`, or `restricted` for Triton's own flags."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message


class Access:
    def __init__(self, settings: AccessSettings, inherited: Mapping[str, Iterable[str]] | None = None) -> None:
        """`inherited` is the `snapshot` of another process. It holds if the file is faulty by now."""
        self._restricted = {
            "http": _restrictions("--http-restricted-api", settings.http_restricted_api, ""),
            "grpc": _restrictions(
                "--grpc-restricted-protocol", settings.grpc_restricted_protocol, "triton-grpc-protocol-"
            ),
        }
        self.secret_headers = {b"authorization", b"proxy-authorization", b"cookie"} if settings.api_key_file else set()
        """What is never forwarded to a model."""
        self.secret_headers |= {name for rules in self._restricted.values() for name, _ in rules.values()}
        self._path = Path(settings.api_key_file) if settings.api_key_file else None
        self._anonymous_metrics = settings.allow_anonymous_metrics
        self._keys: Keys | None = None
        if self._path is not None:
            try:
                self._keys = read_keys(self._path)
            except Error:
                if inherited is None:
                    raise
                self._keys = {bytes.fromhex(digest): frozenset(rights) for digest, rights in inherited.items()}
        self._complaint = ""
        self.generation = 0
        """Goes up when the keys change, so that remembered verdicts are checked again."""

    def credentials(self, wire: str) -> set[bytes]:
        """The names of the headers that `check` reads."""
        names = {name for name, _ in self._restricted[wire].values()}
        return names if self._keys is None else names | {b"authorization"}

    def snapshot(self) -> dict[str, list[str]]:
        """The digests of the keys in force, and their rights."""
        return {digest.hex(): sorted(rights) for digest, rights in (self._keys or {}).items()}

    def check(self, wire: str, group: str, headers: Headers) -> None:
        if group == PUBLIC:
            return
        if self._keys is not None and RIGHTS[group] and self.rights(headers).isdisjoint(RIGHTS[group]):
            raise Denied("forbidden", f"this key lacks the right '{RIGHTS[group][0]}'")
        if group in self._restricted[wire]:
            name, value = self._restricted[wire][group]
            if not hmac.compare_digest(headers.get(name, b""), value):
                what = "API" if wire == "http" else "protocol"
                raise Denied("restricted", f"This {what} is restricted, expecting header '{name.decode()}'")

    def check_metrics(self, headers: Headers) -> None:
        if not self._anonymous_metrics:
            self.rights(headers)

    def rights(self, headers: Headers) -> frozenset[str]:
        if self._keys is None:
            return frozenset((INFERENCE, ADMINISTRATION))
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise Denied("unauthenticated", "this server needs a key: send the header 'Authorization: Bearer KEY'")
        # Looked up by digest, so that the time taken says nothing of a key.
        if (rights := self._keys.get(_digest(key.strip()))) is None:
            raise Denied("unauthenticated", "this key is not valid")
        return rights

    def refresh(self) -> None:
        """Read the file again. While it is faulty or missing, the last good keys hold. Call this off the loop."""
        if self._path is None:
            return
        try:
            keys = read_keys(self._path)
        except Error as error:
            if error.message != self._complaint:
                log.error("%s; the earlier keys stay in force", error.message)
            self._complaint = error.message
            return
        self._complaint = ""
        if keys != self._keys:
            self._keys = keys
            self.generation += 1
            log.info("%s has changed, and holds %d keys", self._path, len(keys))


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
