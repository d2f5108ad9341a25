PYTHON ?= python3
BIN := .venv/bin
# A process for each core, whose idle threads must not spin against the others.
PARALLEL := OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --dist worksteal
OLDEST_TESTS := tests/nn tests/training tests/generation tests/calibration tests/storage \
	tests/api/test_push.py tests/data/test_sources.py

.PHONY: quickstart test lint test-slow test-triton test-oldest test-peers peers bench

quickstart: .venv/installed
	$(BIN)/afinar run examples/quickstart.yaml

test: lint
	$(PARALLEL) -m "not peer and not slow and not triton"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/installed
	$(PARALLEL) -m "slow and not peer"

# Triton stays out of .venv, where torch would import it in every run: 50 MB that the peers lack.
test-triton: .venv/triton/installed
	PYTHONPATH=$(CURDIR)/.venv/triton $(PARALLEL) tests/kernels/test_triton.py

# The tests that lean most on transformers and the hub, with the oldest that pyproject.toml allows.
test-oldest: .venv/oldest/installed
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PARALLEL) -p no:huggingface_hub \
		-m "not peer and not slow" $(OLDEST_TESTS)

test-peers: .venv/installed
	$(BIN)/pytest -m peer

peers: .venv-peers/installed

bench: .venv/installed peers
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@

.venv/triton/installed: .venv/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) triton==3.7.1
	touch $@

.venv/oldest/installed: .venv/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) \
		transformers==5.17.0 huggingface_hub==1.33.0 httpx==0.29.0 httpcore==1.0.9
	touch $@

.venv-peers/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement benchmarks/peers.txt
	.venv-peers/bin/python -m benchmarks.converter
	touch $@
