PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-vllm test-openenv test-slow test-gpu rehearse-gpu lint docs check-wheel benchmark

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/python -m alignlib algorithm=ppo model=distilgpt2 data=demo

test: install
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# vLLM gets an environment of its own, since it needs an older transformers. A plugin lets its GPU wheel run on a CPU.
VLLM_CPU := tests/support/vllm_cpu
.venv-vllm/.installed: $(wildcard $(VLLM_CPU)/*.t* $(VLLM_CPU)/vllm_cpu/*.py)
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --no-deps --requirement $(VLLM_CPU)/requirements.txt
	.venv-vllm/bin/pip install --quiet --no-deps --force-reinstall ./$(VLLM_CPU)
	touch $@

test-vllm: install .venv-vllm/.installed
	$(BIN)/python -m pytest -m vllm --numprocesses 2 --dist loadfile tests/generation

# OpenEnv's server gets an environment of its own too, since its packages clash with ours.
.venv-openenv/.installed: tests/support/requirements-openenv.txt
	$(PYTHON) -m venv .venv-openenv
	.venv-openenv/bin/pip install --quiet --no-deps --requirement $<
	touch $@

test-openenv: install .venv-openenv/.installed
	$(BIN)/python -m pytest -m openenv tests/environments

# The rest of the grids of layouts and resumes, a soak, and tests that need a C++ compiler and libaio.
test-slow: install
	$(BIN)/python -m pytest -m slow

# Proves a machine with a GPU: the GPU tests, then the benchmark. It writes gpu-report.md, even if they fail.
test-gpu: install
	$(BIN)/python benchmarks/prove_gpu.py $(ARGS)

# Runs the code of test-gpu on two pretend GPUs, with a tiny benchmark. It proves nothing about a real one.
rehearse-gpu: install
	mkdir -p dist
	CUDA_VISIBLE_DEVICES=0,1 $(BIN)/python tests/support/pretend_gpu.py benchmarks/prove_gpu.py \
		--report dist/pretend-gpu-report.md --tiny --batch 16 --steps 1 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the config reference, and builds the site into dist/site.
docs: install
	$(BIN)/python docs/make_reference.py > docs/reference.md
	$(BIN)/mkdocs build --strict

# Installs the wheel outside the checkout, where it must start a repository and train PPO on two ZeRO-3 ranks.
check-wheel: install
	rm -f dist/*.whl
	$(BIN)/python -m build --quiet --wheel
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; python=$(abspath $(BIN))/python; \
	$$python -m pip install --quiet --no-deps --target $$away/site dist/*.whl; \
	cd $$away; export PYTHONPATH=$$away/site; \
	$$python -c 'import alignlib; print(alignlib.__file__)' | grep $$away/site; \
	$$python -m alignlib init team; \
	$$python -m alignlib team/stages.yaml model=opt-1.3b stage=sft --cfg job | grep facebook/opt-1.3b; \
	test -f site/alignlib/reporting/templates/report.html -a -f site/hydra_plugins/alignlib_launcher.py; \
	$$python -m alignlib doctor

# TRL gets an environment of its own, since it must not shape ours. Some work is faster in a second release.
.venv-trl/.installed: benchmarks/requirements-trl.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/pip install --quiet --requirement $<
	.venv-trl/bin/pip install --quiet --no-deps --upgrade --target .venv-trl/trl-1.20.0 trl==1.20.0
	touch $@

benchmark: install .venv-trl/.installed
	$(BIN)/python benchmarks/speed.py $(ARGS)
