"""Tells uv where pip would get packages from. uv reads neither `pip.conf` nor pip's variables.

Without this, a machine that is set up for a private index would install whatever has the same name on PyPI.
"""

import configparser
import os
from collections.abc import Sequence
from pathlib import Path

from despina.plugins.errors import Error

_VARIABLES = {
    "cert": ("SSL_CERT_FILE",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "proxy": ("HTTP_PROXY", "HTTPS_PROXY"),
    "trusted-host": ("UV_INSECURE_HOST",),
    "constraint": ("UV_CONSTRAINT",),
}
_TRUE = ("1", "true", "yes", "on", "y", "t")


def settings_for_uv(requirements: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Lines to put before the requirements, and environment variables. The requirements' own index wins."""
    settings = _pip_settings()
    # As pip does, look in every index for the best version, and trust the system's certificates.
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_SYSTEM_CERTS": "true"}
    for key, names in _VARIABLES.items():
        if key in settings:
            variables |= dict.fromkeys(names, settings[key].replace("\n", " ").strip())
    lines = []
    for key in ("find-links", "only-binary", "no-binary"):
        lines += [f"--{key} {value}" for value in settings.get(key, "").replace(",", " ").split()]
    if "--no-index" in requirements:
        return lines, variables
    if settings.get("no-index", "").lower() in _TRUE:
        return [*lines, "--no-index"], variables
    if "index-url" in settings and not any(line.startswith(("-i", "--index-url")) for line in requirements):
        lines.append(f"--index-url {settings['index-url']}")
    lines += [f"--extra-index-url {url}" for url in settings.get("extra-index-url", "").split()]
    return lines, variables


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser()
    try:
        parser.read(_config_files())
    except (configparser.Error, UnicodeDecodeError) as error:
        # The parser's message would quote the line, which may hold a password.
        raise Error(f"{getattr(error, 'source', 'pip.conf')} cannot be read ({type(error).__name__})") from None
    pairs = [pair for section in ("global", "install") if section in parser for pair in parser.items(section)]
    pairs += [(name.removeprefix("PIP_"), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-").removeprefix("--"): value for key, value in pairs if value}


def _config_files() -> list[Path]:
    """In pip's order, where a later one overrides an earlier."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    home = Path(os.path.expanduser("~"))
    system = [Path(folder, "pip") for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    system += [Path("/etc"), Path("/Library/Application Support/pip")]
    user = [home / ".pip", Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip")]
    user.append(home / "Library/Application Support/pip")
    if os.path.exists(named):
        return [*(folder / "pip.conf" for folder in system), Path(named)]
    return [folder / "pip.conf" for folder in (*system, *user)]
