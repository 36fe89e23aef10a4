# The root's Makefile includes this file.
.PHONY: soak

soak: setup setup-tensorflow
	PYTHONPATH=tests $(BIN)/python -m stress.soak --tensorflow=$(TENSORFLOW) $(FLAGS)
