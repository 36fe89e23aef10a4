.PHONY: api

# Rewrites the snapshot of the public API. It refuses a break, unless FLAGS=--allow-breaks.
api: setup
	PYTHONPATH=tests $(BIN)/python -m compatibility.public_api.snapshot $(FLAGS)
