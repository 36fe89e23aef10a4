"""Certificates for a port, and what a TLS connection needs that a plain one does not."""

import asyncio
import contextlib
import os
import socket
import ssl
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from despina.base.errors import InvalidArgument


class Tls(NamedTuple):
    """A port's checked certificates."""

    context: ssl.SSLContext
    cert: Path
    key: Path
    root: Path | None
    """Set if clients must show a certificate."""
    contents: dict[str, bytes]
    """What each file held, by its path."""


def load_tls(port: str, settings: object, inherited: Mapping[str, bytes] = {}) -> Tls | None:
    """`inherited` has the `contents` that the server started with. They stand in for the files."""
    files = {name: getattr(settings, f"{port}_{name}") for name in ("server_cert", "server_key", "root_cert")}
    with contextlib.ExitStack() as copies:
        for name, path in files.items():
            if path in inherited:
                files[name] = copies.enter_context(_nameless_file(inherited[path]))
        return _load(port, settings, files)


@contextlib.contextmanager
def _nameless_file(content: bytes) -> Iterator[str]:
    """OpenSSL wants a path, and a private key should not get one that others can open."""
    with open(os.memfd_create("tls"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"


def _load(port: str, settings: object, files: dict[str, str]) -> Tls | None:
    mutual = getattr(settings, f"{port}_use_ssl_mutual")
    flags = {name: f"--{port}-{name.replace('_', '-')}" for name in files}
    if not (mutual or getattr(settings, f"{port}_use_ssl")):
        if given := [name for name, path in files.items() if path]:
            raise InvalidArgument(f"{flags[given[0]]} has no effect without --{port}-use-ssl=true")
        return None
    contents = {}
    switch = f"--{port}-use-ssl-mutual" if mutual else f"--{port}-use-ssl"
    needed = list(files) if mutual else ["server_cert", "server_key"]
    for name in needed:
        if not files[name]:
            raise InvalidArgument(f"{switch} needs {flags[name]}")
        try:
            with open(files[name], "rb") as file:
                contents[files[name]] = file.read()
                if file.seekable():
                    file.seek(0)  # Outside Linux, all who open a path in /dev/fd share one position.
        except OSError as error:
            raise InvalidArgument(f"cannot read {flags[name]}, {files[name]}: {error.strerror}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if port == "grpc":
        # What HTTP/2 demands of TLS 1.2: RFC 9113, section 9.2.
        context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
        context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["h2" if port == "grpc" else "http/1.1"])

    def no_password() -> str:
        raise InvalidArgument(f"{flags['server_key']}, {files['server_key']}, is encrypted; give one with no password")

    try:
        context.load_cert_chain(files["server_cert"], files["server_key"], no_password)
    except ssl.SSLError as error:
        fault = "do not belong together" if "MISMATCH" in str(error) else "must be a certificate and its key, in PEM"
        raise InvalidArgument(f"{files['server_cert']} and {files['server_key']} {fault}") from None
    if mutual:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(files["root_cert"])
        except ssl.SSLError:
            raise InvalidArgument(f"{flags['root_cert']}, {files['root_cert']}, holds no certificate in PEM") from None
    root = Path(files["root_cert"]) if mutual else None
    return Tls(context, Path(files["server_cert"]), Path(files["server_key"]), root, contents)


def limit_stalls(accepted: socket.socket, seconds: float) -> None:
    """Have the kernel drop a client that reads nothing. A TLS transport hides some of what it has yet to send."""
    with contextlib.suppress(AttributeError):
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(seconds * 1000, 2**31 - 1)))


def close_transport(transport: asyncio.Transport) -> None:
    """Close once all is sent.

    A TLS transport would wait 30 seconds for the client's close_notify, which idle pools never send, and then cut off
    whatever a slow client had yet to read. Shutting down the socket's input avoids both.
    """
    if transport.is_closing():
        return
    all_sent = transport.get_extra_info("ssl_object") is not None and not transport.get_write_buffer_size()
    underlying = transport.get_extra_info("socket") if all_sent else None
    transport.close()
    if underlying is not None:
        # What the transport hands out is a stand-in that cannot do this.
        with contextlib.suppress(OSError), underlying.dup() as duplicate:
            duplicate.shutdown(socket.SHUT_RD)
