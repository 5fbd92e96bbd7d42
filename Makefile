# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILERS_JAX ?= jax==0.12.1
# Without bytecode, each of the many processes would compile JAX from its source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo finetune test test-slow test-oldest test-newest test-wheel test-trainers test-tunix test-levanter \
	lint docs notebooks check-notebooks lab bench figures compilers device
.PRECIOUS: $(VENV)/.has-%

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

# Most modules are never imported, so compiling them all would only slow the set-up.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[$*]' $(PINS)
	@touch $@

demo: $(VENV)/.has-demo
	$(BIN)/python examples/train.py $(if $(DATA),--data '$(DATA)')

finetune: $(VENV)/.has-finetune
	@$(BIN)/python examples/finetune.py $(if $(MODEL),--model '$(MODEL)') $(if $(TEXT),--text '$(TEXT)') \
		$(if $(STEPS),--steps '$(STEPS)') $(if $(OUT),--out '$(OUT)') $(ARGS)

# Flax 0.12.12 cannot import NNX on a later JAX.
$(addprefix $(VENV)/.has-,test bench notebooks lab): PINS ?= 'jax<0.12.2'

test: $(VENV)/.has-test
	$(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=loadfile -m "not slow" $(ARGS)

test-slow:
	$(MAKE) test ARGS="-m slow $(ARGS)"

# The slow tests run the manual and the examples, which are written for the JAX of `make test`.
SUBSET := --other-release -m ''
OLDEST := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*(one.replace(">=", "==") for one in project["dependencies"]))

test-oldest:
	$(MAKE) test test-wheel VENV=.venv-oldest ARGS="$(SUBSET) $(ARGS)" \
		PINS="$$($(PYTHON) -c '$(OLDEST)')"

test-newest:
	$(MAKE) test test-wheel VENV=.venv-newest ARGS="$(SUBSET) $(ARGS)" PINS=

# Each transformation from a built wheel, in a process that imports nothing else.
test-wheel: $(VENV)/.has-test
	rm -rf $(VENV)/wheel
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $(VENV)/wheel .
	PYTHONPATH=$(VENV)/wheel $(BIN)/python -P tests/fresh_process.py

# They need releases of JAX and Optax that differ. Levanter installs only on Python 3.12.
test-trainers: test-tunix test-levanter

test-tunix test-levanter: test-%:
	$(MAKE) .venv-$*/.has-$* VENV=.venv-$*
	.venv-$*/bin/python -m pytest --quiet -W ignore tests/trainers/$*_*run.py

lint: $(VENV)/.has-lint $(VENV)/.has-bench $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/python -m pytest --quiet tests/lint_types.py

docs: $(VENV)/.has-docs
	$(BIN)/zensical build --strict --clean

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
	$(BIN)/python -m benchmarks --write $(if $(DATA),--data '$(DATA)') $(ARGS)

# Uses the JAX in $(VENV). PINS='"jax[cuda13]"' or '"jax[tpu]"' installs one for an accelerator.
device: $(VENV)/.has-device
	$(if $(PINS),$(BIN)/python -m pip install --quiet --disable-pip-version-check $(PINS))
	$(BIN)/python -m benchmarks.device

# About 4 GB of packages, on Linux with Python 3.12 or newer. It runs with no network.
compilers:
	$(MAKE) .venv-compilers/.has-cuda VENV=.venv-compilers PINS="'$(COMPILERS_JAX)'"
	unshare --map-root-user --net .venv-compilers/bin/python -m benchmarks.compilers --write $(ARGS)
