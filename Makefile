PYTHON ?= python3
VENV ?= .venv
REQUIREMENTS ?= requirements-dev.txt
BIN := $(VENV)/bin

.PHONY: demo test test-lowest lint bench servers

demo: $(VENV)/installed
	no_proxy=127.0.0.1 $(BIN)/python -m examples.demo

test: $(VENV)/installed servers
	$(BIN)/python -m pytest $(ARGS)

test-lowest:
	mkdir -p .venv-lowest
	{ grep -v '^torch==' requirements-dev.txt; grep -oE '[a-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/'; } \
		> .venv-lowest/requirements.txt
	$(MAKE) test VENV=.venv-lowest REQUIREMENTS=.venv-lowest/requirements.txt

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: $(VENV)/installed servers
	$(BIN)/python -m benchmarks $(ARGS)

servers:
	harness/install-servers.sh

$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement $(REQUIREMENTS)
	touch $@
