# `make run` and `make test` each set up what they need.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt \
	$(if $(PIP_FIND_LINKS),--find-links $(PIP_FIND_LINKS))
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

# The pins of vLLM, TensorFlow and Ray would constrain everything else, so each has an environment of its own.
PACKAGES := $(filter-out backends/vllm backends/tensorflow extensions/ray,$(patsubst %/pyproject.toml,%,$(wildcard backends/*/pyproject.toml extensions/*/pyproject.toml)))
SERVED := core backends/function backends/huggingface backends/python backends/sklearn extensions/openai extensions/predict extensions/tools
MANIFESTS := constraints.txt pyproject.toml core/pyproject.toml $(PACKAGES:%=%/pyproject.toml) examples/requirements.txt

# Cached bytecode halves the start-up of the large frameworks.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run setup test test-all lint test-gpu bench bench-gpu
.PHONY: test-backends test-extensions test-integration test-conformance test-compatibility test-project test-stress

run: .venv/.served
	@$(BIN)/python examples/prepare.py embed $(FLAGS)
	$(BIN)/despina serve examples/embed examples/models/fahrenheit $(FLAGS)

setup: .venv/.complete

# The quick suite needs no system package, and downloads nothing beyond pip's packages.
test: lint
	$(PYTEST) core/tests $(wildcard $(PACKAGES:%=%/tests/unit)) tests/integration/protocol $(FLAGS)

# `test` and the seven suites below, in one run so that no process idles between them.
test-all: lint
	$(PYTEST) $(FLAGS)

test-backends: setup
	$(PYTEST) backends $(FLAGS)

test-extensions: setup
	$(PYTEST) extensions $(FLAGS)

test-integration: setup
	$(PYTEST) tests/integration $(FLAGS)

test-conformance: setup
	$(PYTEST) tests/conformance $(FLAGS)

test-compatibility: setup
	$(PYTEST) tests/compatibility $(FLAGS)

test-project: setup
	$(PYTEST) tests/project $(FLAGS)

test-stress: setup
	$(PYTEST) tests/stress $(FLAGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy core/src $(PACKAGES:%=%/src) examples/skops-backend/src examples/plugin/src benchmarks
	PYTHONPATH=extensions/ray/src $(BIN)/lint-imports

test-gpu: setup
	$(BIN)/pytest -m gpu

bench: setup
	$(BIN)/python -m benchmarks

bench-gpu: setup
	$(BIN)/python -m benchmarks.gpu

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Despina needs Python 3.11 or newer; set PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

.venv/.served: $(MANIFESTS) | $(BIN)/uv
	$(INSTALL) $(SERVED:%=--editable %) --editable 'backends/onnxruntime[cpu]' --requirements examples/requirements.txt
	@touch $@

.venv/.complete: $(MANIFESTS) | $(BIN)/uv
	$(INSTALL) --group dev --editable 'core[test]' $(PACKAGES:%=--editable '%[test]') \
		--editable examples/skops-backend --requirements examples/requirements.txt
	@touch $@ .venv/.served

include $(wildcard backends/*/*.mk extensions/*/*.mk tests/*/*/*.mk deploy/*.mk)
