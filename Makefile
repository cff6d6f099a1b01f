PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run board test lint bench reproduce results install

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

# The thesis's study. Without FULL=1, the flags after `part` cut it down to what two cores can do.
OUT ?= lightning_logs/thesis
part = $(BIN)/stabgap sweep --config configs/sweeps/$(1).yaml --out "$(OUT)/$(2)" $(if $(filter 1,$(FULL)),,$(3)) $(FLAGS)

reproduce: $(INSTALLED)
	$(call part,comparison,comparison)
	$(call part,constant,constant_500,--seeds 10) --only-grid 2
	$(call part,constant,constant_2500,--seeds 3) --only-grid 1
	$(call part,ema_comparison,ema)
	$(call part,plateau_accuracy,plateau_accuracy,--seeds 5)
	$(call part,cyclic,cyclic,--sample 40 --rerun-seeds 5)
	$(call part,plateau,plateau,--sample 40 --rerun-seeds 5)
	$(call part,constant_fresh_seeds,fresh_seeds)
	$(BIN)/python -m reproduction compare "$(OUT)"

results: $(INSTALLED)
	$(BIN)/python -m reproduction publish $(FROM)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,dask,search]'
	touch $@
