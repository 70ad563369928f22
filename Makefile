PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench servers

demo: .venv/installed
	no_proxy=127.0.0.1 $(BIN)/python -m examples.demo

test: .venv/installed servers
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed servers
	$(BIN)/python -m benchmarks $(ARGS)

servers:
	harness/install-servers.sh

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@
