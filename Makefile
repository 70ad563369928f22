# docs/development.md describes each target.

PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
VLLM_VENV ?= .venv-vllm
REQUIREMENTS ?= requirements-dev.txt
BIN := $(VENV)/bin
# The demo uses the torch release that development uses. An unpinned torch can download gigabytes.
TORCH_PIN = $(shell grep '^torch==' requirements-dev.txt)

.PHONY: demo test test-lowest test-vllm lint bench bench-vllm servers

demo: $(DEMO_VENV)/demo-installed
	no_proxy=127.0.0.1 $(DEMO_VENV)/bin/python -m examples.demo

test: $(VENV)/installed servers
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# Turns every "name>=version" of pyproject.toml into "name==version", and tests with those.
# vLLM is left out: it has an environment of its own.
test-lowest:
	mkdir -p .venv-lowest
	{ grep -v '^torch==' requirements-dev.txt; grep -oE '[a-z0-9_-]+>=[0-9.]+' pyproject.toml \
		| grep -v '^vllm>=' | sed 's/>=/==/'; } > .venv-lowest/requirements.txt
	$(MAKE) test VENV=.venv-lowest REQUIREMENTS=.venv-lowest/requirements.txt

test-vllm: $(VLLM_VENV)/vllm-installed servers
	$(VLLM_VENV)/bin/python -m pytest tests/vllm $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: $(VENV)/installed servers
	$(BIN)/python -m benchmarks $(ARGS)

bench-vllm: $(VLLM_VENV)/vllm-installed servers
	$(VLLM_VENV)/bin/python -m benchmarks.vllm_start $(ARGS)

servers:
	harness/install-servers.sh

# The development environment: the package, its extras and every tool.
$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement $(REQUIREMENTS)
	touch $@

# The demo's environment: only the package and its dependencies.
$(DEMO_VENV)/demo-installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/python -m pip install --quiet $(TORCH_PIN) --editable .
	touch $@

# vLLM's environment: a CPU build of vLLM, the package, and the loaders to compare with.
$(VLLM_VENV)/vllm-installed: pyproject.toml harness/install-vllm.sh
	PYTHON=$(PYTHON) harness/install-vllm.sh $(VLLM_VENV)
	touch $@
