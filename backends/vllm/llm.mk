# An environment in which vLLM runs on a CPU. The root's Makefile includes this file.
LLM := .venv-llm
LLM_PACKAGES := core backends/python backends/onnxruntime backends/vllm extensions/openai

NEWEST := $(abspath $(LLM))/newest
LLM_MYPY := $(LLM)/bin/mypy --config-file backends/vllm/cpu/mypy.ini backends/vllm/src
LLM_PYTEST := $(LLM)/bin/pytest -o addopts="--import-mode=importlib --strict-markers -ra"

.PHONY: setup-llm test-llm test-llm-newest bench-llm

setup-llm: $(LLM)/.complete

test-llm: test-llm-newest
	$(LLM_MYPY) --cache-dir $(LLM)/mypy-cache
	$(LLM_PYTEST) backends/vllm/tests

# The newest release that the backend allows: every name and signature by mypy, and the tests that start no engine.
test-llm-newest: setup-llm $(NEWEST)/.complete
	PYTHONPATH=$(NEWEST) $(LLM_MYPY) --cache-dir $(LLM)/mypy-cache-newest
	PYTHONPATH=$(NEWEST) $(LLM_PYTEST) $(addprefix backends/vllm/tests/,test_inputs.py test_metrics.py test_options.py)

$(NEWEST)/.complete: backends/vllm/pyproject.toml backends/vllm/cpu/fetch_newest.py | $(LLM)/.complete
	$(BIN)/python backends/vllm/cpu/fetch_newest.py $(NEWEST)
	@touch $@

bench-llm: setup-llm
	$(LLM)/bin/python -m benchmarks.llm $(FLAGS)

$(LLM)/.complete: $(LLM_PACKAGES:%=%/pyproject.toml) $(wildcard backends/vllm/cpu/*.*) examples/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(LLM)
	$(BIN)/uv pip install --quiet --python $(LLM)/bin/python $(if $(PIP_FIND_LINKS),--find-links $(PIP_FIND_LINKS)) \
		--requirements backends/vllm/cpu/requirements.txt --excludes backends/vllm/cpu/excludes.txt \
		--editable core --editable backends/python --editable 'backends/onnxruntime[cpu]' \
		--editable 'backends/vllm[test]' --editable extensions/openai --requirements examples/requirements.txt
	$(LLM)/bin/python backends/vllm/cpu/finish.py
	@touch $@
