"""Holds a model from Hugging Face at one commit, so that an engine that restarts gets the same weights."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from despina_vllm.files import locate

COMMIT = "hub_commit"
"""The parameter in which the completed config records it."""

_ID = r"[\w.-]+(/[\w.-]+)?"


def current_commit(options: Mapping[str, Any], folder: Path) -> str | None:
    """None if the model is local or is held already, or if the hub cannot say, which vLLM will then report."""
    model, revision = locate(str(options["model"]), folder), options.get("revision")
    if os.path.exists(model) or not re.fullmatch(_ID, model) or re.fullmatch("[0-9a-f]{40}", str(revision)):
        return None
    if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        return None
    with contextlib.suppress(Exception):
        from huggingface_hub import hf_hub_download

        # The cache keeps a file under its commit, and answers when the hub is out of reach.
        file = hf_hub_download(model, "config.json", revision=revision, token=options.get("hf_token"))
        return Path(file).parent.name
    return None


def hold(options: dict[str, Any], commit: str) -> dict[str, Any]:
    held = options | {"revision": commit}
    if options.get("tokenizer") not in (None, options["model"]) and not options.get("tokenizer_revision"):
        # vLLM would look for this commit in the tokenizer's repository too.
        held["tokenizer_revision"] = options.get("revision") or "main"
    return options if options.get("hf_config_path") else held
