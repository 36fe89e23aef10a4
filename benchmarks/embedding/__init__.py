"""Programs that put load on a server in their own process, and what builds and runs them."""
