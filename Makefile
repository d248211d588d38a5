# Each target does its own set-up, in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
WORKERS ?= 2
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS)
# The tests start dozens of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all quick lint gpu constraints

demo: .venv/.installed
	$(BIN)/accel-train train recipe=bert_mlm

# All but the costly tests. Keep it under five minutes on two cores.
# Each worker has one thread, so more cores can take more: `make test WORKERS=8`.
test: .venv/.installed-dev
	$(PYTEST) -m "not (launch or browser or wheel or slow)"

# Every test. Those that need Chromium or `ip` skip without it, which .ci/run counts as failing.
test-all: .venv/.installed-dev
	$(PYTEST)

# The tests marked `quick`: a few of each package, tiny training runs among them. Keep it under a minute on two cores.
quick: .venv/.installed-dev
	$(PYTEST) -m quick

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/.installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" benchmarks/gpu.sh

# Pins what is installed, less the build tag of torch and the GPU libraries that some builds bring.
constraints: .venv/.installed-dev
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' | grep -vE '^(nvidia|cuda|triton)' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
