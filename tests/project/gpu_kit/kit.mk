# The GPU kit, and its own test. The root's Makefile includes this file.
.PHONY: gpu-kit test-gpu-kit

KIT_PYTHON ?= 3.12
KIT_HOST := .venv-gpu-host

gpu-kit: setup
	$(BIN)/python -m benchmarks.gpu_kit.build build/gpu-kit --python=$(KIT_PYTHON)

test-gpu-kit: gpu-kit $(KIT_HOST)/.complete
	KIT_HOST=$(abspath $(KIT_HOST)) $(ISOLATED) $(BIN)/pytest tests/project/gpu_kit/check_kit.py $(FLAGS)

# It stands in for a GPU host: another Python, another PyTorch, and nothing of Despina.
$(KIT_HOST)/.complete: tests/project/gpu_kit/host.txt | $(BIN)/uv
	micromamba create --yes --quiet --prefix $(abspath $(KIT_HOST)) --override-channels --channel conda-forge \
		python=$(KIT_PYTHON) pytorch-cpu=2.10 'libblas=*=*mkl'
	$(BIN)/uv pip install --quiet --python $(KIT_HOST)/bin/python --requirements tests/project/gpu_kit/host.txt
	@touch $@
