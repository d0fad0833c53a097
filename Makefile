# 3.14, because h5py, which reads MATLAB's newer files, has no build for 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
PIP := $(INSTALL) --python .venv --constraint constraints.txt
PYTEST := pytest --quiet --numprocesses 2 --dist worksteal
# uv compiles no bytecode, so Python must keep its own, or each import of torch takes seconds more.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench test-oldest

demo: .venv/installed
	$(BIN)/switchid demo

test: lint
	$(BIN)/$(PYTEST) -m 'not slow'

test-all: lint
	$(BIN)/$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	for name in narx state_space custom reading; do \
		OMP_NUM_THREADS=1 $(BIN)/python experiments/benchmarks/$$name.py || exit; \
	done
	$(BIN)/python experiments/benchmarks/processes.py

test-oldest: $(BIN)/uv
	$(PYTHON) -m venv .venv/oldest
	$(INSTALL) --python .venv/oldest --constraint constraints-oldest.txt --editable '.[dev]'
	.venv/oldest/bin/$(PYTEST)

$(BIN)/uv:
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/installed: $(BIN)/uv pyproject.toml constraints.txt
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@

.venv/installed-bench: .venv/installed-dev
	$(PIP) --editable '.[bench]'
	touch $@
