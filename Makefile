PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run board test lint bench install

run: $(INSTALLED)
	$(BIN)/stabgap fit --config configs/constant.yaml

board: $(INSTALLED)
	$(BIN)/stabgap board

test: $(INSTALLED)
	$(BIN)/pytest -q

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ONLY)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,dask,search]'
	touch $@
