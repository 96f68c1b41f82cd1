PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python .venv --editable
NOTEBOOKS ?= notebooks/*.ipynb

.PHONY: run test lab lint notebooks bench

run: .venv/installed
	$(BIN)/qlab run quick

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lab: .venv/installed
	$(BIN)/jupyter lab notebooks

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# An empty cache shows what a first run shows.
notebooks: .venv/installed-dev
	QLAB_CACHE=$$(mktemp -d) $(BIN)/jupyter nbconvert --execute --inplace $(NOTEBOOKS) \
		--KernelManager.transport_encryption=auto \
		--ExecutePreprocessor.record_timing=False --ExecutePreprocessor.store_widget_state=False

bench: .venv/installed
	$(INSTALL) ".[bench]"
	$(BIN)/qlab run params/07_timing/paper.yaml

# uv installs these dependencies several times faster than pip.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	touch $@
