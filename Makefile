PYTHON ?= python3
BIN := .venv/bin
# The oldest supported torch, and the tests that lean on torch's internals or its compilers.
OLDEST := torch==2.11.* torchvision==0.26.*
OLDEST_TESTS := tests/acceleration/test_fast_path.py tests/integration/test_gpu_waits.py \
	tests/modeling/test_packing.py tests/ops/test_convolution.py tests/ops/test_kernels.py

.PHONY: demo test test-slow test-long test-oldest lint gpu-check

demo: .venv/.base
	$(BIN)/detbench demo OUTPUT_DIR runs/demo

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not long" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not long" $(ARGS)

test-long: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m long $(ARGS)

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest -n 2 --dist worksteal $(OLDEST_TESTS) $(ARGS)

gpu-check: .venv/.dev
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.dev: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/.base

.venv-oldest/.ready: pyproject.toml setup.py
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install $(foreach pin,$(OLDEST),'$(pin)') -e . \
		hypothesis pytest pytest-xdist
	touch $@
