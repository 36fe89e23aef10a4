# The long run. `make test-all` has a short, seeded one. The root's Makefile includes this file.
FUZZ_SECONDS ?= 300
FUZZ_EXAMPLES ?= 300

.PHONY: fuzz

# FUZZ_SECONDS is for each parser, and FUZZ_EXAMPLES for each route. build/fuzz keeps the corpus and any faulty input.
fuzz: setup
	PYTHONPATH=tests $(BIN)/python -m stress.fuzz.run --seconds=$(FUZZ_SECONDS)
	FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(BIN)/pytest -s --timeout=0 tests/stress/fuzz/test_routes.py tests/stress/fuzz/test_platform_routes.py
