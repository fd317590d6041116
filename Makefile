# Each target sets up what it needs in .venv. All it takes is Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint test-services test-install bench clean

demo: $(VENV)/.product
	@$(BIN)/warmfront demo

test: $(READY)
	$(BIN)/pytest -n auto

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-services: $(READY)
	$(BIN)/python scripts/install_llama.py
	$(BIN)/python scripts/install_embeddings.py
	$(BIN)/python scripts/install_litellm.py
	scripts/install_services.sh
	$(BIN)/pytest -m services

test-install: $(READY)
	scripts/try_install.sh $(BIN)/python

bench: $(READY)
	$(BIN)/python scripts/install_litellm.py
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) .services

$(VENV)/.product: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements-dev.txt --editable .
	@touch $@

$(READY): $(VENV)/.product
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements-dev.txt
	@touch $@
