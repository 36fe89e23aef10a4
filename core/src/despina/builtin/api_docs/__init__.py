"""The page at /docs, which lists the HTTP routes."""
