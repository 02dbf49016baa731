PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow lint benchmark

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/python -m alignlib algorithm=ppo model=distilgpt2 data=demo

test: install
	$(BIN)/python -m pytest

# These compile code, and need a C++ compiler and libaio.
test-slow: install
	$(BIN)/python -m pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TRL gets an environment of its own, since it must not shape ours.
.venv-trl/.installed: benchmarks/requirements-trl.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/pip install --quiet --requirement $<
	touch $@

benchmark: install .venv-trl/.installed
	$(BIN)/python benchmarks/ppo.py --trl-python .venv-trl/bin/python $(ARGS)
