"""For declaring flags, and reading the server's."""

from despina.base.settings import SWITCHES, flag_of, for_model, refuse_unknown, scoped_pairs, setting
from despina.engine.settings import HostingSettings, RepositorySettings
from despina.server.options import Options

__all__ = [
    "SWITCHES",
    "HostingSettings",
    "Options",
    "RepositorySettings",
    "flag_of",
    "for_model",
    "refuse_unknown",
    "scoped_pairs",
    "setting",
]
