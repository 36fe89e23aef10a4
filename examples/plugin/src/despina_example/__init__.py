"""Five small plugins for Despina, one to a module."""
