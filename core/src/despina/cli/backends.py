"""`despina backends`: what is installed, and whether it imports."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from despina.cli.tables import table
from despina.discovery.backends import find_backends
from despina.server.plugins import load_plugins

_PROBE = "import pkgutil, sys; pkgutil.resolve_name(sys.argv[1])"


def main(arguments: list[str]) -> int:
    description = "List the installed backends. The exit status is 1 if one of them cannot be used."
    argparse.ArgumentParser("despina backends", description=description).parse_args(arguments)
    backends = find_backends(load_plugins())
    with ThreadPoolExecutor(4) as pool:
        faults = list(pool.map(_import_fault, (spec.target for spec in backends.specs)))
    rows = [
        (name, backend.package, ", ".join(backend.spec.filenames), f"failed to import: {fault}" if fault else "ok")
        for (name, backend), fault in zip(backends.found.items(), faults, strict=True)
    ]
    rows += [(name, "", "", f"failed: {reason}") for name, reason in backends.broken.items()]
    if not rows:
        print("No backend is installed. From Despina's source tree: pip install './backends/onnxruntime[cpu]'")
    else:
        print(table([("Backend", "Package", "Model files", "Status"), *sorted(rows)]))
    return int(any(row[-1] != "ok" for row in rows))


def _import_fault(target: str) -> str:
    """Each gets a process, since a framework can crash or clash with another as it is imported."""
    result = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE, target], capture_output=True, text=True, errors="replace"
    )
    if result.returncode > 0 and result.stderr.strip():
        return result.stderr.strip().splitlines()[-1]
    return f"it ended the process with status {result.returncode}" if result.returncode else ""
