PYTHON ?= python3
BIN := .venv/bin
DEMO_OUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: install models demo test lint verify

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Drillyard needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/drillyard train quickstart --out $(DEMO_OUT)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint models
	HF_HUB_OFFLINE=1 $(BIN)/pytest

verify: install models
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m verify -s

# Fetched once, so that the tests need no network.
models: .venv/models

.venv/models: tests/fetch_models.py | install
	$(BIN)/python tests/fetch_models.py
	touch $@
