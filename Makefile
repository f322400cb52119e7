PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
BENCH := .venv-bench/bin
MARKED := network or releases or torch or slow or corpus
CHECK_PYTHON = @$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	echo "Python 3.11 or later is needed, and $(PYTHON) is not that (macOS comes with 3.9)."; \
	echo "Install one, as with 'brew install python@3.13', then: make $(MAKECMDGOALS) PYTHON=python3.13"; \
	exit 1; } >&2

.PHONY: run test test-marked test-all lint docs accuracy sweep history bench fuzz

run: .venv/.runtime
	$(BIN)/validate-model "$(MODEL)" --depth weights

test: .venv/.dev
	$(BIN)/pytest -n 2 --every-rule -m "not ($(MARKED))"

test-all: test test-marked

test-marked: .venv/.dev-all
	$(BIN)/pytest -n 2 -m "$(MARKED)"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python -m scripts.generate_docs

accuracy: .venv-bench/.installed
	$(BENCH)/python -m benchmarks.accuracy $(PARTS)

sweep: .venv/.dev-all
	$(BIN)/python -m benchmarks.switches

history: .venv/.dev-all
	$(BIN)/python -m benchmarks.history
	$(BIN)/python -m scripts.generate_docs

bench: .venv/.dev-all .venv-speed/.installed
	.venv-speed/bin/python -m benchmarks.speed $(PARTS)

fuzz: .venv/.dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m scripts.fuzz header -max_total_time=60
	$(BIN)/python -m scripts.fuzz config -max_total_time=60

# --clear, so that PYTHON= replaces an environment that another Python left half made.
.venv/.runtime: pyproject.toml
	$(CHECK_PYTHON)
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) .venv
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet --editable ".[dev,vlm,embeddings,audio,mistralrs]"
	touch $@

.venv/.dev-all: .venv/.dev
	$(BIN)/pip install --quiet --constraint benchmarks/requirements.txt --editable ".[dev-all]"
	touch $@

# The predicted runtimes bring many libraries, so they get an environment of their own.
.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(CHECK_PYTHON)
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) .venv-bench
	$(BENCH)/pip install --quiet --requirement benchmarks/requirements.txt --editable ".[vlm,embeddings,audio,mistralrs]"
	touch $@

# Without torch, which the peers would import if they found it, and so look slower than they are.
.venv-speed/.installed: pyproject.toml benchmarks/requirements.txt
	$(CHECK_PYTHON)
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) .venv-speed
	.venv-speed/bin/pip install --quiet --constraint benchmarks/requirements.txt mlx-model-doctor --editable ".[vlm,embeddings,audio,mistralrs]"
	touch $@
