# Each target sets up what it needs, and later runs skip that.
PYTHON ?= python3
BIN := .venv/bin
# The linters have their own environment, so that they can run while the tests' is set up.
LINT := .venv-lint/bin

.PHONY: demo test lint benchmark

demo: .venv/package.stamp
	$(BIN)/python examples/demo.py

# pytest would rewrite the source of every plugin that it found, in each worker. With worksteal,
# neighbouring tests stay in one worker and share its compiled kernels.
test: .venv/test.stamp
	$(BIN)/lit -sv test/lit
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist.plugin -n 2 --dist worksteal

lint: .venv-lint/stamp
	$(LINT)/ruff check
	$(LINT)/ruff format --check
	$(LINT)/mypy
	$(LINT)/lint-imports

benchmark: .venv/benchmark.stamp
	$(BIN)/python benchmarks/run.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/package.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv-lint/stamp: pyproject.toml
	$(PYTHON) -m venv .venv-lint
	$(LINT)/pip install --quiet 'pip>=25.1'
	$(LINT)/pip install --quiet --group lint
	touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ .venv/package.stamp

# Two pips must not write to one environment at once.
.NOTPARALLEL:
