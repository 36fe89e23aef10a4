"""How a package adds to Despina. Name its module in the entry-point group `despina`, and mark hooks with `hookimpl`.

This module is quick to import, and is all that a backend or a command needs. The modules under it have the names that
the other hooks take and return. Despina's built-in plugins use nothing else.
"""

from despina.discovery.specs import API, BackendSpec, CommandSpec, FileContents, RoutesSpec, hookimpl

__all__ = ["API", "BackendSpec", "CommandSpec", "FileContents", "RoutesSpec", "hookimpl"]
