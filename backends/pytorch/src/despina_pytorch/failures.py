"""Reads PyTorch's exceptions: whose fault each is, and what it says without the traceback."""

import re

import torch

_VALUES = re.compile(
    r"out of (range|bounds)|ZeroDivisionError|Runtime assertion failed|must be (smaller than|non-negative)",
    re.IGNORECASE,
)
_SHAPES = re.compile(r"\b(sizes?|shapes?|dimensions?|lengths?|channels|broadcast\w*|numel)\b", re.IGNORECASE)
_MACHINE = re.compile(r"out of memory|allocate memory|bad_alloc|CUDA error|CUDNN_|CUBLAS_")
_RAISED_BY_SCRIPT = re.compile(r"^builtins\.(ValueError|AssertionError|IndexError)")


def blames_input(error: Exception, shapes_vary: bool) -> bool:
    """Whether a run failed on what it was given. A shape that the config fixes is the config's fault, though."""
    text = plain(error)
    if _MACHINE.search(text) or "Dimension out of range" in text:
        return False
    if isinstance(error, torch.jit.Error):
        return _RAISED_BY_SCRIPT.match(text) is not None or "AssertionError" in text
    if isinstance(error, (ValueError, AssertionError, IndexError)):
        return True
    return isinstance(error, RuntimeError) and bool(_VALUES.search(text) or (shapes_vary and _SHAPES.search(text)))


def plain(error: Exception) -> str:
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        # The cause comes last, after the source listings.
        causes = re.findall(r"^[\w.]+(?:Error|Exception): .*", text, re.MULTILINE)
        text = re.sub(r"^RuntimeError: ", "", causes[-1]) if causes else text
    text = text.partition("\nException raised from")[0].partition('\n  File "code/')[0]
    return " ".join(text.split())[:1000] or type(error).__name__
