PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST_FLAGS ?= -q -n 2 --dist worksteal

.PHONY: run board test test-slow test-integrations test-docs lint docs reference bench reproduce results seal install

run: $(INSTALLED)
	$(BIN)/stabgap fit --config configs/constant.yaml

board: $(INSTALLED)
	$(BIN)/stabgap board

test: $(INSTALLED)
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest $(PYTEST_FLAGS) -m slow

# The Hugging Face and Avalanche adapters, against the real libraries. The example downloads distilgpt2.
test-integrations: .venv/integrations/.installed
	.venv/integrations/bin/python -m pytest $(PYTEST_FLAGS) tests/integrations

# The manual's commands. The tutorial runs in full, and the studies with tasks of two steps.
test-docs: $(INSTALLED)
	$(BIN)/pytest $(PYTEST_FLAGS) tests/manual

# Any warning, such as a dead link, is an error.
docs: $(INSTALLED)
	$(BIN)/sphinx-build --quiet --fail-on-warning --nitpicky --fresh-env docs build/docs
	@echo "Open build/docs/index.html"

reference: $(INSTALLED)
	$(BIN)/python docs/tools/reference.py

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
	$(call part,plateau_accuracy,plateau_accuracy,--seeds 5)
	$(call part,cyclic,cyclic,--sample 40 --rerun-seeds 5)
	$(call part,plateau,plateau,--sample 40 --rerun-seeds 5)
	$(call part,constant_fresh_seeds,fresh_seeds)
	$(BIN)/python -m reproduction compare "$(OUT)"

results: $(INSTALLED)
	$(BIN)/python -m reproduction publish $(FROM)

# Declares that the package's code, as it is now, gives the results of RESULTS_VERSION. See CONTRIBUTING.md.
seal: $(INSTALLED)
	$(BIN)/python -m stabgap_pl.experiment.own_code

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,dask,search]'
	touch $@

# On top of .venv, so that torch is not installed twice.
.venv/integrations/.installed: $(INSTALLED)
	$(PYTHON) -m venv --clear $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
	$(@D)/bin/pip install --quiet --editable '.[huggingface,avalanche]'
	touch $@
