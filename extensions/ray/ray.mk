# Ray is large and pins much, so it has an environment of its own. The root's Makefile includes this file.
RAY := .venv-ray
RAY_PACKAGES := core backends/python backends/onnxruntime extensions/ray

.PHONY: setup-ray test-ray bench-ray

setup-ray: $(RAY)/.complete

# Ray probes cloud metadata addresses, so its tests get no route out. ISOLATED is in deploy/cluster.mk.
test-ray: setup-ray
	$(RAY)/bin/mypy --cache-dir $(RAY)/mypy-cache extensions/ray/src
	$(ISOLATED) $(RAY)/bin/pytest -o addopts="--import-mode=importlib --strict-markers -ra" extensions/ray/tests $(FLAGS)

bench-ray: setup-ray
	$(RAY)/bin/python -c 'from benchmarks.generator import build; build()'
	PYTHONPATH=.:tests $(ISOLATED) $(RAY)/bin/python -m extensions.ray.benchmark $(FLAGS)

$(RAY)/.complete: constraints.txt $(RAY_PACKAGES:%=%/pyproject.toml) | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(RAY)
	$(BIN)/uv pip install --quiet --python $(RAY)/bin/python --constraints constraints.txt \
		--editable core --editable backends/python --editable 'backends/onnxruntime[cpu]' --editable 'extensions/ray[test]'
	@touch $@
