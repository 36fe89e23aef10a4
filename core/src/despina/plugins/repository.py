"""Model repositories and the files in them."""

from despina.backend.context import cache_root
from despina.base.text import EncodingError, is_lfs_pointer, read_text, without_surrogates
from despina.discovery.backends import Backends, find_backends
from despina.repository.claims import claim_folder, first_free_folder
from despina.repository.files import Fingerprint, Stamp, fingerprint, read_labels, stamp
from despina.repository.repositories import Listing, Repositories, is_url
from despina.repository.resolution import resolve
from despina.repository.scanning import conflict as name_conflict
from despina.repository.scanning import models_at
from despina.repository.source import (
    CONFIG,
    ROLLOUT,
    SETTINGS,
    ModelSource,
    entries,
    is_model_name,
    is_version,
    is_visible,
    version_folders,
)
from despina.repository.stored import Repository, StoredModel
from despina.repository.versions import versions_by_policy, wanted_versions

__all__ = [
    "CONFIG",
    "ROLLOUT",
    "SETTINGS",
    "Backends",
    "EncodingError",
    "Fingerprint",
    "Listing",
    "ModelSource",
    "Repositories",
    "Repository",
    "Stamp",
    "StoredModel",
    "cache_root",
    "claim_folder",
    "entries",
    "find_backends",
    "fingerprint",
    "first_free_folder",
    "is_lfs_pointer",
    "is_model_name",
    "is_url",
    "is_version",
    "is_visible",
    "models_at",
    "name_conflict",
    "read_labels",
    "read_text",
    "resolve",
    "stamp",
    "version_folders",
    "versions_by_policy",
    "wanted_versions",
    "without_surrogates",
]
