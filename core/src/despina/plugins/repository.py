"""Model repositories and the files in them."""

from despina.backend.context import cache_root
from despina.base.text import is_lfs_pointer, read_text, without_surrogates
from despina.repository.claims import claim_folder, first_free_folder
from despina.repository.files import Fingerprint, Stamp, fingerprint, stamp
from despina.repository.source import ROLLOUT, SETTINGS, ModelSource, is_version, is_visible
from despina.repository.stored import Repository, StoredModel
from despina.repository.versions import versions_by_policy, wanted_versions

__all__ = [
    "ROLLOUT",
    "SETTINGS",
    "Fingerprint",
    "ModelSource",
    "Repository",
    "Stamp",
    "StoredModel",
    "cache_root",
    "claim_folder",
    "fingerprint",
    "first_free_folder",
    "is_lfs_pointer",
    "is_version",
    "is_visible",
    "read_text",
    "stamp",
    "versions_by_policy",
    "wanted_versions",
    "without_surrogates",
]
