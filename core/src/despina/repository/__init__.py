"""Model repositories on disk: which models and versions there are, and which backend and file each one means.

Everything here may block on the file system.
"""

from despina.repository.files import fingerprint, read_labels
from despina.repository.resolution import Resolved, resolve
from despina.repository.source import ModelSource
from despina.repository.versions import wanted_versions

__all__ = [
    "ModelSource",
    "Resolved",
    "fingerprint",
    "read_labels",
    "resolve",
    "wanted_versions",
]
