# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-oldest lint docs notebooks check-notebooks lab bench figures compilers
.PRECIOUS: $(VENV)/.has-%

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]' $(PINS)
	@touch $@

demo: $(VENV)/.has-demo
	$(BIN)/python examples/train.py $(if $(DATA),--data '$(DATA)')

test: $(VENV)/.has-test
	$(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=8 $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest \
		PINS="$$(sed -n 's/^dependencies = \[\(.*\)\]/\1/p' pyproject.toml | sed 's/>=/==/g; s/[",]//g')"

lint: $(VENV)/.has-lint $(VENV)/.has-bench
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

lab: $(VENV)/.has-lab
	$(BIN)/jupyter lab notebooks

# Runs the notebooks and stores their outputs.
notebooks: $(VENV)/.has-notebooks
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

check-notebooks: $(VENV)/.has-notebooks
	$(BIN)/jupyter execute notebooks/*.ipynb

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(or $(ARGS),steps)

figures: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks --write $(if $(DATA),--data '$(DATA)')

# About 5 GB of packages, on Linux. It has no use for the network, so it runs with none.
compilers:
	$(MAKE) .venv-compilers/.has-compilers VENV=.venv-compilers
	unshare --map-root-user --net .venv-compilers/bin/python -m benchmarks.compilers --write
