# Real Triton and Despina side by side. The folder is not named `triton`: with tests/ on the import path, PyTorch would
# take it for the GPU compiler of that name.
.PHONY: test-triton

test-triton: setup
	$(BIN)/pytest -m 'not gpu' tests/compatibility/side_by_side $(FLAGS)
