"""Runs each model from a private copy of its files, so that nothing done to the repository can reach it.

Runtimes map their weights, Python imports lazily, and a worker that restarts reads everything again. A hard link would
not do, since `cp` writes into the file that it replaces.

A copy repeats the whole path of each file under a folder of its own, so `/srv/models/ranker/1/model.py` becomes
`CACHE/loaded/v1/work/SERVER/COPY/srv/models/ranker/1/model.py`. What lies around the model appears there as links, so
that a relative path still leads where it did.
"""
