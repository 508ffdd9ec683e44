PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
# The GPU targets also run on a bare machine that has only torch, numpy, safetensors and pytest.
ANY_PYTHON := $(if $(wildcard .venv/.dev),$(BIN)/python,$(PYTHON))
# Without bytecode, each of the tests' many processes would compile torch and MLflow again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-long test-stack test-hub test-gpu test-wheel lint bench bench-shards bench-gpu bench-scaling bench-start bench-mlflow bench-quality bench-scores

demo: .venv/.demo
	@$(BIN)/avgtasks demo

# Three workers keep two cores busy, since many tests wait for a server.
test: .venv/.dev .venv/sagemaker/.installed
	$(BIN)/pytest -n 3 --dist worksteal

test-fast: .venv/.dev
	$(BIN)/pytest -n 2 tests/discovery tests/engine tests/evaluators tests/formats tests/stores tests/units

test-long: .venv/.dev
	$(BIN)/pytest -n 3 --dist worksteal -m long

test-stack: .venv/.dev
	$(BIN)/pytest -m stack tests/stack

test-hub: .venv/.dev .venv/deepspeed/.installed
	$(BIN)/pytest -m hub tests/hub

test-gpu:
	$(ANY_PYTHON) -m pytest -rs tests/gpu

test-wheel: .venv/.dev
	.ci/wheel

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv/mergekit/.installed bench-shards
	$(BIN)/python benchmarks/speed.py --mergekit .venv/mergekit/bin/python
	$(BIN)/python benchmarks/merging.py --mergekit .venv/mergekit/bin/python

bench-shards: .venv/.dev .venv/deepspeed/.installed
	$(BIN)/python benchmarks/shards.py

bench-gpu:
	$(ANY_PYTHON) benchmarks/speed.py --cases fp16-pt fp16-safetensors

bench-scaling: .venv/.dev
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/large_registry.py

bench-start: .venv/.dev
	$(BIN)/python benchmarks/start_up.py

bench-mlflow: .venv/.dev
	$(BIN)/python benchmarks/through_mlflow.py
	$(BIN)/python benchmarks/streaming.py

bench-quality: .venv/.dev
	$(BIN)/python benchmarks/quality.py
	$(BIN)/python benchmarks/merge_quality.py
	$(BIN)/python benchmarks/annealing.py docs/follow.png

bench-scores: .venv/.dev
	$(BIN)/python benchmarks/score_matching.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml constraints.txt setup.py $(wildcard avgtasks/engine/kernel/*.[ch]) | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes..."
	@$(PIP) --no-compile -e '.[$*]' >.venv/install.log 2>&1 || { tail -n 30 .venv/install.log; exit 1; }
	@# On every core, unlike pip. Some packages ship files that are not meant to compile.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib >>.venv/install.log 2>&1 || true
	@touch $@

.venv/mergekit/.installed: | $(BIN)/pip
	$(PYTHON) -m venv .venv/mergekit
	.venv/mergekit/bin/pip install --quiet -c constraints.txt mergekit
	@touch $@

# Beside the environment, since transformers and Accelerate behave otherwise once they find it.
.venv/deepspeed/.installed: | .venv/.dev
	$(PIP) --no-deps --no-build-isolation --target .venv/deepspeed deepspeed einops hjson msgpack ninja py-cpuinfo
	@touch $@

# Beside the environment too, since it changes every request that MLflow makes.
.venv/sagemaker/.installed: | .venv/.dev
	$(PIP) --no-deps --target .venv/sagemaker sagemaker-mlflow
	@touch $@
