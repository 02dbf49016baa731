PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow lint check-wheel benchmark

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

# Builds the wheel, and composes a config from its own presets.
check-wheel: install
	rm -rf dist
	$(BIN)/python -m build --quiet --wheel
	$(BIN)/python -m zipfile --extract dist/*.whl dist/unpacked
	cd dist/unpacked && test -f alignlib/data/demo/train.jsonl
	cd dist/unpacked && ../../$(BIN)/python -m alignlib model=opt-1.3b --cfg job | grep facebook/opt-1.3b

# TRL gets an environment of its own, since it must not shape ours. Some work is faster in a second release.
.venv-trl/.installed: benchmarks/requirements-trl.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/pip install --quiet --requirement $<
	.venv-trl/bin/pip install --quiet --no-deps --upgrade --target .venv-trl/trl-1.20.0 trl==1.20.0
	touch $@

benchmark: install .venv-trl/.installed
	$(BIN)/python benchmarks/speed.py $(ARGS)
