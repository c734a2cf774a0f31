PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --editable
DEMO_OUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)
# Bytecode is kept whatever the shell says, since many tests start Python anew.
PYTEST := HF_HUB_OFFLINE=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest
# Each worker loads torch, which takes 1 GB, and gets one thread.
WORKERS ?= 2
VLLM ?= vllm
BIOME := .venv/node_modules/.bin/biome
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(PYTEST) --numprocesses $(WORKERS) --dist worksteal
# Makes its targets side by side, and lets each finish even if another fails.
TOGETHER := --no-print-directory --jobs 3 --keep-going --old-file .venv/installed

.PHONY: install models demo check quick-tests test local-tests ray-tests lint verify test-browser browser-tools test-verifiers test-vllm gpu-check

install: .venv/installed

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Drillyard needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) '.[dev]'
	touch $@ .venv/runnable

# Without the extras and the tools for development.
.venv/runnable: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

demo: .venv/runnable
	$(BIN)/drillyard train quickstart --out $(DEMO_OUT)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: install
	$(MAKE) $(TOGETHER) lint quick-tests

quick-tests: install
	$(PYTEST_IN_PARALLEL) --quiet --no-charts --quick --check-quick -m 'not (browser or ray or download or verifiers or verify or vllm)'

test: models
	$(MAKE) $(TOGETHER) lint local-tests ray-tests

local-tests: models
	$(PYTEST_IN_PARALLEL) --no-charts --check-quick -m 'not (browser or ray or verifiers or verify or vllm)'

# One cluster at a time. These tests spend much of their time waiting, which `make test` fills with the others.
ray-tests: models
	$(PYTEST) -m 'ray and not (verifiers or verify or vllm)'

verify: install models
	$(PYTEST) -m verify -s

# The viewer's front end. Its linter needs npm, and its tests need Chromium, on the PATH or named by CHROMIUM.
test-browser: browser-tools
	$(BIOME) ci --error-on-warnings orchestrator biome.json
	$(PYTEST) -m browser tests/orchestrator/viewer

browser-tools: install $(BIOME)

$(BIOME): | install
	npm install --prefix .venv --no-save --no-audit --no-fund @biomejs/biome@2.6.12

# vLLM needs an environment of its own: give the path of its `vllm` as VLLM.
test-vllm: install
	VLLM_COMMAND='$(VLLM)' $(PYTEST) -m vllm

# verifiers needs an older `openai` than ours, so it gets an environment of its own.
test-verifiers: install .venv/verifiers/installed
	VERIFIERS_ENV='$(CURDIR)/.venv/verifiers' $(PYTEST) -m verifiers tests/envs/test_verifiers.py

.venv/verifiers/installed: | $(BIN)/pip
	$(PYTHON) -m venv .venv/verifiers
	.venv/verifiers/bin/pip install --disable-pip-version-check verifiers==0.4.0
	touch $@

# It installs nothing, since a GPU machine brings its own build of torch.
gpu-check:
	$(if $(wildcard .venv/installed .venv/runnable),$(BIN)/python,$(PYTHON)) -m experiments.benchmarks.gpu_check

# Fetched once, so that the tests need no network.
models: .venv/models

.venv/models: tests/fetch_models.py | install
	$(BIN)/python tests/fetch_models.py
	touch $@
