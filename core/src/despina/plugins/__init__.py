"""How a package adds to Despina. Name its module in the entry-point group `despina`, and mark hooks with `hookimpl`."""

from despina.discovery.specs import API, BackendSpec, CommandSpec, RoutesSpec, hookimpl

__all__ = ["API", "BackendSpec", "CommandSpec", "RoutesSpec", "hookimpl"]
