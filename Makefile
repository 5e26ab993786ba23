# Each target sets up what it needs in .venv, and later runs skip that.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/package.stamp
	$(BIN)/python examples/demo.py

# pytest would rewrite the source of every plugin that it found, in each worker. With worksteal,
# neighbouring tests stay in one worker and share its compiled kernels.
test: .venv/test.stamp
	$(BIN)/lit -sv test/lit
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist.plugin -n 2 --dist worksteal

lint: .venv/lint.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/benchmark.stamp
	$(BIN)/python benchmarks/run.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/package.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ .venv/package.stamp

# Two pips must not write to one environment at once.
.NOTPARALLEL:
