"""Finds a model's checked ONNX form in the cache, or has a child process make it.

Only the child imports Transformers and PyTorch, so their memory is returned and later starts do not pay for them.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import importlib.metadata
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from despina.backend import Error
from despina_huggingface.options import Options
from despina_huggingface.recipe import NotCovered
from despina_huggingface.tokens import TextTokenizer, TokenizerFacts

GRAPH, TOKENIZER, REPORT = "model.onnx", "tokenizer.json", "report.json"

_UNUSED_SECONDS = 30 * 86400
_PACKAGES = ("transformers", "tokenizers", "sentence-transformers", "torch", "onnxruntime", "onnxruntime-gpu")


@dataclasses.dataclass(frozen=True)
class Converted:
    graph: Path
    tokenizer: TextTokenizer
    origin: str
    """A phrase for the log: where the graph came from, and how it was checked."""
    can_batch: bool


@contextlib.contextmanager
def converted(options: Options, cache: Path, logger: logging.Logger) -> Iterator[Converted]:
    """The graph's file lasts as long as the context. Raises `NotCovered` if no graph agrees with the original."""
    root = cache / "huggingface" / "v1"
    with contextlib.ExitStack() as stack:
        entry = root / _key(options)
        if not is_whole(entry):
            with contextlib.suppress(OSError):
                root.mkdir(parents=True, exist_ok=True)
            if os.access(root, os.W_OK):
                _remove_unused(root)
            else:
                logger.warning("%s is not writable, so each start converts the model again; set DESPINA_CACHE", root)
                entry = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="despina-")), entry.name)
            # Of the versions or servers that want it at once, one converts and the others wait.
            with (lock := entry.with_suffix(".lock")).open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                try:
                    if not is_whole(entry):
                        logger.info("converting to ONNX; later loads take the result from the cache")
                        _convert(options, entry)
                finally:
                    lock.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            os.utime(entry)
        report = json.loads((entry / REPORT).read_bytes())
        if "refusal" in report:
            raise NotCovered(report["refusal"])
        tokenizer = TextTokenizer((entry / TOKENIZER).read_bytes().decode(), TokenizerFacts(**report["tokenizer"]))
        yield Converted(entry / GRAPH, tokenizer, report["origin"], report["can_batch"])


def is_whole(entry: Path) -> bool:
    """Whether an entry exists, and has lost none of its files or their ends to a crash or a clean-up."""
    try:
        sizes = json.loads((entry / REPORT).read_bytes())["sizes"]
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError):
        return False


def _key(options: Options) -> str:
    """A hash of all that the result depends on. Files count by their content, so a moved model is found again."""
    versions = [[each.version for each in importlib.metadata.distributions(name=name)][:1] for name in _PACKAGES]
    asked = options.task, options.runtime == "auto", options.precision == "int8"
    digest = hashlib.sha256(repr((asked, versions, options.files)).encode())
    for name in options.files:
        with (options.folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _convert(options: Options, entry: Path) -> None:
    job = dataclasses.asdict(options) | {"folder": str(options.folder), "gpu": None}
    # With -P the working directory cannot supply modules.
    command = [sys.executable, "-P", "-m", "despina_huggingface.converter", json.dumps(job), str(entry)]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if child.returncode or not is_whole(entry):
        lines = child.stderr.strip().splitlines()
        reason = lines[-1] if lines and child.returncode > 0 else f"the converter ended with status {child.returncode}"
        raise ConversionFailed(reason)


class ConversionFailed(Error):
    """The cause may pass, as with a full disk, so the cache does not remember it."""


def _remove_unused(root: Path) -> None:
    """A loaded model has its files mapped or read already, so it does not miss them."""
    for entry in root.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(entry)
