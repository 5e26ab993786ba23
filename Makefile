# Each target sets up what it needs in .venv, and later runs skip that.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/package.stamp
	$(BIN)/python examples/demo.py

test: .venv/test.stamp
	$(BIN)/lit -sv test/lit
	$(BIN)/pytest -n 2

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
