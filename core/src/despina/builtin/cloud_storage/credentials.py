"""Triton's conventions for credentials, as obstore's settings. What they leave open, obstore finds by itself."""

import configparser
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from despina.builtin.cloud_storage.location import Location
from despina.plugins.errors import InvalidArgument, Unsupported, quote
from despina.plugins.repository import read_text

_FILE = "TRITON_CLOUD_CREDENTIAL_PATH"
# The ways of a profile to sign in that obstore cannot follow.
_INDIRECT = ("role_arn", "credential_process", "sso_session", "sso_start_url")
# With one of these, obstore does not turn to the machine's metadata service.
_AWS_WAYS = ("WEB_IDENTITY_TOKEN_FILE", "CONTAINER_CREDENTIALS_RELATIVE_URI", "CONTAINER_CREDENTIALS_FULL_URI")
_GOOGLE_WAYS = ("SERVICE_ACCOUNT", "SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT_KEY", "BEARER_TOKEN")


def settings_for(location: Location, env: Mapping[str, str]) -> dict[str, str]:
    """No message raised here repeats what a file of credentials holds."""
    entry = _entry(location, env)
    if location.scheme == "gs":
        found = _google(location, entry, env)
    elif location.scheme == "s3":
        found = _s3(location, entry or {}, env)
    else:
        found = _azure(location, entry or {}, env)
    return {key: value for key, value in found.items() if value}


def _entry(location: Location, env: Mapping[str, str]) -> Any:
    """The entry of the credential file whose name is the longest start of the URL."""
    if not (path := env.get(_FILE)):
        return None
    try:
        entries = json.loads(read_text(Path(path))).get(location.scheme, {})
        matches = [name for name in entries if f"{location.url}/".startswith(name)]
        entry = entries[max(matches, key=len)] if matches else None
        if entry is None:
            return None
        values = [entry] if location.scheme == "gs" else entry.values()
        if not all(isinstance(value, str) for value in values):
            raise TypeError
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{path}:{error.lineno}: {_FILE} is not JSON: {error.msg}") from None
    except (AttributeError, TypeError, RecursionError):
        wanted = "the path of a key file" if location.scheme == "gs" else "an object of strings"
        raise InvalidArgument(f"{path}: '{location.scheme}' must map the start of a URL to {wanted}") from None
    return entry


def _google(location: Location, entry: str | None, env: Mapping[str, str]) -> dict[str, str | None]:
    path = entry or env.get("GOOGLE_APPLICATION_CREDENTIALS")
    # obstore looks for gcloud's file only in its usual place.
    gcloud = Path(env.get("CLOUDSDK_CONFIG") or _home(env) / ".config/gcloud", "application_default_credentials.json")
    if not path and not _has_other_way("GOOGLE", _GOOGLE_WAYS, env):
        if os.path.isfile(gcloud):
            path = str(gcloud)
        elif _is_on("NO_GCE_CHECK", env):
            raise _no_credentials(location, "NO_GCE_CHECK", "GOOGLE_APPLICATION_CREDENTIALS")
    return {"application_credentials": path}


def _s3(location: Location, entry: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str | None]:
    name = entry.get("profile") or env.get("AWS_PROFILE", "")
    keys: list[str | None] = [None] * 3
    if entry.get("key_id"):
        keys = [entry["key_id"], entry.get("secret_key"), entry.get("session_token")]
    elif env.get("AWS_ACCESS_KEY_ID") and not entry.get("profile"):
        keys = [env.get(f"AWS_{part}") for part in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")]
    profile = _profile(name or "default", env)
    other_way = _has_other_way("AWS", _AWS_WAYS, env)
    if not keys[0] and (name or not other_way or "aws_access_key_id" in profile):
        keys = _keys_of(name, profile)
    if not keys[0] and not other_way and _is_on("AWS_EC2_METADATA_DISABLED", env):
        raise _no_credentials(location, "AWS_EC2_METADATA_DISABLED", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if keys[0] and not keys[1]:
        raise InvalidArgument(f"the credentials for {location.url} have a key id but no secret key")
    return {
        **dict(zip(("access_key_id", "secret_access_key", "token"), keys, strict=True)),
        "region": entry.get("region")
        or env.get("AWS_REGION")
        or env.get("AWS_DEFAULT_REGION")
        or profile.get("region"),
        "endpoint": location.endpoint
        or env.get("AWS_ENDPOINT_URL_S3")
        or env.get("AWS_ENDPOINT_URL")
        or env.get("AWS_ENDPOINT")
        or profile.get("endpoint_url"),
        "ca_bundle": env.get("AWS_CA_BUNDLE") or profile.get("ca_bundle"),
    }


def _keys_of(name: str, profile: Mapping[str, str]) -> list[str | None]:
    keys = [profile.get(f"aws_{part}") for part in ("access_key_id", "secret_access_key", "session_token")]
    # Going on would use the machine's own role, or keys without the role that they are to assume.
    if "role_arn" in profile or (not keys[0] and (name or profile.keys() & set(_INDIRECT))):
        fault = "assumes a role" if keys[0] else "has no aws_access_key_id"
        raise InvalidArgument(
            f"AWS profile {quote(name or 'default')} {fault}; for a profile that signs in some other way than by its "
            'keys, run `eval "$(aws configure export-credentials --format env)"` first'
        )
    return keys


def _is_on(name: str, env: Mapping[str, str]) -> bool:
    return env.get(name, "").lower() in ("true", "1", "yes", "y", "on")


def _has_other_way(cloud: str, ways: tuple[str, ...], env: Mapping[str, str]) -> bool:
    return _is_on(f"{cloud}_SKIP_SIGNATURE", env) or any(env.get(f"{cloud}_{way}") for way in ways)


def _no_credentials(location: Location, switch: str, remedy: str) -> InvalidArgument:
    """obstore does not know the clouds' switches, and would ask the metadata service all the same."""
    return InvalidArgument(
        f"there are no credentials for {location.url}, and {switch} forbids asking for the machine's; set {remedy}"
    )


def _home(env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME") or os.path.expanduser("~"))


def _profile(name: str, env: Mapping[str, str]) -> dict[str, str]:
    """What `aws configure` has written. botocore says what the sections mean, and is never asked for credentials."""
    home = _home(env) / ".aws"
    profile: dict[str, str] = {}
    if config := _sections(env.get("AWS_CONFIG_FILE") or home / "config"):
        try:
            import botocore.configloader
        except ImportError:
            raise Unsupported("AWS profiles need Despina's `cloud` extra; run `pip install botocore`") from None
        profile = botocore.configloader.build_profile_map(config)["profiles"].get(name, {})
    return profile | _sections(env.get("AWS_SHARED_CREDENTIALS_FILE") or home / "credentials").get(name, {})


def _sections(given: str | Path) -> dict[str, dict[str, str]]:
    """An INI file, if it exists. botocore's own reader refuses a byte-order mark and a repeated key."""
    if not os.path.isfile(path := os.path.expanduser(given)):
        return {}
    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(read_text(Path(path), comments=True))
    except configparser.Error:
        raise InvalidArgument(f"{path} is not in the form that `aws configure` writes") from None
    return {name: {key: text.strip("\"'") for key, text in parser.items(name)} for name in parser.sections()}


def _azure(location: Location, entry: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str | None]:
    names = {"account_str": "ACCOUNT", "account_key": "KEY", "auth_type": "AUTH_TYPE", "client_id": "CLIENT_ID"}
    entry = entry or {key: env.get(f"AZURE_STORAGE_{name}", "") for key, name in names.items()}
    kind = entry.get("auth_type") or "key"
    if kind not in ("key", "managed_identity", "default"):
        raise InvalidArgument(f"Azure's auth type is {quote(kind)} but takes key, managed_identity or default")
    key = entry.get("account_key") if kind == "key" else None
    # Left to itself, obstore prefers a token in its own variables to a key, and a key there to an identity.
    credential_type = "access_key" if key else None
    if kind == "managed_identity":
        credential_type = "workload_identity" if env.get("AZURE_FEDERATED_TOKEN_FILE") else "managed_identity"
    return {
        "credential_type": credential_type,
        "account_name": entry.get("account_str") or location.account,
        "account_key": key,
        "client_id": entry.get("client_id"),
        "endpoint": env.get("AZURE_STORAGE_ENDPOINT") or env.get("AZURE_ENDPOINT"),
    }
