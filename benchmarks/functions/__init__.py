"""One batched function, written for each of four servers. `suites/function.py` runs them, and counts their lines."""
