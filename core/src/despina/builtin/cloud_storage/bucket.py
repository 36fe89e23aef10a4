"""The few things asked of an object store, through obstore."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from despina.builtin.cloud_storage.credentials import settings_for
from despina.builtin.cloud_storage.location import Location
from despina.plugins.errors import Error, Unavailable, Unsupported
from despina.plugins.repository import read_text, without_surrogates

# obstore's own retries go on for three minutes, and a load call would hang for as long. It stops at the first limit
# that it reaches, so the count is one that the pauses cannot reach within the time.
_RETRIES = {
    "retry_timeout": timedelta(seconds=20),
    "max_retries": 1000,
    "backoff": {"init_backoff": timedelta(milliseconds=100), "max_backoff": timedelta(seconds=2), "base": 2},
}
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "600s"}


class Blob(NamedTuple):
    key: str
    """Its path under the repository."""
    size: int
    tag: str
    """The ETag, if the store has them."""
    modified: float


class Bucket:
    """Lists, reads and writes the objects under one `Location`. Every method blocks, and any thread may call it."""

    def __init__(self, location: Location) -> None:
        try:
            import obstore.store
        except ImportError:
            raise Unsupported(
                f"{location.scheme}:// repositories need Despina's `cloud` extra; run `pip install obstore botocore`"
            ) from None
        self._classes = obstore.store
        self.location = location
        self._connection: tuple[dict[str, str], Any] | None = None

    def _store(self, *, refresh: bool = False) -> Any:
        """Credentials are read again for each listing, so that they can be rotated."""
        if self._connection is None or refresh:
            settings = settings_for(self.location, os.environ)
            if self._connection is None or self._connection[0] != settings:
                self._connection = settings, self._connect(dict(settings))
        return self._connection[1]

    def _connect(self, settings: dict[str, Any]) -> Any:
        location = self.location
        endpoint = settings.get("endpoint", "")
        if location.scheme == "gs":
            endpoint = os.environ.get("GOOGLE_BASE_URL", "")
        client = {**_TIMEOUTS, **({"allow_http": True} if endpoint.startswith("http://") else {})}
        if bundle := settings.pop("ca_bundle", ""):
            client["root_certificate"] = without_surrogates(read_text(Path(bundle).expanduser(), comments=True))
        options: dict[str, Any] = {
            "prefix": location.prefix or None,
            "client_options": client,
            "retry_config": _RETRIES,
        }
        if location.scheme != "s3":
            kind = self._classes.GCSStore if location.scheme == "gs" else self._classes.AzureStore
            return kind(location.bucket, **options, **settings)
        if "access_key_id" in settings:
            # As settings, these would be mixed with a session token from the environment.
            keys = {name: settings.pop(name, None) for name in ("access_key_id", "secret_access_key", "token")}
            options["credential_provider"] = lambda: {**keys, "expires_at": None}
        if endpoint:
            settings["aws_endpoint_url_s3"] = endpoint
        # Several S3 services lack the call that deletes many objects.
        return self._classes.S3Store(location.bucket, disable_bulk_delete=True, **options, **settings)

    def list(self, folder: str = "") -> list[Blob]:
        """Everything under a folder, however many pages that takes."""
        with self._explained("list", folder):
            return [
                Blob(meta["path"], meta["size"], meta["e_tag"] or "", meta["last_modified"].timestamp())
                for page in self._store(refresh=True).list(folder or None, chunk_size=1000)
                for meta in page
            ]

    def read(self, blob: Blob, start: int, end: int) -> Iterator[bytes]:
        """Fails if the object is no longer the one that was listed, so that parts of two are never joined."""
        with self._explained("download", blob.key):
            options: dict[str, Any] = {"if_match": blob.tag} if blob.tag else {}
            if end - start < blob.size:
                options["range"] = (start, end)
            yield from self._store().get(blob.key, options=options).stream(min_chunk_size=1 << 20)

    def write(self, key: str, content: bytes | None) -> None:
        """None deletes."""
        with self._explained("write", key):
            if content is not None:
                self._store().put(key, content)
            else:
                with contextlib.suppress(FileNotFoundError):
                    self._store().delete(key)

    @contextlib.contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise Unavailable(f"cannot {verb} {self.location.url}/{key}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    """One line. A store's reply can repeat the session token, and a URL's query can be a signature."""
    text = str(error)
    if type(error).__name__ == "PreconditionError":
        return "it changed while it was being downloaded"
    if code := re.search(r"<Code>([\w.]+)</Code>\s*<Message>([^<\n]*)", text):
        return f"{code[2].rstrip('.')} ({code[1]})"
    if fault := re.search(r"InvalidCertificate\(\s*(\w+)", text):
        return f"its certificate is not accepted ({fault[1]}); for S3, AWS_CA_BUNDLE names a private authority"
    summary = re.sub(r"\?\S+", "", text.partition("\n")[0].partition("<")[0])[:300].rstrip(": ")
    root = re.search(r'kind: \w+,\s*message: "([^"]+)"', text)
    return root[1] if root else summary
