"""Signed tokens that expire, with --token-secret-file."""

import argparse
import asyncio
import hmac
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.plugins import CommandSpec, hookimpl
from despina.plugins.access import ANY_GROUP, GROUPS, Authenticator, Denied, Headers
from despina.plugins.errors import InvalidArgument
from despina.plugins.repository import read_text
from despina.plugins.settings import Options, setting

HEADER = b"x-token"
SHORTEST_SECRET = 32


@dataclass(frozen=True)
class TokenSettings:
    """Signed tokens"""

    token_secret_file: str = setting("", "callers need a token that `despina token FILE` has signed", value="FILE")


@hookimpl
def despina_settings() -> list[type]:
    return [TokenSettings]


@hookimpl
def despina_commands() -> list[CommandSpec]:
    return [CommandSpec("token", "despina_example.signed_tokens:main", "sign a token for --token-secret-file")]


@hookimpl
def despina_authenticator(
    options: Options, changed: Callable[[], None], inherited: Mapping[str, Any]
) -> Authenticator | None:
    path = options[TokenSettings].token_secret_file
    if not path:
        return None
    # A frontend process takes the engine's secret, since the file may have changed since the start.
    return SignedTokens(inherited.get("signed_tokens") or read_secret(path), changed)


class SignedTokens(Authenticator):
    """A token is `GROUP,GROUP.EXPIRY.SIGNATURE`, where the expiry is in seconds since 1970."""

    def __init__(self, secret: str, changed: Callable[[], None]) -> None:
        self._secret = secret
        self._changed = changed
        self._next_expiry = math.inf
        """Among the tokens whose approval the server may remember."""

    def credentials(self, protocol: str) -> list[bytes]:
        return [HEADER]

    def check(self, protocol: str, group: str, headers: Headers) -> None:
        if group == "health":
            return
        claims, _, signature = headers.get(HEADER, b"").rpartition(b".")
        if not hmac.compare_digest(signature, sign(self._secret, claims)):
            raise Denied("unauthenticated", "this server needs a valid token in the header X-Token")
        groups, _, expiry = claims.decode().partition(".")
        if time.time() >= int(expiry):
            raise Denied("unauthenticated", "this token has expired")
        self._next_expiry = min(self._next_expiry, int(expiry))
        if group != ANY_GROUP and group not in groups.split(","):
            raise Denied("forbidden", f"this token is not for the group '{group}'")

    async def run(self) -> None:
        """Have the server check its callers again once a token has expired. The clock may be set, so look often."""
        while True:
            await asyncio.sleep(1)
            if time.time() >= self._next_expiry:
                self._next_expiry = math.inf
                self._changed()

    def snapshot(self) -> dict[str, Any]:
        return {"signed_tokens": self._secret}


def read_secret(path: str) -> str:
    secret = read_text(Path(path)).strip()
    if len(secret) < SHORTEST_SECRET:
        raise InvalidArgument(f"{path} must hold a secret of {SHORTEST_SECRET} or more characters")
    return secret


def sign(secret: str, claims: bytes) -> bytes:
    return hmac.digest(secret.encode(), claims, "sha256").hex().encode()


def make_token(secret: str, groups: Iterable[str], expiry: int) -> str:
    claims = f"{','.join(groups)}.{expiry}"
    return f"{claims}.{sign(secret, claims.encode()).decode()}"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("despina token", description="Print a token for the header X-Token.")
    parser.add_argument("file", help="the server's --token-secret-file")
    parser.add_argument("groups", nargs="+", choices=[*GROUPS, "metrics"], help="what the token may call")
    parser.add_argument("--seconds", type=int, default=3600, help="how long it is valid [3600]")
    flags = parser.parse_args(arguments)
    print(make_token(read_secret(flags.file), flags.groups, int(time.time()) + flags.seconds))
    return 0
