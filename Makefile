PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
KORNIA := .deps/kornia

.PHONY: demo test lint

demo: $(VENV)/.gradguard
	$(BIN)/gradguard demo

test: $(VENV)/.gradguard $(KORNIA)/kornia
	$(BIN)/python -m pytest

lint: $(VENV)/.gradguard
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes in first and pinned, so that nothing else pulls in another build of it.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	touch $@

$(VENV)/.gradguard: $(VENV)/.torch pyproject.toml CMakeLists.txt $(wildcard csrc/* configs/*)
	$(PIP) --editable ".[dev]"
	touch $@

# An old release with a real fault in it, kept apart from the environment.
$(KORNIA)/kornia: | $(VENV)/.torch
	$(PIP) --no-deps --target $(KORNIA) kornia==0.1.4
