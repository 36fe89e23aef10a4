"""Settings for a process that does nothing but serve. An embedding program keeps its own."""

import contextlib
import gc
import resource
import sys

from despina.base.memory import tune_allocator


def tune_process() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS starts at 256 and reports no hard limit, yet may refuse more than its OPEN_MAX.
    for wanted in (hard, 1 << 17, 10240):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            break
    # The loop waits this long for a thread that is busy in Python, after each of its own system calls.
    sys.setswitchinterval(0.001)
    tune_allocator()
    # No request is served during a full collection, most of which would go on the modules that are imported by now.
    # Frozen cycles are never freed, so this must come before any model loads.
    gc.freeze()


def relax_collector() -> None:
    """Call it when start-up is over. Requests make few cycles, so the garbage collector can run less often."""
    gc.set_threshold(20_000, 10, 10)
