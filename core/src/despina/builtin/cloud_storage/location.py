"""Triton's forms of a repository's URL."""

import re
from dataclasses import dataclass

from despina.plugins.errors import InvalidArgument

FORMS = {
    "s3": "s3://BUCKET/PATH, s3://HOST:PORT/BUCKET/PATH or s3://https://HOST:PORT/BUCKET/PATH",
    "gs": "gs://BUCKET/PATH",
    "as": "as://ACCOUNT/CONTAINER/PATH",
}


@dataclass(frozen=True)
class Location:
    url: str
    scheme: str
    bucket: str
    prefix: str
    endpoint: str = ""
    """An S3 service other than Amazon's."""
    account: str = ""
    """Azure's storage account."""

    @classmethod
    def parse(cls, url: str) -> "Location":
        """The scheme must be one of `FORMS`."""
        scheme, _, rest = url.partition("://")
        protocol = re.match(r"https?://", rest) if scheme == "s3" else None
        parts = [part for part in rest[protocol.end() if protocol else 0 :].split("/") if part]
        # The URL appears in logs and in errors, so this one is not repeated.
        if "?" in rest or (parts and "@" in parts[0]) or re.search(r":[^/]*[^/\d][^/]*/.*@", "/".join(parts)):
            raise InvalidArgument(f"a repository's URL cannot hold credentials or a query; write {FORMS[scheme]}")
        endpoint = account = ""
        if parts and scheme == "s3" and (protocol or ":" in parts[0]):
            endpoint = (protocol[0] if protocol else "http://") + parts.pop(0)
        elif parts and scheme == "as":
            account = parts.pop(0).removesuffix(".blob.core.windows.net")
        if not parts or not re.fullmatch(r"[\w$][\w.-]*", parts[0], re.ASCII) or {".", ".."} & set(parts):
            raise InvalidArgument(f"the model repository {url} names no bucket; write {FORMS[scheme]}")
        if endpoint and not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?", endpoint, re.ASCII):
            raise InvalidArgument(f"the model repository {url} has a malformed HOST:PORT; write {FORMS[scheme]}")
        return cls(url.rstrip("/"), scheme, parts[0], "/".join(parts[1:]), endpoint, account)
