"""Acts on a config's `parameters`. Some of PyTorch's settings belong to a thread, and some to the whole process."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from despina.backend import ConfigError, Context, suggest
from despina_pytorch import training
from despina_pytorch.source import COMPILE_OPTIONS

_APART = 'give one of them its own process with the parameter despina.hosting: "process"'

_lock = threading.Lock()
_default_threads = torch.get_num_threads()


@dataclass(eq=False)
class _Claim:
    model: str
    value: bool


@dataclass
class _Switch:
    """A process-wide switch. The earliest instance that asks for a value decides, for as long as it is loaded."""

    swap: Callable[[bool], bool]
    """Sets the switch and returns what it was."""
    claims: list[_Claim] = field(default_factory=list)
    initial: bool = False

    def claim(self, name: str, claim: _Claim, logger: logging.Logger) -> None:
        if not self.claims:
            self.initial = self.swap(claim.value)
            if self.initial != claim.value:
                logger.info("parameter '%s' applies to every PyTorch model in this process", name)
        elif (holder := self.claims[0]).value != claim.value:
            message = "parameter '%s' is process-wide, and has no effect while model '%s' holds it at %s; %s"
            logger.warning(message, name, holder.model, str(holder.value).lower(), _APART)
        self.claims.append(claim)

    def release(self, claim: _Claim) -> None:
        with _lock:
            self.claims.remove(claim)
            self.swap(self.claims[0].value if self.claims else self.initial)


def _swap_fuser(enabled: bool) -> bool:
    before = torch._C._jit_texpr_fuser_enabled()
    torch._C._jit_set_texpr_fuser_enabled(enabled)
    return before


def _swap_no_cudnn(disabled: bool) -> bool:
    before = not torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = not disabled
    return before


_SWITCHES = {
    "ENABLE_JIT_EXECUTOR": _Switch(torch._C._jit_set_profiling_executor),
    "ENABLE_JIT_PROFILING": _Switch(torch._C._jit_set_profiling_mode),
    "ENABLE_TENSOR_FUSER": _Switch(_swap_fuser),
    "DISABLE_CUDNN": _Switch(_swap_no_cudnn),
}
_INTRA = ("INTRA_OP_THREAD_COUNT", "NUM_THREADS")
_INTER = ("INTER_OP_THREAD_COUNT", "NUM_INTEROP_THREADS")
_OTHERS = (
    "INFERENCE_MODE",
    "DISABLE_OPTIMIZED_EXECUTION",
    "ENABLE_WEIGHT_SHARING",
    "ENABLE_CACHE_CLEANING",
    training.ALLOW,
)
_KNOWN = (*_SWITCHES, *_INTRA, *_INTER, *_OTHERS, COMPILE_OPTIONS)


def check_parameters(context: Context, from_source: bool) -> None:
    for name in context.parameters:
        if name not in _KNOWN:
            context.logger.warning("parameter '%s' means nothing to PyTorch%s", name, suggest(name, _KNOWN))
    if COMPILE_OPTIONS in context.parameters and not from_source:
        context.logger.warning("parameter '%s' has no effect: only a model.py is compiled", COMPILE_OPTIONS)
    for name in (*_SWITCHES, *_OTHERS):
        context.parameter(name, False)
    for names in (_INTRA, _INTER):
        _count(context, names)


def apply_settings(context: Context, undo: contextlib.ExitStack) -> None:
    """Call this on the instance's thread."""
    with _lock:
        # With OpenMP each thread has its own count, which starts as the last one that any thread set.
        wanted = _count(context, _INTRA) or _usual_threads(context)
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)
        if count := _count(context, _INTER):
            _set_interop_threads(context, count)
        for name, switch in _SWITCHES.items():
            if name in context.parameters:
                claim = _Claim(context.name, context.parameter(name, False))
                switch.claim(name, claim, context.logger)
                undo.callback(switch.release, claim)
    # This one belongs to the thread.
    torch._C._set_graph_executor_optimize(not context.parameter("DISABLE_OPTIMIZED_EXECUTION", False))


def _usual_threads(context: Context) -> int:
    """PyTorch's own count overlooks a container's CPU limit, but it does hold what the operator has exported."""
    exported = any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    return _default_threads if exported else context.cores


def _count(context: Context, names: tuple[str, str]) -> int:
    """A number of threads under either of its names, or 0 for the default."""
    counts = {name: context.parameter(name, 0) for name in names if name in context.parameters}
    for name, count in counts.items():
        if not -1 <= count <= 4096:
            raise ConfigError(f"parameter '{name}' is {count} but must be a number of threads", f"parameters[{name}]")
    if len(set(counts.values())) > 1:
        raise ConfigError(f"parameters '{names[0]}' and '{names[1]}' mean the same but differ", f"parameters[{name}]")
    return max([0, *counts.values()])


def _set_interop_threads(context: Context, count: int) -> None:
    if torch.get_num_interop_threads() != count:
        try:
            torch.set_num_interop_threads(count)
        except RuntimeError:
            message = "the model asks for %d inter-op threads, but PyTorch has fixed this process's at %d; %s"
            context.logger.warning(message, count, torch.get_num_interop_threads(), _APART.replace("one of them", "it"))
