"""For declaring flags, and reading the server's."""

from despina.base.settings import SWITCHES, flag_of, for_model, refuse_unknown, scoped_pairs, setting
from despina.server.options import Options

__all__ = ["SWITCHES", "Options", "flag_of", "for_model", "refuse_unknown", "scoped_pairs", "setting"]
